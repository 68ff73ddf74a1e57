"""Packing examples into windows, each of which holds its examples' histories only once.

Examples come in the order of user and time, so a history mostly repeats the one before it. A window
takes consecutive examples for as long as they and their new events fit, whoever their users are.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import numpy as np

from bst_jax.core.batch import WINDOW_STOP, WINDOW_USER, Batch
from bst_jax.data.batches.batcher import Batcher
from bst_jax.data.batches.histories import EventHistories, Spans
from bst_jax.data.derived.interface import Past, Targets

_SCORING_TARGETS = 64
_SLOT_MULTIPLE = 16  # Rows of this length suit vector instructions.


class WindowShape(NamedTuple):
    targets: int
    slots: int

    @classmethod
    def holding(cls, targets: int, longest: int, per_event: float = 1) -> "WindowShape":
        """Room for the longest history, and for the events that the further targets add."""
        events = longest + int((targets - 1) // per_event)
        return cls(targets, events + -events % _SLOT_MULTIPLE)


def window_reach(spans: Spans, shape: WindowShape) -> np.ndarray:
    """For a window that starts at each example, the first one that does not fit."""
    needed, count = np.cumsum(_new_events(spans)), len(spans.stop)
    # A window's first example brings its whole history.
    fitting = np.searchsorted(needed, needed - spans.length + shape.slots, "right")
    return np.minimum(fitting, np.arange(count) + shape.targets)


def pack_starts(reach: np.ndarray, requests: np.ndarray | None = None) -> np.ndarray:
    """The first example of each pack. It ends at one of the `requests`' edges, if any fits."""
    if requests is not None:
        whole = requests[requests.searchsorted(reach, "right") - 1]
        reach = np.where(whole > np.arange(len(reach)), whole, reach)
    starts, start = [], 0
    while start < len(reach):
        starts.append(start)
        start = reach[start]
    return np.array(starts, np.int64)


def fitted(
    edges_for: Callable[[WindowShape], np.ndarray], shape: WindowShape
) -> tuple[WindowShape, np.ndarray]:
    """A shape that is not mostly padding, and its edges: each window's start, and then the end.

    Where users have few examples each, the slots fill up long before the targets do.
    """
    edges = edges_for(shape)
    while shape.targets >= 4 and 4 * edges[-1] < shape.targets * (len(edges) - 1):
        shape = shape._replace(targets=shape.targets // 4)
        edges = edges_for(shape)
    return shape, edges


def members(edges: np.ndarray, windows: np.ndarray, targets: int) -> tuple[np.ndarray, np.ndarray]:
    """The examples of these windows as [W, Q], and which are real. The last fills up a window."""
    numbers, stop = edges[windows, None] + np.arange(targets), edges[windows + 1, None]
    return np.minimum(numbers, stop - 1), numbers < stop


class Windows(NamedTuple):
    past: Past  # [W, P], padded on the right
    owners: np.ndarray  # the user of each slot
    users: np.ndarray  # [W, Q]
    stops: np.ndarray  # [W, Q]: the slot after each example's latest event

    @classmethod
    def of(cls, events: EventHistories, spans: Spans, shape: WindowShape, training: bool) -> Self:
        """`spans` are those of `members`, flattened."""
        new = _new_events(spans)
        new[:: shape.targets] = spans.length[:: shape.targets]
        stops = np.cumsum(new.reshape(-1, shape.targets), 1)
        mask = np.arange(shape.slots) < stops[:, -1:]
        offsets, owners = np.zeros((2, *mask.shape), np.int64)
        offsets[mask] = np.repeat(spans.stop - stops.ravel(), new)
        owners[mask] = np.repeat(spans.users, new)
        rows = events.rows_at(offsets + np.arange(shape.slots), mask)
        users = spans.users.reshape(stops.shape)
        past = events.past_at(rows, mask, events.pasts["time"].take(rows), training)  # no gaps
        return cls(past, owners, users, stops)

    def marked(self, batch: Batch) -> Batch:
        """The batch of this past, with the fields that say which slots each target may see."""
        target = {WINDOW_USER: self.users, WINDOW_STOP: self.stops}
        return Batch(
            batch.history | {WINDOW_USER: self.owners.astype(np.int32)},
            batch.target | {k: x.reshape(-1, 1).astype(np.int32) for k, x in target.items()},
            batch.mask,
        )


class WindowBatcher(Batcher):
    """It packs the rows to score, in whatever order they come, into windows."""

    def for_scoring(
        self, histories: EventHistories, spans: Spans, targets: Targets
    ) -> tuple[Batch, np.ndarray | slice]:
        if len(spans.users) == 1:
            return super().for_scoring(histories, spans, targets)
        order = np.lexsort((spans.stop, spans.users))
        in_order = Spans(*(x[order] for x in spans))
        shape, edges = fitted(
            lambda shape: np.append(pack_starts(window_reach(in_order, shape)), len(order)),
            WindowShape.holding(_SCORING_TARGETS, histories.length),
        )
        places, real = members(edges, np.arange(len(edges) - 1), shape.targets)
        sources = order[places.ravel()]
        spans, targets = jax.tree.map(lambda x: x[sources], (spans, targets))
        windows = Windows.of(histories, spans, shape, training=False)
        batch = windows.marked(self.complete(windows.past, targets))
        return batch, np.flatnonzero(real)[np.argsort(order)]


def _new_events(spans: Spans) -> np.ndarray:
    """How many events of each history the example before it lacks."""
    new = spans.length.copy()
    goes_on = np.diff(spans.users) == 0
    np.minimum(new[1:], np.diff(spans.stop), out=new[1:], where=goes_on)
    return new
