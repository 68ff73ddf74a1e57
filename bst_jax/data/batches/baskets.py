"""Baskets: the positive events of one user at one instant, which share their past."""

import numpy as np

from bst_jax.data.batches.batcher import Batcher
from bst_jax.data.derived.repeats import repeat_share
from bst_jax.data.draws import ranges

RARE_REPEATS = 0.01


class Baskets:
    """Of some of the store's rows, in order. In file order, each event is a basket of its own."""

    def __init__(self, batcher: Batcher, rows: np.ndarray) -> None:
        store = self._store = batcher.store
        self._rows = rows[store.labels.take(rows) == 1]
        starts = np.ones(len(self._rows) + 1, bool)
        if not batcher.histories.in_file_order:
            users, times = (store[name].take(self._rows) for name in ("user", "time"))
            starts[1:-1] = (users[1:] != users[:-1]) | (times[1:] != times[:-1])
        self._edges = np.flatnonzero(starts)
        self.group = len(self) / len(rows)  # baskets for each event
        self.largest = int(np.diff(self._edges).max(initial=1))

    def __len__(self) -> int:
        return len(self._edges) - 1

    def rows(self, numbers: np.ndarray) -> np.ndarray:
        """The first event of each basket."""
        return self._rows[self._edges[numbers]]

    def contents(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """An event for each distinct item of the baskets, as (the place in `numbers`, its row)."""
        owners, places = ranges(self._edges[numbers], self._edges[numbers + 1])
        rows = self._rows[places]
        keys = owners * len(self._store.item_codes) + self._store.items.take(rows)
        first = np.unique(keys, return_index=True)[1]
        return owners[first], rows[first]


def excludes_seen(batcher: Batcher) -> bool:
    """Whether recommendations leave out what a user has had, by `data.seen`."""
    if batcher.data.seen == "auto":
        return repeat_share(batcher.store) < RARE_REPEATS
    return batcher.data.seen == "exclude"
