"""This file gathers the timeline model's batches, in which each pack of examples is a window.

A *pack* is a run of consecutive examples. A *window* stores the events of all their histories once,
and says which of them each example may see (see `windows.py`). The timeline model encodes those
events once for all of the window's examples.

Packs are given by their *edges*: [0, 3, 5] stands for the examples [0, 1, 2] and [3, 4]. An *order*
picks each step's packs, and a `share` is the windows of a batch that this process takes.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from bst_jax.core.batch import Batch, RequestSupervision, Supervision
from bst_jax.core.chunks import row_chunks
from bst_jax.core.threads import prefetch
from bst_jax.data.batches.baskets import Baskets
from bst_jax.data.batches.batcher import Batcher, Examples
from bst_jax.data.batches.examples import Split
from bst_jax.data.batches.gatherers import (
    ROWS_PER_CALL,
    SCORING_BATCHES,
    ScoringBatch,
    training_supervision,
)
from bst_jax.data.batches.histories import EventHistories
from bst_jax.data.batches.id_dropout import IdDropoutPlan
from bst_jax.data.batches.orders import Order, Selection
from bst_jax.data.batches.packing import pack_edges, pack_members
from bst_jax.data.batches.windows import (
    Windows,
    WindowShape,
    count_new_events,
    fit_shape,
    window_reach,
)

_WINDOWS_PER_CHUNK = 2**12


class WindowGatherer:
    """This gatherer makes a window of each pack, so its examples' histories are stored only once.

    Args:
        split: The training split, whose examples the order numbers.
        order: An order whose packs fit into windows of this `shape`. See `window_edges`.
        shape: The shape of a window.
        dropout: The rates at which ids are replaced by the unknown id.
        seed: The seed of the sampled negatives.
    """

    has_labels = True
    rows_per_call = ROWS_PER_CALL

    def __init__(
        self, split: Split, order: Order, shape: WindowShape, dropout: IdDropoutPlan, seed: int
    ) -> None:
        self._split = split
        self._shape = shape
        self._dropout = dropout
        self._seed = seed
        self.scoring_parts = SCORING_BATCHES * order.parts

    def training_batch(
        self, batcher: Batcher, selection: Selection
    ) -> tuple[Batch, Supervision | RequestSupervision]:
        """Returns the windows of the selected packs, with their examples' labels and weights."""
        examples = self._split.take(selection.numbers, self._seed, selection.epoch)
        windows = gather_windows(batcher, examples.rows, self._shape, training=True)
        targets = batcher.targets(examples.rows, examples.item_rows, training=True)

        history_dropout = self._dropout.for_parts(selection.counters, 1)
        history_dropout.apply(windows.events.codes, "history")
        target_dropout = self._dropout.for_parts(selection.counters, self._shape.targets)
        target_dropout.apply(targets.codes, "target")

        targets = batcher.add_pair_features_at_rows(targets, examples.rows)
        batch = windows.to_batch(batcher, targets)
        return batch, training_supervision(self._split, examples, selection)

    def scoring_batches(
        self, batcher: Batcher, split: Split, numbers: np.ndarray, share: slice
    ) -> Iterator[ScoringBatch]:
        """Yields batches of windows that hold these ascending examples in order."""
        return scoring_windows(batcher, split, numbers, share, self._shape, self.scoring_parts)


def scoring_windows(
    batcher: Batcher,
    split: Split,
    numbers: np.ndarray,
    share: slice,
    largest_shape: WindowShape,
    windows_per_batch: int,
) -> Iterator[ScoringBatch]:
    """Packs some ascending examples into windows, and yields the `share` of each batch of them.

    The last batch is padded by repeating the last window.
    """
    edges_for_shape = partial(window_edges, event_histories(batcher), split, numbers=numbers)
    shape, edges = fit_shape(edges_for_shape, largest_shape, few_windows=windows_per_batch)
    window_count = len(edges) - 1

    def gather(start: int) -> ScoringBatch:
        windows = start + np.arange(windows_per_batch)
        indices, is_real = pack_members(edges, np.minimum(windows, window_count - 1), shape.targets)
        is_real &= (windows < window_count)[:, None]
        examples = split.take(numbers[indices[share].ravel()])
        return _scoring_batch(batcher, examples, shape), is_real.ravel()

    starts = range(0, window_count, windows_per_batch)
    return (future.result() for future in prefetch(gather, starts))


def window_edges(
    histories: EventHistories,
    examples: Split | Baskets,
    shape: WindowShape,
    numbers: np.ndarray | None = None,
    request_edges: np.ndarray | None = None,
) -> np.ndarray:
    """Packs examples into windows of this shape, and returns the edges of the packs.

    Args:
        histories: The histories of the log's events.
        examples: A split's examples, or the baskets of the next-item model.
        shape: The shape of a window.
        numbers: The ascending examples to pack, which the edges then index. The default is all.
        request_edges: The edges of the requests, if windows should hold whole requests.
    """

    def reach_in_chunk(indices: np.ndarray) -> np.ndarray:
        rows = examples.rows(indices if numbers is None else numbers[indices])
        return window_reach(histories.spans_for_rows(rows), shape)

    count = len(examples) if numbers is None else len(numbers)
    return pack_edges(count, reach_in_chunk, request_edges)


def window_lengths(histories: EventHistories, split: Split, edges: np.ndarray) -> np.ndarray:
    """Returns the number of events in each of the windows that have these edges."""

    def lengths_in_chunk(windows: slice) -> np.ndarray:
        starts = edges[windows]
        numbers = np.arange(starts[0], edges[windows.stop])
        spans = histories.spans_for_rows(split.rows(numbers))
        first_examples = starts - starts[0]
        new_events = count_new_events(spans, window_starts=first_examples)
        return np.add.reduceat(new_events, first_examples)

    chunks = row_chunks(len(edges) - 1, _WINDOWS_PER_CHUNK)
    return np.concatenate([lengths_in_chunk(chunk) for chunk in chunks])


def gather_windows(
    batcher: Batcher, rows: np.ndarray, shape: WindowShape, training: bool
) -> Windows:
    """Returns the windows for these events of the store. Each `shape.targets` of them share one."""
    histories = event_histories(batcher)
    return Windows.from_spans(histories, histories.spans_for_rows(rows), shape, training)


def event_histories(batcher: Batcher) -> EventHistories:
    """Returns the batcher's histories, and refuses a log whose rows bring theirs as lists."""
    return batcher.histories.require_events("Windows need events.")


def _scoring_batch(batcher: Batcher, examples: Examples, shape: WindowShape) -> Batch:
    """Returns the batch of examples that are already padded to whole windows."""
    windows = gather_windows(batcher, examples.rows, shape, training=False)
    targets = batcher.targets(examples.rows, examples.item_rows, training=False)
    return windows.to_batch(batcher, batcher.add_pair_features_at_rows(targets, examples.rows))
