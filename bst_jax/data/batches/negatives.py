"""Drawing the items that serve as negatives in a log without labels."""

import numpy as np

from bst_jax.data.draws import first_not_below, random_bits, ranges
from bst_jax.data.store.events import EventStore
from bst_jax.settings import DataSettings

_REDRAWS = 16


class UniformNegatives:
    """Any item that the user has no event with. Training knows its own rows and items alone."""

    def __init__(self, store: EventStore, split: str) -> None:
        items = store.schema.fields["item"]
        pool, size = ("train", items.in_training) if split == "train" else ("all", items.distinct)
        self._split, self._items = split, size
        self._skips, self._offsets = store[f"{pool}_skips"], store[f"{pool}_skip_offsets"]
        self._user = store["user"]
        self._choices = self._items - np.diff(self._offsets)  # for each user

    def lacking(self, rows: np.ndarray) -> np.ndarray:
        """Which of these events bar every item."""
        return (self._choices == 0).take(self._user.take(rows))

    def draw(self, rows: np.ndarray, counters: np.ndarray, *stream: object) -> np.ndarray:
        users, bits = self._user.take(rows), self._bits(counters, *stream)
        start, stop = self._offsets[users], self._offsets[users + 1]
        return _free_items(bits, self._items, self._skips, start, stop)

    def _bits(self, counters: np.ndarray, *stream: object) -> np.ndarray:
        return random_bits(counters, "negatives", self._split, *stream)


class RedrawnNegatives(UniformNegatives):
    """Allows the user's items of other instants, or draws by popularity.

    An item that may not serve is drawn again, and in the end evenly from those that may.
    """

    def __init__(self, store: EventStore, data: DataSettings, split: str) -> None:
        super().__init__(store, split)
        self._store, self._data = store, data

    def lacking(self, rows: np.ndarray) -> np.ndarray:
        lacking = super().lacking(rows)
        if lacking.any():
            firsts, barred = self._barred(rows[lacking])
            start, stop = barred.searchsorted([firsts, firsts + self._items])
            lacking[lacking] = stop - start == self._items
        return lacking

    def draw(self, rows: np.ndarray, counters: np.ndarray, *stream: object) -> np.ndarray:
        (firsts, barred), items = self._barred(rows), np.empty(len(rows), np.int64)
        pending = np.arange(len(rows))
        for attempt in range(_REDRAWS):
            items[pending] = self._proposals(self._bits(counters[pending], attempt, *stream))
            keys = firsts[pending] + items[pending]
            pending = pending[barred.take(barred.searchsorted(keys), mode="clip") == keys]
            if not len(pending):
                return items
        own = barred % self._items
        skips = own - (np.arange(len(own)) - barred.searchsorted(barred - own))
        spans = barred.searchsorted([firsts[pending], firsts[pending] + self._items])
        bits = self._bits(counters[pending], *stream)
        items[pending] = _free_items(bits, self._items, skips, *spans)
        return items

    def _proposals(self, bits: np.ndarray) -> np.ndarray:
        if self._data.negatives == "uniform":
            return (bits % np.uint64(self._items)).astype(np.int64)
        items, training = self._store["item"], self._store["train_rows"]
        if self._split == "train":
            return items.take(training[bits % np.uint64(len(training))])
        return items[bits % np.uint64(len(items))]  # Or a new item would always be a positive.

    def _barred(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A number for each event, and the sorted sums of such a number and an item that it bars.

        Events that bar the same items share their number, so a basket is listed only once.
        """
        store, users = self._store, self._user.take(rows)
        if self._data.repeat_negatives:
            times = store["time"].take(rows)
            start, stop = (store.stops_before(users, times + i) for i in (0, 1))
        else:
            start, stop = (store["all_offsets"].take(users + i) for i in (0, 1))
        _, first, groups = np.unique(start, return_index=True, return_inverse=True)
        owners, events = ranges(start[first], stop[first])
        keys = owners * self._items + store["item"].take(events)
        if self._split == "train":
            keys = keys[store["split"].take(events) == 0]
        keys.sort()
        return groups * self._items, keys[np.diff(keys, prepend=-1) > 0]


def _free_items(
    bits: np.ndarray, items: int, skips: np.ndarray, start: np.ndarray, stop: np.ndarray
) -> np.ndarray:
    """An even draw from the items that are not barred. `skips` has the barred, less their rank."""
    rank = (bits % (items - (stop - start)).astype(np.uint64)).astype(np.int64)
    return rank + first_not_below(skips, start, stop, rank + 1) - start


def negatives_for(store: EventStore, data: DataSettings, split: str) -> UniformNegatives:
    if data.negatives == "uniform" and not data.repeat_negatives:
        return UniformNegatives(store, split)
    return RedrawnNegatives(store, data, split)
