"""This package holds the metrics, the simple baselines and the statistics of comparisons.

It takes scores, and depends on no trainer or kind of model. A model is measured in three ways:

- By row: the AUC and the log loss of all examples together (`rows.py`, `row_metrics.py`).
- By request: how well it orders the items that a user was shown at one time (`requests.py`).
- By ranking the whole catalogue for each user's next basket, which is their positive events at one
  timestamp (`ranking.py`, `held_out.py`, `list_metrics.py`).

`replay.py` and `replay_ranking.py` measure a model that goes on learning, in the same three ways.
`statistics.py` gives the intervals, and `pairing.py` and `findings.py` compare finished runs.
"""
