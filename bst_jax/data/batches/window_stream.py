"""Batches of windows, for any step of training and for scoring."""

from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np

from bst_jax.core.batch import Batch
from bst_jax.core.threads import ahead
from bst_jax.data.batches.batcher import Examples
from bst_jax.data.batches.examples import Split
from bst_jax.data.batches.histories import EventHistories
from bst_jax.data.batches.pack_stream import PackStream
from bst_jax.data.batches.stream import SCORING_BATCHES
from bst_jax.data.batches.windows import Windows, WindowShape, fitted, members, window_reach
from bst_jax.data.draws import IdDropout


class WindowStream(PackStream):
    """Its packs are windows, which hold their examples' histories only once."""

    @cached_property
    def shape(self) -> WindowShape:
        longest = min(self._events.length, int(np.diff(self._events.pasts["all_offsets"]).max()))
        return WindowShape.holding(self.targets, longest, self._split.group)

    @cached_property
    def _scoring_shape(self) -> WindowShape:
        return self.shape

    @property
    def scoring_parts(self) -> int:
        return SCORING_BATCHES * self.parts

    @property
    def _events(self) -> EventHistories:
        return self._batcher.histories.of_events("Windows need events.")

    def for_scoring(
        self, split: Split, numbers: np.ndarray, share: slice
    ) -> Iterator[tuple[Batch, np.ndarray]]:
        shape, edges = fitted(partial(self._pack, split, numbers), self._scoring_shape)
        size, last = self.scoring_parts, len(edges) - 2

        def gather(start: int) -> tuple[Batch, np.ndarray]:
            windows = start + np.arange(size)
            places, real = members(edges, np.minimum(windows, last), shape.targets)
            batch = self._gather(split.take(numbers[places[share].ravel()]), shape, [])
            return batch, (real & (windows <= last)[:, None]).ravel()

        return (future.result() for future in ahead(gather, range(0, last + 1, size)))

    def _training_edges(self) -> np.ndarray:
        return self._pack(self._split, None, self.shape, self._requests)

    def _training_batch(self, examples: Examples, counters: np.ndarray) -> Batch:
        dropouts = [self._dropout(counters, size) for size in (1, self.targets)]
        return self._gather(examples, self.shape, dropouts)

    def _pack(
        self,
        split: Any,
        numbers: np.ndarray | None,
        shape: WindowShape,
        requests: np.ndarray | None = None,
    ) -> np.ndarray:
        """The edges of the windows among these `numbers`, or among all of the split's."""

        def reach(places: np.ndarray) -> np.ndarray:
            rows = split.rows(places if numbers is None else numbers[places])
            return window_reach(self._events.spans_of(rows), shape)

        return self._packed(len(split if numbers is None else numbers), reach, requests)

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
