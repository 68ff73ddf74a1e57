"""A window holds the histories of several consecutive examples, with each event stored only once.

Examples come in the order of user and time, so a history mostly repeats the one before it. A window
has a fixed number of *slots* for events, and a fixed number of *targets*, which are its examples.
It takes consecutive examples for as long as they and their new events fit, whoever their users are.

For example, take Ann's examples with the histories [a] and [a, b], and Bob's with [x]:

    events in the slots    a    b    x    (padding)
    user of each slot      Ann  Ann  Bob
    stop of each target    1, 2 and 3

A target sees the slots of its own user that lie before its stop. In the shapes, W is the number of
windows, P the number of slots, and Q the number of targets.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from bst_jax.core.batch import WINDOW_STOP, WINDOW_USER, Batch
from bst_jax.data.batches.batcher import Batcher
from bst_jax.data.batches.histories import EventHistories, Spans
from bst_jax.data.batches.packing import pack_members, pack_starts
from bst_jax.data.derived.interface import Past, Targets

_SCORING_TARGETS = 64  # the most targets in a window that `WindowBatcher` makes
_SHORT_WINDOW_TARGETS = 32  # the same, for a window that takes only short histories
_USERS_PER_WINDOW = 16  # Users share no events, so their histories soon fill the slots.
_FEW_WINDOWS = 16  # One call of a model takes this many, so a smaller shape would save little.
_SLOT_MULTIPLE = 16  # The slots are rounded up to a multiple of this, for vector instructions.
_SHRINK_FACTOR = 4  # See `fit_shape`.


class WindowShape(NamedTuple):
    """A `WindowShape` says how many examples and how many events a window has room for."""

    targets: int
    slots: int

    @classmethod
    def holding(cls, targets: int, longest_history: int, examples_per_event: float = 1) -> Self:
        """Returns a shape with slots for the longest history and what the later targets add."""
        events = longest_history + int((targets - 1) // examples_per_event)
        return cls(targets, slots=math.ceil(events / _SLOT_MULTIPLE) * _SLOT_MULTIPLE)


def window_reach(spans: Spans, shape: WindowShape) -> np.ndarray:
    """Returns, for a window that starts at each example, the first example that does not fit."""
    events_so_far = np.cumsum(count_new_events(spans))
    # A window's first example brings its whole history, and each later one only its new events.
    free_slots = shape.slots - spans.length
    reach_by_slots = np.searchsorted(events_so_far, events_so_far + free_slots, "right")
    reach_by_targets = np.arange(len(spans.stop)) + shape.targets
    return np.minimum(reach_by_slots, reach_by_targets)


def fit_shape(
    edges_for_shape: Callable[[WindowShape], np.ndarray], shape: WindowShape, few_windows: int = 0
) -> tuple[WindowShape, np.ndarray]:
    """Divides a shape's targets by 4, until examples fill at least a quarter of all targets.

    Where users have few examples each, the slots fill up long before the targets do.

    Args:
        edges_for_shape: It packs the examples into windows of a shape, and returns their edges.
        shape: The shape to start from.
        few_windows: Up to this many windows keep their shape, since compiling another one would
            cost more than it saves.

    Returns:
        The shape, and the edges for it.
    """
    edges = edges_for_shape(shape)
    while shape.targets >= _SHRINK_FACTOR and len(edges) - 1 > few_windows:
        examples = edges[-1]
        padded_targets = shape.targets * (len(edges) - 1)
        if examples * _SHRINK_FACTOR >= padded_targets:
            break
        shape = shape._replace(targets=shape.targets // _SHRINK_FACTOR)
        edges = edges_for_shape(shape)
    return shape, edges


class Windows(NamedTuple):
    """`Windows` hold the events of W windows, and say which of them each target may see."""

    events: Past  # [W, P]: the events, padded on the right
    slot_users: np.ndarray  # [W, P]: the user of each slot
    users: np.ndarray  # [W, Q]: the user of each target
    stops: np.ndarray  # [W, Q]: the slot after each target's latest event

    @classmethod
    def from_spans(
        cls, histories: EventHistories, spans: Spans, shape: WindowShape, training: bool
    ) -> Self:
        """Lays out the histories of W * Q examples, where Q consecutive ones share a window."""
        new_events = count_new_events(spans, window_starts=slice(None, None, shape.targets))
        stops_WQ = np.cumsum(new_events.reshape(-1, shape.targets), 1)
        mask_WP = np.arange(shape.slots) < stops_WQ[:, -1:]

        slot_users_WP = np.zeros(mask_WP.shape, np.int64)
        slot_users_WP[mask_WP] = np.repeat(spans.users, new_events)
        # An example's new events end at its stop both in the window and in the log, so they all
        # have the same offset from their slot to their index in the log.
        offsets_WP = np.zeros(mask_WP.shape, np.int64)
        offsets_WP[mask_WP] = np.repeat(spans.stop - stops_WQ.ravel(), new_events)
        rows_WP = histories.rows_at(offsets_WP + np.arange(shape.slots), mask_WP)

        # `read_events` computes each event's time gap to its target. Here an event has many
        # targets, so its own time is passed in place of theirs, and all gaps are 0.
        times_WP = histories.pasts.times.take(rows_WP)
        past = histories.read_events(rows_WP, mask_WP, times_WP, training)
        return cls(past, slot_users_WP, spans.users.reshape(stops_WQ.shape), stops_WQ)

    def to_batch(self, batcher: Batcher, targets: Targets) -> Batch:
        """Returns the batch of these windows, with the fields that say what each target sees."""
        batch = batcher.complete(self.events, targets)
        history = batch.history | {WINDOW_USER: self.slot_users.astype(np.int32)}
        target = batch.target | {
            WINDOW_USER: self.users.reshape(-1, 1).astype(np.int32),
            WINDOW_STOP: self.stops.reshape(-1, 1).astype(np.int32),
        }
        return Batch(history, target, batch.mask)


class WindowBatcher(Batcher):
    """This batcher sorts the targets to score by user and time, and packs them into windows."""

    def for_scoring(
        self, histories: EventHistories, spans: Spans, targets: Targets
    ) -> tuple[Batch, np.ndarray | slice]:
        """Returns a batch of windows, and the row of each target in it."""
        if len(spans.users) == 1:  # All the targets share one history already.
            return super().for_scoring(histories, spans, targets)
        largest_shape = WindowShape.holding(_SCORING_TARGETS, histories.length)
        return self._pack(histories, spans, targets, largest_shape, few_windows=0)

    def for_users(
        self, histories: EventHistories, spans: Spans, targets: Targets
    ) -> tuple[Batch, np.ndarray]:
        """Does what `for_scoring` does for one target of each user, in windows of a fixed shape."""
        shape = WindowShape.holding(_SCORING_TARGETS, histories.length)
        shape = shape._replace(targets=_USERS_PER_WINDOW)
        return self._pack(histories, spans, targets, shape, few_windows=len(spans.users))

    def _batch_of_many(
        self, histories: EventHistories, spans: Spans, targets: Targets, longest_history: int
    ) -> tuple[Batch, np.ndarray | slice]:
        """Packs short histories into small windows, since each target reads all of its window."""
        if longest_history < histories.length:
            shape = WindowShape(_SHORT_WINDOW_TARGETS, slots=longest_history)
        else:
            shape = WindowShape.holding(_SCORING_TARGETS, histories.length)
        return self._pack(histories, spans, targets, shape, _FEW_WINDOWS)

    def _pack(
        self,
        histories: EventHistories,
        spans: Spans,
        targets: Targets,
        largest_shape: WindowShape,
        few_windows: int,
    ) -> tuple[Batch, np.ndarray]:
        """Returns what `for_scoring` does. The last two arguments are those of `fit_shape`."""
        order = np.lexsort((spans.stop, spans.users))
        sorted_spans = spans.select(order)

        def edges_for_shape(shape: WindowShape) -> np.ndarray:
            return np.append(pack_starts(window_reach(sorted_spans, shape)), len(order))

        shape, edges = fit_shape(edges_for_shape, largest_shape, few_windows)
        sorted_indices, is_real = pack_members(edges, np.arange(len(edges) - 1), shape.targets)
        indices = order[sorted_indices.ravel()]

        windows = Windows.from_spans(histories, spans.select(indices), shape, training=False)
        rows = np.empty_like(order)
        rows[order] = np.flatnonzero(is_real)
        return windows.to_batch(self, targets.select(indices)), rows


def count_new_events(spans: Spans, window_starts: np.ndarray | slice = slice(0)) -> np.ndarray:
    """Returns how many events of each example's history the example before it lacks.

    Ann's histories [a] and [a, b], followed by Bob's [x, y], give 1, 1 and 2.

    A window starts empty, so the examples at `window_starts` bring their whole history.
    """
    counts = spans.length.copy()
    has_same_user = np.diff(spans.users) == 0
    np.minimum(counts[1:], np.diff(spans.stop), out=counts[1:], where=has_same_user)
    counts[window_starts] = spans.length[window_starts]
    return counts
