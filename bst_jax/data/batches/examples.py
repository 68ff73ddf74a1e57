"""The examples of a split: its events and, where the log has no labels, sampled negatives."""

from functools import cached_property

import numpy as np

from bst_jax.core.batch import LABEL, Supervision
from bst_jax.core.chunks import map_in_chunks, row_chunks, row_numbers, scratch_array
from bst_jax.core.errors import UserError
from bst_jax.data.batches.batcher import Batcher, Examples
from bst_jax.data.draws import first_not_below, random_bits, ranges
from bst_jax.data.store.events import EventStore
from bst_jax.data.store.indexes import changes
from bst_jax.settings import DataSettings

_REDRAWS = 16
_ROWS_AT_ONCE = 2**20


class Split:
    """Numbers a split's examples from 0: each event, followed by its negatives."""

    def __init__(self, batcher: Batcher, name: str, only_new: bool = False) -> None:
        self.store, self.name = batcher.store, name
        rows = self.store.split_rows(name)
        self.events = self._rows = rows[~self.store.already_trained(rows)] if only_new else rows
        self.group, self._lone_rows = 1, self._rows[:0]  # A group is the examples of one event.
        if not self.store.labelled:
            self.group += batcher.data.num_negatives
            self._negatives = Negatives(self.store, batcher.data, name)
            self._set_aside_events_without_negatives()

    def __len__(self) -> int:
        return len(self._rows) * self.group + len(self._lone_rows)

    def all(self) -> Examples:
        """As they are scored. Those of a large split lie on disk."""
        kinds = (column.dtype for column in self.take(np.arange(1)))
        whole = Examples(*(scratch_array((len(self),), kind) for kind in kinds))
        for part in row_chunks(len(self)):
            for column, values in zip(whole, self.take(row_numbers(part)), strict=True):
                column[part] = values
        return whole

    def rows(self, numbers: np.ndarray) -> np.ndarray:
        """The event of each example. They come in the order of user and time."""
        rows = self._rows.take(numbers // self.group, mode="clip")
        if len(self._lone_rows):
            lone = numbers - len(self._rows) * self.group
            rows[lone >= 0] = self._lone_rows[lone[lone >= 0]]
        return rows

    def take(self, numbers: np.ndarray, *stream: object) -> Examples:
        """The examples with these numbers.

        `stream` seeds the sampled negatives. Evaluation passes none, so its negatives never vary.
        """
        store = self.store
        rows = self.rows(numbers)
        if store.labelled:
            return Examples(rows, rows, store.labels.take(rows))
        negative = (numbers % self.group > 0) & (numbers < len(self._rows) * self.group)
        items = store.items.take(rows)
        items[negative] = self._negatives.draw(rows[negative], numbers[negative], *stream)
        # Positives are described the way negatives are, or the difference would leak the label.
        return Examples(rows, store.item_rows.take(items), (~negative).astype(np.int8))

    def supervision(self, examples: Examples) -> Supervision:
        """The examples' labels and weights. A sampled negative has the weight of its positive."""
        weights = None
        if self.store.schema.weighted:
            weights = self.store["weight"].take(examples.rows) / self._mean_training_weight
        labels = {
            name: np.where(own < 0, np.nan, own).astype(np.float32)
            for name, own in self.outcomes(examples).items()
        }
        return Supervision(labels, weights)

    def outcomes(self, examples: Examples) -> dict[str, np.ndarray]:
        """Each label by its name, the main one first. −1 stands for a missing one."""
        named = enumerate(self.store.outcomes)
        several = {name: self.store.column(f"outcome_{n}", examples.rows) for n, name in named}
        return several or {LABEL: examples.labels}

    @cached_property
    def request_edges(self) -> np.ndarray:
        """In a log of requests, the number of each one's first example, and then the count."""
        starts = []
        for first in range(0, len(self), _ROWS_AT_ONCE):
            rows = self._rows[max(first - 1, 0) : first + _ROWS_AT_ONCE]
            new = changes(*(self.store[name].take(rows) for name in ("user", "time", "request")))
            starts.append(first + np.flatnonzero(new[1:] if first else new))
        return np.concatenate([*starts, [len(self)]])

    @cached_property
    def _mean_training_weight(self) -> float:
        mean = float(self.store.column("weight", self.store.train_rows).mean(dtype=np.float64))
        if not mean:
            raise UserError("Every training row has the weight 0. Check data.columns.weight.")
        return mean

    def _set_aside_events_without_negatives(self) -> None:
        """Those that bar every item are numbered last."""
        if not (lone := self._negatives.lacking(self._rows)).any():
            return
        if lone.all():
            raise UserError(
                f"No negatives can be drawn for the {self.name} split: each event's basket, or "
                "under data.repeat_negatives=False its user, has every item. Give a log with "
                "labels (data.columns.label), or with more items."
            )
        self._rows, self._lone_rows = self._rows[~lone], self._rows[lone]


class Negatives:
    """An event bars its basket's items, or all of its user's. Training knows its own rows alone.

    An item that is barred is drawn again, and in the end evenly from those that are not.
    """

    def __init__(self, store: EventStore, data: DataSettings, split: str) -> None:
        self._store, self._data, self._split, self._user = store, data, split, store.users
        items = store.schema.fields["item"]
        self._items = items.in_training if split == "train" else items.distinct
        self._redraws = _REDRAWS if data.repeat_negatives or data.negatives == "popular" else 0

    def lacking(self, rows: np.ndarray) -> np.ndarray:
        """Which of these events bar every item."""
        has_enough = np.diff(self._store.user_offsets) >= self._items
        lacking = map_in_chunks(lambda own: has_enough.take(self._user.take(own)), rows)
        (possible,) = np.nonzero(lacking)
        for first in range(0, len(possible), _ROWS_AT_ONCE):
            own = possible[first : first + _ROWS_AT_ONCE]
            firsts, barred = self._barred(rows[own])
            start, stop = barred.searchsorted([firsts, firsts + self._items])
            lacking[own] = stop - start == self._items
        return lacking

    def draw(self, rows: np.ndarray, counters: np.ndarray, *stream: object) -> np.ndarray:
        (firsts, barred), items = self._barred(rows), np.empty(len(rows), np.int64)
        pending, name = np.arange(len(rows)), ("negatives", self._split)
        for attempt in range(self._redraws):
            items[pending] = self._proposals(
                random_bits(counters[pending], *name, attempt, *stream)
            )
            keys = firsts[pending] + items[pending]
            pending = pending[barred.take(barred.searchsorted(keys), mode="clip") == keys]
            if not len(pending):
                return items
        # The n-th free item lies past each barred one that has at most n free ones before it.
        own = barred % self._items
        free_before = own - (np.arange(len(own)) - barred.searchsorted(barred - own))
        start, stop = barred.searchsorted([firsts[pending], firsts[pending] + self._items])
        free = (self._items - (stop - start)).astype(np.uint64)
        rank = (random_bits(counters[pending], *name, *stream) % free).astype(np.int64)
        items[pending] = rank + first_not_below(free_before, start, stop, rank + 1) - start
        return items

    def _proposals(self, bits: np.ndarray) -> np.ndarray:
        if self._data.negatives == "uniform":
            return (bits % np.uint64(self._items)).astype(np.int64)
        items, training = self._store.items, self._store.train_rows
        if self._split == "train":
            return items.take(training[bits % np.uint64(len(training))])
        return items[bits % np.uint64(len(items))]  # Or a new item would always be a positive.

    def _barred(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A number for each event, and the sorted sums of such a number and an item that it bars.

        Events that bar the same items share their number, so a basket is listed only once.
        """
        store, users = self._store, self._user.take(rows)
        if self._data.repeat_negatives:
            times = store.times.take(rows)
            start, stop = (store.stops_before(users, times + i) for i in (0, 1))
        else:
            start, stop = (store.user_offsets.take(users + i) for i in (0, 1))
        _, first, groups = np.unique(start, return_index=True, return_inverse=True)
        owners, events = ranges(start[first], stop[first])
        keys = owners * self._items + store.items.take(events)
        keys = keys[
            ~store.is_behaviour(events)
            & ((store.split_numbers.take(events) == 0) | (self._split != "train"))
        ]
        keys.sort()
        return groups * self._items, keys[np.diff(keys, prepend=-1) > 0]
