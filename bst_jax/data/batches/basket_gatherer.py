"""This file gathers the next-item model's training batches.

An example is a *basket*: one user's positive events at one timestamp. Consecutive baskets share a
*window*, which stores the events of their histories only once (see `windows.py`). The model learns
to pick a basket's items out of the catalogue. A softmax over the whole catalogue would cost too
much, so it runs over two sets:

- A basket's *personal items* are its contents and the items of its user's history. Each of them is
  scored with its repeat features, which say how often and how lately the user had it.
- The *shared items* are drawn from the catalogue once for a step, and serve all of its baskets.

Where a set has too many items, some are sampled, and each sampled item counts for as many items as
it stands for. This is the log-Q correction of a sampled softmax.

In the shapes, B counts the baskets, K a basket's personal items, S the shared items, and W the
32-bit words that hold one bit for each shared item.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from bst_jax.core.batch import REPEATS, Array, Batch
from bst_jax.data.batches.baskets import Baskets, excludes_seen
from bst_jax.data.batches.batcher import Batcher
from bst_jax.data.batches.examples import Split
from bst_jax.data.batches.gatherers import SCORING_BATCHES, ScoringBatch
from bst_jax.data.batches.id_dropout import IdDropoutPlan, row_counters
from bst_jax.data.batches.learned_items import training_events_by_item
from bst_jax.data.batches.orders import Order, Selection
from bst_jax.data.batches.shared_items import PersonalItemMarks, SharedItems
from bst_jax.data.batches.window_gatherer import gather_windows, scoring_windows
from bst_jax.data.batches.windows import WindowShape
from bst_jax.data.derived.positions import BASKET_ERA, Era
from bst_jax.data.derived.repeats import Repeats
from bst_jax.data.draws import fractions
from bst_jax.data.store.events import EventStore
from bst_jax.data.store.indexes import training_item_rows

MAX_CONTENT_ITEMS = 16  # At most this many items are sampled from a basket's contents,
MAX_HISTORY_ITEMS = 64  # and at most this many from its user's history.
# This takes the place of MAX_HISTORY_ITEMS if recommendations leave out the user's earlier items.
_HISTORY_ITEMS_IF_EXCLUDED = 1


class Choices(NamedTuple):
    """`Choices` tell the next-item loss which items each basket's softmax runs over.

    An item's count says how many of the catalogue's items it stands for. Padding has the count 0.
    """

    shares_BK: Array  # each personal item's share of the loss; 0 if it is not in the basket
    counts_BK: Array
    counts_S: Array
    marks_BW: Array  # the shared items that a basket must skip; see `PersonalItemMarks`
    weights_B: Array  # 0 for a basket that only pads its window


class _Contents(NamedTuple):
    """These are the sampled contents of B baskets, which are the items to predict."""

    items: np.ndarray  # [B, slots]
    shares: np.ndarray  # [B, slots]: each item's share of its basket's loss
    is_real: np.ndarray  # [B, slots]: False at padding


class _Sample(NamedTuple):
    """A `_Sample` holds sampled items, or their indices, and how many items each stands for."""

    values: np.ndarray
    counts: np.ndarray


class SoftmaxItems(NamedTuple):
    """`SoftmaxItems` say from which items a basket's softmax is drawn, and how many it takes."""

    item_rows: np.ndarray  # for each item, the event whose features describe it
    shared: SharedItems
    largest_basket: int  # the most events that a basket has
    excludes_seen: bool  # whether recommendations leave out the user's earlier items

    @classmethod
    def in_training(cls, batcher: Batcher, baskets: Baskets, count: int, windows: int) -> Self:
        """Returns those of the training split. Up to `count` shared items fill these windows."""
        store = batcher.store
        items = np.arange(store.schema.fields["item"].in_training)
        events_by_item = training_events_by_item(store)[: len(items)]
        # An item that occurs only as behaviour (events that only enter histories) can be drawn too.
        size = shared_item_count(min(len(items), count), windows)
        shared = SharedItems(items, events_by_item.clip(min=1), size)
        return cls(training_item_rows(store), shared, baskets.max_size, excludes_seen(batcher))


def shared_item_count(wanted: int, windows: int) -> int:
    """Returns the wanted number of shared items, rounded up to divide among the windows."""
    return math.ceil(wanted / windows) * windows


def scoring_shape(shape: WindowShape, baskets_per_event: float) -> WindowShape:
    """Returns the shape of windows that hold single examples to score, in place of baskets."""
    events_per_window = math.ceil(shape.targets / baskets_per_event)
    return shape._replace(targets=2 * events_per_window)


class BasketGatherer:
    """This gatherer makes windows of baskets, with the items that their softmax runs over.

    The targets of a window are the personal items of each of its baskets, followed by the window's
    slice of the step's shared items.

    Args:
        baskets: The training baskets, which the order numbers.
        order: An order whose packs fit into windows of this `shape`.
        shape: The shape of a window, whose `targets` is its number of baskets.
        softmax_items: The items that the softmax is drawn from.
        dropout: The rates at which ids are replaced by the unknown id.
        seed: The seed of the sampled items.
    """

    has_labels = False
    rows_per_call = 2048

    def __init__(
        self,
        baskets: Baskets,
        order: Order,
        shape: WindowShape,
        softmax_items: SoftmaxItems,
        dropout: IdDropoutPlan,
        seed: int,
    ) -> None:
        self.baskets = baskets
        self._windows_per_step = order.parts
        self._shape = shape
        self._dropout = dropout
        self._seed = seed
        self._item_rows = softmax_items.item_rows
        self._shared_items = softmax_items.shared
        self._content_slots = min(softmax_items.largest_basket, MAX_CONTENT_ITEMS)
        self._history_slots = (
            _HISTORY_ITEMS_IF_EXCLUDED if softmax_items.excludes_seen else MAX_HISTORY_ITEMS
        )
        self._scoring_shape = scoring_shape(shape, baskets.examples_per_event)
        self.scoring_parts = SCORING_BATCHES * order.parts

    def training_batch(self, batcher: Batcher, selection: Selection) -> tuple[Batch, Choices]:
        """Returns the windows of the selected baskets, and the choices of their softmax."""
        store = batcher.store
        window_count = len(selection.counters)
        rows = self.baskets.rows(selection.numbers)
        users = store.users.take(rows)
        stops = batcher.histories.history_stops(rows)
        repeats = Repeats(store, users)

        basket_counters = row_counters(selection.counters, self._shape.targets)
        offsets = fractions(basket_counters, "own items", self._seed)
        contents = self._sample_contents(store, selection.numbers, offsets)
        history = self._sample_history(repeats, users, stops, offsets, contents.items)
        personal_BK = np.hstack([contents.items, history.values])
        counts_BK = np.hstack([contents.is_real, history.counts], dtype=np.float32)
        shares_BK = np.hstack([contents.shares, np.zeros_like(history.counts)], dtype=np.float32)

        step_offsets = fractions(selection.steps, "shared items", self._seed)
        shared_items, shared_counts = self._shared_items.draw(step_offsets)
        marks = PersonalItemMarks(shared_items, len(rows))
        marks_BW = marks.compute(repeats, users, stops, contents.items)
        counts_S = self._by_window(shared_counts, selection).ravel().astype(np.float32)

        target_items = np.hstack(
            [personal_BK.reshape(window_count, -1), self._by_window(shared_items, selection)]
        )
        batch = self._gather(batcher, rows, target_items, selection.counters)

        # Padding is described as the unknown item −1, which takes the least time.
        described_items = np.where(counts_BK > 0, personal_BK, -1).ravel()
        slots = personal_BK.shape[1]
        batch.target[REPEATS] = repeats.describe(
            np.repeat(users, slots), described_items, np.repeat(stops, slots)
        )
        return batch, Choices(shares_BK, counts_BK, counts_S, marks_BW, selection.weights)

    def scoring_batches(
        self, batcher: Batcher, split: Split, numbers: np.ndarray, share: slice
    ) -> Iterator[ScoringBatch]:
        """Yields batches of windows that hold these ascending examples of a split in order."""
        return scoring_windows(
            batcher, split, numbers, share, self._scoring_shape, self.scoring_parts
        )

    def _sample_contents(
        self, store: EventStore, numbers: np.ndarray, offsets: np.ndarray
    ) -> _Contents:
        """Samples the items to predict from the baskets with these numbers."""
        # A window is padded with copies of its last basket, which need to be read only once.
        distinct_numbers, distinct_index = np.unique(numbers, return_inverse=True)
        basket_ids, content_rows = self.baskets.contents(distinct_numbers)
        sizes = np.bincount(basket_ids)[distinct_index]
        starts = basket_ids.searchsorted(distinct_index)

        indices, counts = _systematic_sample(sizes, offsets, self._content_slots)
        rows = content_rows[starts[:, None] + indices]
        shares = counts / counts.sum(1, keepdims=True)
        if store.schema.weighted:
            assert store.weights is not None
            shares *= store.weights.take(rows)
        return _Contents(store.items.take(rows), shares, is_real=counts > 0)

    def _sample_history(
        self,
        repeats: Repeats,
        users: np.ndarray,
        stops: np.ndarray,
        offsets: np.ndarray,
        contents: np.ndarray,
    ) -> _Sample:
        """Samples from the distinct items that each basket's user had before the basket."""
        sizes = repeats.count_distinct(users, stops)
        indices, counts = _systematic_sample(sizes, offsets, self._history_slots)
        items = np.zeros(indices.shape, contents.dtype)
        has_history = sizes > 0
        items[has_history] = repeats.nth_distinct(users[has_history], indices[has_history])

        # An item that is among the contents is in the softmax already.
        is_in_contents = np.zeros(items.shape, bool)
        for content_items in contents.T:
            is_in_contents |= items == content_items[:, None]
        counts *= ~is_in_contents
        return _Sample(items, counts)

    def _by_window(self, values: np.ndarray, selection: Selection) -> np.ndarray:
        """Deals values of the shared items, [steps, S], out to the selected windows, a row each."""
        by_step_and_window = values.reshape(len(selection.steps), self._windows_per_step, -1)
        return by_step_and_window[:, selection.share].reshape(len(selection.counters), -1)

    def _gather(
        self, batcher: Batcher, rows: np.ndarray, target_items: np.ndarray, counters: np.ndarray
    ) -> Batch:
        """Returns a batch whose item fields have a row per target, and user fields one per basket.

        Args:
            batcher: The batcher of the log.
            rows: The first event of each basket.
            target_items: The items to embed, with a row for each window.
            counters: Each window's index in the whole of training.
        """
        store = batcher.store
        windows = gather_windows(batcher, rows, self._shape, training=True)
        item_rows = self._item_rows.take(target_items).ravel()
        targets = batcher.targets(item_rows, item_rows, training=True)
        item_codes = {field: targets.codes[field] for field in batcher.fields.item}
        user_codes = {
            field: store.target_codes(field, rows, training=True) for field in batcher.fields.user
        }

        self._dropout.for_parts(counters, 1).apply(windows.events.codes, "history")
        self._dropout.for_parts(counters, target_items.shape[1]).apply(item_codes, "target")
        self._dropout.for_parts(counters, self._shape.targets).apply(user_codes, "user")

        batch = windows.to_batch(batcher, targets)
        for feature in batcher.fields.by_feature:
            if isinstance(feature, Era):
                user_codes[BASKET_ERA] = feature.codes_at(store.times.take(rows))[:, None]
        return batch._replace(target=batch.target | user_codes)


def _systematic_sample(sizes: np.ndarray, offsets: np.ndarray, slots: int) -> _Sample:
    """Picks `slots` evenly spaced indices into each of several lists, from a random offset on.

    With 2 slots and the offset 0.5, a list of 8 gives the indices 2 and 6, which count 4 times
    each. A list that is shorter than `slots` is taken whole, and then repeats its last index with
    the count 0.

    Args:
        sizes: The length of each list.
        offsets: A random number from 0 to below 1 for each list.
        slots: The number of indices to pick from each list.
    """
    sizes = sizes[:, None]
    slot_numbers = np.arange(slots)
    strides = np.maximum(sizes / slots, 1)
    indices = np.minimum((offsets[:, None] + slot_numbers) * strides, sizes - 1).astype(np.int64)
    return _Sample(indices, counts=np.where(slot_numbers < sizes, strides, 0))
