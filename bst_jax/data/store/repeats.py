"""What users had before, over their whole past."""

from functools import cached_property

import numpy as np

from bst_jax.batch import CLOCK_PERIOD
from bst_jax.data.draws import first_not_below, ranges
from bst_jax.data.store.events import EventStore

LATEST = (1, 2, 3)  # The events with an item whose age is told, counted from the latest.


class Repeats:
    """The events of some users, by item. A past ends at a `stop`: the first row that it lacks.

    Users and items are numbers in the store. −1 stands for one that it lacks.
    """

    def __init__(self, store: EventStore, users: np.ndarray) -> None:
        users, offsets = np.unique(users[users >= 0]), store["all_offsets"]
        self._store, self._rows = store, ranges(offsets[users], offsets[users + 1])[1]
        keys = self._keys_of(store["user"].take(self._rows), store["item"].take(self._rows))
        order = np.argsort(keys, kind="stable")
        self._keys, self._by_pair, self._order = keys[order], self._rows[order], order

    def count(self, users: np.ndarray, items: np.ndarray, stops: np.ndarray) -> np.ndarray:
        start, stop = self._span(users, items, stops)
        return stop - start

    def distinct(self, users: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each past's distinct items, as (the place in `users`, the item)."""
        first = np.where(users < 0, stops, self._store["all_offsets"].take(users))
        owners, places = ranges(*self._firsts.searchsorted([first, stops]))
        return owners, self._store["item"].take(self._firsts[places])

    def positives(
        self, users: np.ndarray, items: np.ndarray, stops: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """For items that the user had: the number of positive events, and the latest row."""
        start, stop = self._span(users, items, stops)
        return self._positives[stop] - self._positives[start], self._by_pair[stop - 1]

    def describe(self, users: np.ndarray, items: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """[B, 9] whole numbers, which are all 0 for an item that the user never had.

        They are the item's events and its positive ones, the user's events and instants, the
        seconds from the item's latest event to the user's, and how many instants back the item's
        first event and its LATEST ones lie. The user's latest instant is 1 back.
        """
        start, stop = self._span(users, items, stops)
        described, had = np.zeros((len(items), 6 + len(LATEST)), np.int32), stop > start
        start, stop, stops, store = start[had], stop[had], stops[had], self._store
        first_row, instants = store["all_offsets"].take(users[had]), self._instants
        now = instants[self._rows.searchsorted(stops - 1)] + 1
        seconds = [
            store["time"].take(rows) // 10**6 for rows in (stops - 1, self._by_pair[stop - 1])
        ]
        columns = [
            stop - start,
            self._positives[stop] - self._positives[start],
            stops - first_row,
            now - instants[self._rows.searchsorted(first_row)],
            (seconds[0] - seconds[1]) % CLOCK_PERIOD,
            now - instants[self._order[start]],
        ]
        for back in LATEST:
            age = now - instants[self._order.take(stop - back, mode="clip")]
            columns.append(age * (stop - start >= back))
        described[had] = np.stack(columns, 1)
        return described

    def _keys_of(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        keys = users.astype(np.int64) * len(self._store["item_codes"]) + items
        return np.where((users < 0) | (items < 0), -1, keys)

    def _span(
        self, users: np.ndarray, items: np.ndarray, stops: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        keys = self._keys_of(users, items)
        start, end = self._keys.searchsorted(keys), self._keys.searchsorted(keys, "right")
        return start, first_not_below(self._by_pair, start, end, stops)

    @cached_property
    def _firsts(self) -> np.ndarray:
        return np.sort(self._by_pair[np.diff(self._keys, prepend=-1) > 0])

    @cached_property
    def _positives(self) -> np.ndarray:
        return np.r_[0, np.cumsum(self._store["label"].take(self._by_pair))]

    @cached_property
    def _instants(self) -> np.ndarray:
        return np.cumsum(np.diff(self._store["time"].take(self._rows), prepend=0) != 0)


def repeat_share(store: EventStore, users: int = 10_000) -> float:
    """The share of positive training events whose user had the item before, on some users."""
    count, offsets = len(store["all_offsets"]) - 1, store["all_offsets"]
    sample = np.arange(0, count, count // users + 1)
    owners, rows = ranges(offsets[sample], offsets[sample + 1])
    kept = (store["split"].take(rows) == 0) & (store["label"].take(rows) == 1)
    owners, rows = sample[owners[kept]], rows[kept]
    stops = first_not_below(store["time"], offsets[owners], rows, store["time"].take(rows))
    earlier = Repeats(store, sample).count(owners, store["item"].take(rows), stops)
    return float(np.count_nonzero(earlier) / max(len(rows), 1))
