"""An export is a finished run in a form that programs without bst_jax can use.

`writing.py` has one function for each format. docs/export.md describes the formats.

- The JAX format is a serialized function of integer codes (`jax_function.py`), together with the
  files that tell a client how to compute those codes (`manifest.py`).
- The ONNX format is one graph that codes raw values itself (`onnx/`).
- The vectors format is a table of users and one of items for a vector index (`vectors.py`).

The first two hold all the stages of the model (`stages.py`), and the vectors are the network's.

Before an export is kept, `checks.py` compares it with the model on the rows of `sample_rows.py`.
"""
