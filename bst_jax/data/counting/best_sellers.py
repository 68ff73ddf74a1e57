"""This file estimates what a user without events will take, from the recent best sellers.

A *basket* is one user's positive events at one timestamp. An item's *code* is its row in the
embedding table.
"""

import numpy as np

from bst_jax.core.batch import FIRST_CODE
from bst_jax.data.counting.known_baskets import KnownBaskets

HALF_LIFE = 1 / 16  # of an event's weight, as a share of the log's period
PRIOR_SHARE = 0.01  # This share is spread evenly over the codes, so that none has a share of 0.


def best_seller_shares(known: KnownBaskets, table_rows: int, by_clock: bool) -> np.ndarray:
    """Returns each item's share of the weighted events, by the item's code.

    An event in a basket of n has the weight 1 / √n, so that a few wholesale orders do not decide
    the list. Older events fade, if `by_clock` says that different users' times may be compared.
    """
    weights = np.bincount(known.baskets).take(known.baskets) ** -0.5
    if by_clock:
        weights *= 0.5 ** (known.period.ages(known.times) / HALF_LIFE)
    shares = np.bincount(known.codes.take(known.items), weights, table_rows) / weights.sum()
    shares[:FIRST_CODE] = 0  # The unknown code stands for many items, and is no best seller.
    return ((1 - PRIOR_SHARE) * shares + PRIOR_SHARE / table_rows).astype(np.float32)
