"""This package writes a run as one ONNX model, which codes raw values itself.

The model scores the candidates of one user. docs/export.md lists its inputs. The code here does not
compute scores: it builds a graph of ONNX nodes that will, and mirrors the serving code to do so.

- `graph.py` lets the other files write nodes with Python's operators.
- `raw.py` declares the inputs and codes them, with `events.py`, `ids.py`, `features.py` and
  `texts.py`.
- `derived.py` and `pairs.py` compute the derived features and the count features, with
  `item_groups.py`. `affinities.py` computes the count features of a second stage.
- `network.py`, `operations.py` and `constants.py` translate a JAX function into nodes.
- `blocks.py` applies the network and any second stage to any number of candidates and events.
- `model.py` joins all of these, and `check.py` compares the result with the run.
"""
