"""A scorer applies a model's trained parameters to batches of any size, on one device.

`scorer.py` has the base class, which serves BST and its baselines. `timeline.py` and `next_item.py`
have faster ones for those two models.
"""
