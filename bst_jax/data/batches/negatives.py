"""Drawing the items that serve as negatives in a log without labels."""

import numpy as np

from bst_jax.data.batches.batcher import Batcher
from bst_jax.data.draws import first_not_below, random_bits
from bst_jax.data.store.events import EventStore
from bst_jax.data.store.repeats import Repeats

_REDRAWS = 16


class UniformNegatives:
    """Any item that the user has no event with. Training knows its own rows and items alone."""

    def __init__(self, store: EventStore, split: str) -> None:
        pool, size = ("train", "in_training") if split == "train" else ("all", "distinct")
        self._split, self._items = split, store.facts["fields"]["item"][size]
        self._skips, self._offsets = store[f"{pool}_skips"], store[f"{pool}_skip_offsets"]
        self._user = store["user"]
        self.choices = self._items - np.diff(self._offsets)  # for each user

    def draw(self, rows: np.ndarray, counters: np.ndarray, *stream: object) -> np.ndarray:
        users, bits = (
            self._user.take(rows),
            random_bits(counters, "negatives", self._split, *stream),
        )
        rank = (bits % self.choices[users].astype(np.uint64)).astype(np.int64)
        start, stop = self._offsets[users], self._offsets[users + 1]
        return rank + first_not_below(self._skips, start, stop, rank + 1) - start


class RedrawnNegatives(UniformNegatives):
    """Draws by popularity, or allows repeats. An item that may not serve is drawn again."""

    def __init__(self, batcher: Batcher, split: str) -> None:
        super().__init__(batcher.store, split)
        self._store, self._data = batcher.store, batcher.data
        self._batcher = batcher

    def draw(self, rows: np.ndarray, counters: np.ndarray, *stream: object) -> np.ndarray:
        users, (start, stop) = self._user.take(rows), self._barred_rows(rows)
        repeats, pending = Repeats(self._store, users), np.arange(len(rows))
        items = super().draw(rows, counters, *stream)  # for those whose every draw fails
        for attempt in range(_REDRAWS):
            bits = random_bits(counters[pending], "negatives", self._split, attempt, *stream)
            drawn = self._proposals(bits)
            before, after = (
                repeats.count(users[pending], drawn, x[pending]) for x in (start, stop)
            )
            items[pending[before == after]] = drawn[before == after]
            pending = pending[before != after]
        return items

    def _proposals(self, bits: np.ndarray) -> np.ndarray:
        if self._data.negatives == "uniform":
            return (bits % np.uint64(self._items)).astype(np.int64)
        items, training = self._store["item"], self._store["train_rows"]
        if self._split == "train":
            return items.take(training[bits % np.uint64(len(training))])
        return items[bits % np.uint64(len(items))]  # Or a new item would always be a positive.

    def _barred_rows(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The user's events whose items cannot be negatives."""
        store, users = self._store, self._user.take(rows)
        start, stop = (store["all_offsets"].take(users + i) for i in (0, 1))
        if self._data.repeat_negatives:
            times = store["time"].take(rows)
            start, stop = (self._batcher.stops_before(users, times + i) for i in (0, 1))
        if self._split == "train":
            stop = first_not_below(store["split"], start, stop, np.ones_like(start))
        return start, stop


def negatives_for(batcher: Batcher, split: str) -> UniformNegatives:
    if batcher.data.negatives == "uniform" and not batcher.data.repeat_negatives:
        return UniformNegatives(batcher.store, split)
    return RedrawnNegatives(batcher, split)
