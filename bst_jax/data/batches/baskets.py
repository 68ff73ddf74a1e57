"""Baskets are the examples of the next-item model.

A *basket* is the set of one user's positive events at one timestamp, such as the lines of an order.
They all have the same history, so the model predicts them together.

The *store* is the prepared log, with one row for each event, sorted by user and time.
"""

import numpy as np

from bst_jax.data.batches.batcher import Batcher
from bst_jax.data.derived.repeats import repeat_share
from bst_jax.data.draws import ranges
from bst_jax.data.store.indexes import changes

# A repeat is a positive whose user has had its item before. If repeats are a smaller share of the
# positives than this, `data.seen="auto"` leaves a user's earlier items out of recommendations.
RARE_REPEATS = 0.01
# The number of baskets is estimated from this many blocks of this many consecutive rows.
_SAMPLE_BLOCKS = 64
_ROWS_PER_BLOCK = 1024


class Baskets:
    """`Baskets` group the positive events among some rows of the store, and number the groups.

    Under `data.same_time="file_order"`, events of one timestamp follow each other, so each event is
    a basket by itself.

    Args:
        batcher: The batcher of the log.
        rows: Rows of the store, in the order of user and time.

    Attributes:
        store: The log.
        examples_per_event: The mean number of baskets for each of the given rows.
        max_size: The number of events in the largest basket.
    """

    def __init__(self, batcher: Batcher, rows: np.ndarray) -> None:
        store = batcher.store
        self.store = store
        self._rows = rows[store.labels.take(rows) == 1]
        if batcher.histories.in_file_order:
            starts = np.arange(len(self._rows))
        else:
            starts_basket = changes(store.users.take(self._rows), store.times.take(self._rows))
            starts = np.flatnonzero(starts_basket)
        # Basket n consists of self._rows[self._edges[n] : self._edges[n + 1]].
        self._edges = np.append(starts, len(self._rows))
        self.examples_per_event = len(self) / len(rows)
        self.max_size = int(np.diff(self._edges).max(initial=1))

    def __len__(self) -> int:
        return len(self._edges) - 1

    def rows(self, numbers: np.ndarray) -> np.ndarray:
        """Returns the store's row of the first event of each of these baskets."""
        return self._rows[self._edges[numbers]]

    def contents(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Lists one event for each distinct item of each of these baskets.

        Returns:
            Each event's basket, as an ascending index into `numbers`, and its row in the store.
        """
        basket_ids, indices = ranges(self._edges[numbers], self._edges[numbers + 1])
        rows = self._rows[indices]
        basket_item_keys = basket_ids * self.store.item_count + self.store.items.take(rows)
        _, first_occurrences = np.unique(basket_item_keys, return_index=True)
        return basket_ids[first_occurrences], rows[first_occurrences]


def estimate_training_baskets(batcher: Batcher) -> float:
    """Returns about how many baskets the training split has, without reading all of a large log."""
    rows = batcher.store.train_rows
    stride = max(len(rows) // _SAMPLE_BLOCKS, _ROWS_PER_BLOCK)
    blocks = [rows[start : start + _ROWS_PER_BLOCK] for start in range(0, len(rows), stride)]
    return Baskets(batcher, np.concatenate(blocks)).examples_per_event * len(rows)


def excludes_seen(batcher: Batcher) -> bool:
    """Returns whether recommendations leave out the items that a user has had, by `data.seen`."""
    if batcher.data.seen == "auto":
        return repeat_share(batcher.store) < RARE_REPEATS
    return batcher.data.seen == "exclude"
