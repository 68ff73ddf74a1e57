"""This package counts which items are bought together, and how popular each one is.

The simple baselines and the next-item model's second stage read these counts. `known_baskets.py`
selects the events to count, and `affinities.py` makes the second stage's features from the rest.
`spectral.py` turns the counts into the next-item network's first embeddings.

A *basket* is the set of one user's positive events at one timestamp. The *second stage* is a small
model that re-ranks the next-item network's best candidates.
"""
