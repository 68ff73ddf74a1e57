"""These are the rates at which training replaces ids by the unknown id, and their random draws.

Without such dropout the unknown id's embedding would never be trained, although new users and
items need it. `IdDropout`, in `data/draws.py`, does the replacing.

A *part* of a batch is a single row, or a pack of consecutive examples. Its *counter* is its index
in the whole of training. Draws are keyed by it, so they are the same on any number of devices.
"""

from typing import NamedTuple

import numpy as np

from bst_jax.core.chunks import row_chunks
from bst_jax.data.draws import IdDropout
from bst_jax.data.store.events import EventStore


class IdDropoutPlan(NamedTuple):
    """An `IdDropoutPlan` holds a run's rates and seed, and makes the `IdDropout` of any batch."""

    rate: float
    seed: int
    new_item_rate: float = 0.0  # The target's item is dropped at this rate, if it is higher.

    def for_parts(self, counters: np.ndarray, rows_per_part: int) -> IdDropout:
        """Returns the dropout for arrays that have `rows_per_part` rows for each part of a batch.

        Args:
            counters: Each part's index in the whole of training, as in `Selection.counters`.
            rows_per_part: The number of consecutive rows that belong to each part.
        """
        if rows_per_part > 1:
            counters = row_counters(counters, rows_per_part)
        return IdDropout(self.rate, self.seed, counters, self.new_item_rate)


def row_counters(part_counters: np.ndarray, rows_per_part: int) -> np.ndarray:
    """Returns each row's index in the whole of training, given that of each part."""
    return (part_counters[:, None] * rows_per_part + np.arange(rows_per_part)).ravel()


def new_item_share(store: EventStore) -> float:
    """Returns the share of the last fifth of the training rows whose item no earlier row showed.

    It estimates how often the served model will meet an item without an embedding. Training hides
    the scored item's id at least as often. Otherwise the model would rely on the id's embedding,
    and not learn to judge an item by its recent counts of impressions and clicks.
    """
    cut_time = np.quantile(store.times.take(store.sample("train")), 0.8, method="lower")
    early_counts = np.zeros(store.item_count, np.int64)
    late_counts = np.zeros(store.item_count, np.int64)
    for chunk in row_chunks(len(store.train_rows)):
        rows = store.train_rows[chunk]
        items = store.items.take(rows)
        is_late = store.times.take(rows) > cut_time
        np.add.at(early_counts, items[~is_late], 1)
        np.add.at(late_counts, items[is_late], 1)
    late_rows_of_new_items = int(late_counts[early_counts == 0].sum())
    return late_rows_of_new_items / max(int(late_counts.sum()), 1)
