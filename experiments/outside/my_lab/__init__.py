"""This package is an example of a researcher's code. It uses only the public API of bst_jax."""
