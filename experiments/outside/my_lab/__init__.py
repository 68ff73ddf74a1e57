"""A researcher's own package. It uses only the public API of bst_jax."""
