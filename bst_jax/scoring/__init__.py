"""A scorer applies a model's trained parameters to batches of any size.

`scorer.py` has the base class, which serves BST and its baselines. `timeline.py` and `next_item.py`
have faster ones for those two models.

A scorer also gives a ranker of the catalogue, from `pair_ranker.py` or `vector_ranker.py`. Those
run on one device or on all of a run's (`placement.py`).
"""
