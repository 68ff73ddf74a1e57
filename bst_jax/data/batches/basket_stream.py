"""The next-item model's training batches: windows of baskets, and items to tell them from.

A basket's softmax runs over items of its own, which are its contents and its user's past items,
and over items that the whole batch shares. Where there are too many of a kind, some are drawn, and
each counts for those that it stands for. That is the log-Q correction.
"""

import math
from typing import NamedTuple

import numpy as np

from bst_jax.core.batch import REPEATS, Array, Batch
from bst_jax.data.batches.baskets import Baskets, excludes_seen
from bst_jax.data.batches.batcher import Batcher
from bst_jax.data.batches.shared_items import OwnMarks, SharedItems
from bst_jax.data.batches.window_stream import WindowStream
from bst_jax.data.batches.windows import Windows
from bst_jax.data.derived.positions import NOW, Era
from bst_jax.data.derived.repeats import Repeats
from bst_jax.data.draws import fractions
from bst_jax.data.store.indexes import training_item_rows
from bst_jax.settings import TrainSettings

MOST_CONTENTS = 16
MOST_PAST, FEW_PAST = 64, 1  # Few suffice where the seen items are left out anyway.


class Choices(NamedTuple):
    """What the next-item loss knows of B baskets, each with K items of its own, and S shared ones.

    An item's count says how many of the catalogue's items it stands for in the softmax.
    """

    shares_BK: Array  # of the basket's loss; 0 for an item that is not in it
    counts_BK: Array
    counts_S: Array
    marks_BW: Array  # see `OwnMarks`
    weights_B: Array


class BasketStream(WindowStream):
    has_labels = False
    rows_at_once = 2048

    def __init__(
        self, baskets: Baskets, batcher: Batcher, batch_size: int, train: TrainSettings, seed: int
    ) -> None:
        super().__init__(baskets, batcher, batch_size, train, seed)
        self._item_rows = training_item_rows(batcher.store)
        self._baskets, store, targets = baskets, batcher.store, self.shape.targets
        self._scoring_shape = self.shape._replace(targets=2 * math.ceil(targets / baskets.group))
        # An item that is in the behaviour alone is a choice too.
        items = store.schema.fields["item"].in_training
        counts = np.zeros(items, np.int64)
        np.add.at(counts, store.column("item", store.train_rows), 1)
        counts = counts.clip(1)
        size = min(len(counts), train.softmax_items)
        self._shared = SharedItems(counts, size + -size % train.batch_windows)
        self._contents = min(baskets.largest, MOST_CONTENTS)
        self._past = FEW_PAST if excludes_seen(batcher) else MOST_PAST

    def batches(self, step: int, count: int, share: slice = slice(None)) -> tuple[Batch, Choices]:
        """A window's targets are the own items of each basket, and then its part of the shared."""
        batcher, store, baskets = self._batcher, self._batcher.store, self.shape.targets
        _, numbers, weights, counters = self._members(step, count, share)
        rows = self._baskets.rows(numbers)
        users, stops = store.users.take(rows), batcher.histories.stops_of(rows)
        each_basket = (counters[:, None] * baskets + np.arange(baskets)).ravel()
        offsets = fractions(each_basket, "own items", self._seed)

        contents, shares, in_basket = self._targets(numbers, offsets)
        repeats = Repeats(store, users)
        had = repeats.count_distinct(users, stops)
        places, past_counts = _some_of(had, offsets, self._past)
        past, some = np.zeros(places.shape, contents.dtype), had > 0
        past[some] = repeats.nth_distinct(users[some], places[some])
        in_contents = np.zeros(past.shape, bool)
        for items in contents.T:
            in_contents |= past == items[:, None]
        past_counts *= ~in_contents
        own = np.hstack([contents, past])

        shared, shared_counts = self._shared.draw(
            fractions(step + np.arange(count), "shared items", self._seed)
        )
        marks = OwnMarks(shared, len(rows)).of(repeats, users, stops, contents)
        shared, shared_counts = (
            x.reshape(count, self.parts, -1)[:, share].reshape(len(counters), -1)
            for x in (shared, shared_counts)
        )
        item_rows = self._item_rows.take(np.hstack([own.reshape(len(counters), -1), shared]))
        batch = self._windows_with(rows, item_rows, counters)
        counts = np.hstack([in_basket, past_counts], dtype=np.float32)
        in_use = np.where(counts > 0, own, -1).ravel()  # An unknown item is quickly described.
        pairs = np.repeat(users, own.shape[1]), in_use, np.repeat(stops, own.shape[1])
        batch.target[REPEATS] = repeats.describe(*pairs)
        return batch, Choices(
            np.hstack([shares, 0 * past_counts], dtype=np.float32),
            counts,
            shared_counts.ravel().astype(np.float32),
            marks,
            weights,
        )

    def _targets(self, numbers: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, ...]:
        """[B, K]: the items to predict, their shares of the loss, and which places are in use."""
        store = self._batcher.store
        numbers, copies = np.unique(numbers, return_inverse=True)  # The last fills up a window.
        owners, events = self._baskets.contents(numbers)
        places, counts = _some_of(np.bincount(owners)[copies], offsets, self._contents)
        events = events[owners.searchsorted(copies)[:, None] + places]
        shares = counts / counts.sum(1, keepdims=True)
        if store.schema.weighted:
            shares *= store["weight"].take(events)
        return store.items.take(events), shares, counts > 0

    def _windows_with(self, rows: np.ndarray, item_rows: np.ndarray, counters: np.ndarray) -> Batch:
        batcher = self._batcher
        windows = Windows.of(self._events, self._events.spans_of(rows), self.shape, training=True)
        targets = batcher.targets(item_rows.ravel(), item_rows.ravel(), training=True)
        users = {
            field: batcher.store.target_codes(field, rows, True) for field in batcher.fields.user
        }
        self._dropout(counters, 1).apply(windows.past.codes, "history")
        of_items = {field: targets.codes[field] for field in batcher.fields.item}
        self._dropout(counters, item_rows.shape[1]).apply(of_items, "target")
        self._dropout(counters, self.shape.targets).apply(users, "user")
        batch = windows.marked(batcher.complete(windows.past, targets))
        for era in (feature for feature in batcher.fields.by_feature if isinstance(feature, Era)):
            users[NOW] = era.codes_at(batcher.store.times.take(rows))[:, None]
        return batch._replace(target=batch.target | users)


def _some_of(sizes: np.ndarray, offsets: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """`most` evenly spaced places below each size, and how many each stands for.

    A smaller size repeats its last place, which then stands for none.
    """
    sizes, slots = sizes[:, None], np.arange(most)
    stride = np.maximum(sizes / most, 1)
    places = np.minimum((offsets[:, None] + slots) * stride, sizes - 1).astype(np.int64)
    return places, np.where(slots < sizes, stride, 0)
