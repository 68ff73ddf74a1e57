"""When a split is ranked, only the baskets of the splits before it may be counted.

So validation counts the training baskets, and test counts those of training and validation.

A *basket* is one user's positive events at one timestamp. The *store* is the prepared log, with one
row for each event, sorted by user and time. An item's *number* is its index among all the log's
items, and its *code* is its row in the embedding table.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np
import scipy

from bst_jax.core.chunks import row_chunks
from bst_jax.data.batches.histories import Histories
from bst_jax.data.counting.ease import Ease, fit_ease
from bst_jax.data.counting.period import robust_period
from bst_jax.data.store.events import EventStore
from bst_jax.data.store.indexes import changes
from bst_jax.data.store.splits import SPLITS

MAX_EVENTS = 5_000_000  # Of a larger log, only about this many of the latest events are counted.

_latest: WeakKeyDictionary[Histories, dict[str, KnownBaskets]] = WeakKeyDictionary()


class KnownBaskets:
    """`KnownBaskets` hold the positive events before a split, in the order of user and time.

    Args:
        histories: The histories of the log, which say whether events of one time form a basket.
        before: The split that is to be ranked.

    Attributes:
        users: Each event's user. They are numbered anew from 0, and not as in the store.
        items: Each event's item, as its number in the store.
        times: Each event's time.
        baskets: Each event's basket, numbered from 0.
        codes: The code of each item of the store.
        period: The period that the baskets cover.
    """

    def __init__(self, histories: Histories, before: str) -> None:
        store = histories.store
        earlier_splits = SPLITS[: SPLITS.index(before)]
        splits = [name for name in earlier_splits if name in store.schema.splits]
        rows = _latest_positive_rows(store, splits)

        store_users = store.users.take(rows)
        self.users = changes(store_users).cumsum() - 1
        self.items = store.items.take(rows)
        self.times = store.times.take(rows)
        self.codes = store.item_codes

        starts_timestamp = changes(store_users, self.times)
        self.period = robust_period(self.times[starts_timestamp])
        if histories.in_file_order:  # Each event is a basket by itself.
            self.baskets = np.arange(len(rows))
        else:
            self.baskets = starts_timestamp.cumsum() - 1

    def counts(self, weights: np.ndarray | None = None) -> np.ndarray:
        """Returns each item's number of events, or the sum of its events' `weights`."""
        return np.bincount(self.items, weights, minlength=len(self.codes))

    def by_item(
        self, groups: np.ndarray, weights: np.ndarray | float = 1.0
    ) -> scipy.sparse.csr_array:
        """Sums the events' weights into a matrix of [groups, items].

        Args:
            groups: The row of each event, such as `users` or `baskets`.
            weights: The weight of each event, or one for all.
        """
        values = np.broadcast_to(weights, groups.shape).astype(np.float32)
        shape = (groups.max(initial=0) + 1, len(self.codes))
        return scipy.sparse.csr_array((values, (groups, self.items)), shape)

    @cached_property
    def interactions(self) -> scipy.sparse.csr_array:
        """This matrix of [users, items] holds a 1 where the user had the item."""
        return self.by_item(self.users).sign()

    @cached_property
    def ease(self) -> Ease:
        """This is EASE, fitted on these events."""
        return fit_ease(self.interactions)


def shared_baskets(histories: Histories, before: str) -> KnownBaskets:
    """Returns `KnownBaskets` that the stages of a run share, so that EASE is fitted only once.

    They are large, so only those of the split that was last asked for are kept.
    """
    if before not in _latest.get(histories, {}):
        _latest[histories] = {before: KnownBaskets(histories, before)}
    return _latest[histories][before]


def _latest_positive_rows(store: EventStore, splits: list[str]) -> np.ndarray:
    """Returns the ascending rows of these splits' positives, or of about the latest MAX_EVENTS."""
    count = sum(store.schema.splits[name].positives for name in splits)
    # The time of the cut is estimated from a sample, so that memory does not grow with the log.
    stride = count // MAX_EVENTS + 1
    sampled_times = [store.times[rows[::stride]] for rows in _positive_chunks(store, splits)]
    dropped_share = max(1 - MAX_EVENTS / count, 0)
    cut_time = np.quantile(np.concatenate(sampled_times), dropped_share, method="lower")
    latest = [rows[store.times[rows] >= cut_time] for rows in _positive_chunks(store, splits)]
    return np.sort(np.concatenate(latest))


def _positive_chunks(store: EventStore, splits: list[str]) -> Iterator[np.ndarray]:
    """Yields the rows of these splits' positive events, a chunk at a time."""
    for split in splits:
        split_rows = store.split_rows(split)
        for chunk in row_chunks(len(split_rows)):
            rows = split_rows[chunk]
            yield rows[store.labels.take(rows) == 1]
