"""The latest positive events of some pasts, and how many baskets back each lies."""

from typing import NamedTuple

import numpy as np

from bst_jax.data.draws import ranges
from bst_jax.data.store.events import EventStore
from bst_jax.data.store.indexes import changes
from bst_jax.data.store.pasts import pasts_of

MOST_EVENTS = 256  # of one past


class Latest(NamedTuple):
    owners: np.ndarray  # places among the pasts, ascending
    items: np.ndarray  # numbers in the store
    ages: np.ndarray  # 0 in the latest basket


def latest_of(
    store: EventStore, users: np.ndarray, stops: np.ndarray, in_file_order: bool
) -> Latest:
    """The user −1 has no past."""
    store = pasts_of(store)
    first = np.where(users < 0, stops, store.user_offsets.take(users))
    if store.labelled:
        first, stops = (store.positive_rows.searchsorted(rows) for rows in (first, stops))
    owners, rows = ranges(np.maximum(first, stops - MOST_EVENTS), stops)
    if store.labelled:
        rows = store.positive_rows.take(rows)
    baskets = changes(owners, rows if in_file_order else store.times.take(rows)).cumsum()
    return Latest(owners, store.items.take(rows), ages_of(owners, baskets))


def ages_of(owners: np.ndarray, baskets: np.ndarray) -> np.ndarray:
    """How many baskets each lies before its owner's latest. Both arrays ascend."""
    return baskets[owners.searchsorted(owners, "right") - 1] - baskets
