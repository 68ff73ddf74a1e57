"""The baskets that may be counted when a split is ranked: those of the splits before it."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
from scipy import sparse

from bst_jax.core.chunks import row_chunks
from bst_jax.data.batches.histories import Histories
from bst_jax.data.counting.ease import Ease, ease_of
from bst_jax.data.counting.period import period_of
from bst_jax.data.store.indexes import changes
from bst_jax.data.store.splits import SPLITS

MOST_EVENTS = 5_000_000  # Of a larger log, about this many of the latest are read.


class KnownBaskets:
    """Positive events in the order of user and time. Items are numbers in the store."""

    def __init__(self, histories: Histories, before: str) -> None:
        store, earlier = histories.store, SPLITS[: SPLITS.index(before)]
        splits = [name for name in earlier if name in store.schema.splits]

        def positives() -> Iterator[np.ndarray]:
            for rows in (store.split_rows(name) for name in splits):
                for part in row_chunks(len(rows)):
                    yield rows[part][store.labels.take(rows[part]) == 1]

        count, time = sum(store.schema.splits[name].positives for name in splits), store.times
        sample = np.concatenate([time[own[:: count // MOST_EVENTS + 1]] for own in positives()])
        oldest = np.quantile(sample, max(1 - MOST_EVENTS / count, 0), method="lower")
        rows = np.sort(np.concatenate([own[time[own] >= oldest] for own in positives()]))
        users, self.items, self.times = (store[n].take(rows) for n in ("user", "item", "time"))
        self.codes = store.item_codes
        self.users = changes(users).cumsum() - 1  # numbered anew
        self.baskets = changes(users, rows if histories.in_file_order else self.times).cumsum() - 1
        self.period = period_of(self.times[changes(users, self.times)])

    def counts(self, weights: np.ndarray | None = None) -> np.ndarray:
        """Each item's number of events, or their summed weights."""
        return np.bincount(self.items, weights, len(self.codes))

    def by_item(self, groups: np.ndarray, weights: np.ndarray | float = 1.0) -> sparse.csr_array:
        """[groups, items]: the summed weights of the events of each user, or of each basket."""
        values = np.broadcast_to(weights, groups.shape).astype(np.float32)
        shape = groups.max(initial=0) + 1, len(self.codes)
        return sparse.csr_array((values, (groups, self.items)), shape)

    @cached_property
    def had(self) -> sparse.csr_array:
        return self.by_item(self.users).sign()

    @cached_property
    def ease(self) -> Ease:
        return ease_of(self.had)
