"""This file estimates what a user without events will take, from the recent best sellers.

A *basket* is one user's positive events at one timestamp.
"""

import numpy as np

from bst_jax.data.counting.known_baskets import KnownBaskets

HALF_LIFE = 1 / 16  # of an event's weight, as a share of the log's period
PRIOR_SHARE = 0.01  # This share is spread evenly over the items, so that none has a share of 0.


def best_seller_shares(known: KnownBaskets, by_clock: bool) -> np.ndarray:
    """Returns each item's share of the weighted events.

    An event in a basket of n has the weight 1 / √n, so that a few wholesale orders do not decide
    the list. Older events fade, if `by_clock` says that different users' times may be compared.
    """
    weights = np.bincount(known.baskets).take(known.baskets) ** -0.5
    if by_clock:
        weights *= 0.5 ** (known.period.ages(known.times) / HALF_LIFE)
    counts = known.counts(weights)
    return (1 - PRIOR_SHARE) * counts / counts.sum() + PRIOR_SHARE / len(counts)
