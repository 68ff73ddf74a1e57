"""An export is a finished run in a form that programs without bst_jax can use."""
