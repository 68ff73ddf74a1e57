"""The next-item model has a second stage, which re-ranks candidates with counts from the log.

The first stage is the network. After it is trained, recommending takes two more steps:

1. `candidates.py` proposes a few hundred items for each user, and computes their features.
2. A small ensemble of MLPs (`model/next_item/reranker.py`) corrects each candidate's logit. The
   uncorrected logit is called the *prior*. `fitting.py` fits the ensemble on the validation
   *baskets*, each of which is one user's positive events at one timestamp.

`scorer.py` applies both stages, and `stored.py` saves the second. `counts_and_rank.py` ties these
together behind the interface in `interface.py`, which is all that a run sees.
"""
