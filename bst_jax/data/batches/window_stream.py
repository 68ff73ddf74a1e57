"""Batches of windows, for any step of training and for scoring."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from bst_jax.core.batch import Batch, Supervision
from bst_jax.core.errors import UserError
from bst_jax.data.batches.batcher import Batcher, Examples
from bst_jax.data.batches.examples import Split
from bst_jax.data.batches.stream import SCORING_BATCHES, TrainingStream
from bst_jax.data.batches.windows import Windows, WindowShape, fitted, members, window_starts
from bst_jax.data.draws import IdDropout, shuffled
from bst_jax.settings import TrainSettings

_PACKED_AT_ONCE = 2**20  # examples


class WindowStream(TrainingStream):
    """Each epoch has the same windows in a new order. Rows that fill up a window weigh nothing."""

    parts_key = "train.batch_windows"

    def __init__(
        self, split: Any, batcher: Batcher, batch_size: int, train: TrainSettings, seed: int
    ) -> None:
        super().__init__(split, batcher, batch_size, train, seed)
        self._events, windows = (
            batcher.histories.of_events("Windows need events."),
            train.batch_windows,
        )
        targets, rest = divmod(batch_size, windows)
        if rest:
            raise UserError(
                f"train.batch_size is {batch_size}, which is no multiple of train.batch_windows, "
                f"{windows}. Use {(targets + 1) * windows}, or change the number of windows."
            )
        longest = min(batcher.histories.length, int(np.diff(batcher.store["all_offsets"]).max()))
        self.shape = self._scoring_shape = WindowShape.holding(targets, longest, split.group)
        self._edges = self._pack(split, range(len(split)), self.shape)
        self.parts, self.steps_per_epoch = windows, -(-(len(self._edges) - 1) // windows)
        self.rows_per_step = len(split) * windows / (len(self._edges) - 1)

    def batches(self, step: int, count: int, share: slice = slice(None)) -> tuple[Batch, Any]:
        epoch, numbers, weights, counters = self._members(step, count, share)
        examples = self._split.take(numbers, self._seed, epoch)
        dropouts = [self._dropout(counters, size) for size in (1, self.shape.targets)]
        labels, own = self._split.supervision(examples)
        supervision = Supervision(labels, weights if own is None else weights * own)
        return self._gather(examples, self.shape, dropouts), supervision

    def for_scoring(
        self, split: Split, numbers: np.ndarray, share: slice
    ) -> Iterator[tuple[Batch, np.ndarray]]:
        shape, edges = fitted(partial(self._pack, split, numbers), self._scoring_shape)
        size, last = SCORING_BATCHES * self.parts, len(edges) - 2
        for start in range(0, last + 1, size):
            windows = start + np.arange(size)
            places, real = members(edges, np.minimum(windows, last), shape.targets)
            batch = self._gather(split.take(numbers[places[share].ravel()]), shape, [])
            yield batch, (real & (windows <= last)[:, None]).ravel()

    def _members(
        self, step: int, count: int, share: slice
    ) -> tuple[int, np.ndarray, np.ndarray, np.ndarray]:
        """The epoch, the examples with their weights, and each window's place in all training."""
        epoch, places, counters = self._places(step, count, share)
        size = len(self._edges) - 1
        windows = shuffled(places % size, size, "order", self._seed, epoch)
        numbers, real = members(self._edges, windows, self.shape.targets)
        weights = real.ravel() * np.float32(self.batch_size / self.rows_per_step)
        return epoch, numbers.ravel(), weights, counters

    def _dropout(self, counters: np.ndarray, rows_a_window: int) -> IdDropout:
        each = (counters[:, None] * rows_a_window + np.arange(rows_a_window)).ravel()
        return IdDropout(self._id_dropout_rate, self._seed, each)

    def _pack(self, split: Any, numbers: np.ndarray | range, shape: WindowShape) -> np.ndarray:
        """The place among `numbers` at which each window starts, and then their count."""
        starts = []
        for first in range(0, len(numbers), _PACKED_AT_ONCE):
            rows = split.rows(np.asarray(numbers[first : first + _PACKED_AT_ONCE]))
            starts.append(first + window_starts(self._events.spans_of(rows), shape))
        return np.concatenate([*starts, [len(numbers)]])

    def _gather(self, examples: Examples, shape: WindowShape, dropouts: list[IdDropout]) -> Batch:
        batcher, training = self._batcher, bool(dropouts)
        windows = Windows.of(self._events, self._events.spans_of(examples.rows), shape, training)
        targets = batcher.targets(examples.rows, examples.item_rows, training)
        if training:
            dropouts[0].apply(windows.past.codes, "history")
            dropouts[1].apply(targets.codes, "target")
        return windows.marked(
            batcher.complete(windows.past, batcher.with_pairs(targets, examples.rows))
        )
