"""A prepared log, ready to be read in batches."""

from collections.abc import Iterator

import numpy as np

from bst_jax.core.batch import Batch, Supervision
from bst_jax.core.errors import UserError
from bst_jax.data.batches.basket_stream import BasketStream
from bst_jax.data.batches.baskets import Baskets
from bst_jax.data.batches.batcher import Batcher
from bst_jax.data.batches.examples import Split
from bst_jax.data.batches.stream import TrainingStream
from bst_jax.data.batches.timeline_batchers import NextItemBatcher, TimelineBatcher
from bst_jax.data.batches.window_stream import WindowStream
from bst_jax.data.reading.times import describe
from bst_jax.settings import DEFAULT_BATCH_SIZE, TrainSettings

MIN_BATCH_SIZE = 16


class Dataset:
    def __init__(self, batcher: Batcher, train: TrainSettings, seed: int) -> None:
        self.batcher, self.store = batcher, batcher.store
        only_new = train.init_rows == "new" and bool(self.store.facts.get("earlier_rows"))
        self.splits = {
            name: Split(batcher, name, only_new and name == "train")
            for name in self.store.facts["splits"]
        }
        if not self.store["label"].take(self.splits["train"].events).any():
            raise UserError(
                "No positive training row is new to train.init_from, which has trained up to "
                f"{describe(self.store.facts['trained_until'])} UTC. Give a log with more newer "
                "events, move data.split later, or set train.init_rows=all."
            )
        self.stream = _stream(self.splits["train"], batcher, train, seed)
        self.batch_size = self.stream.batch_size

    def batches(self, split: str = "train", epoch: int = 0) -> Iterator[tuple[Batch, Supervision]]:
        """One pass over `train`, `valid` or `test`, as NumPy arrays.

        Training batches are those that `bst_jax.main` trains on in that epoch: shuffled, all of one
        size, and with some ids replaced by unknown. The others come in order, and may end short.
        """
        if split not in self.splits:
            raise UserError(f"split cannot be {split!r}. Use one of: {', '.join(self.splits)}.")
        rows, steps = self.splits[split], self.stream.steps_per_epoch
        if split == "train":
            yield from (self.stream.batches(epoch * steps + step, 1) for step in range(steps))
            return
        for start in range(0, len(rows), self.batch_size):
            examples = rows.take(np.arange(start, min(start + self.batch_size, len(rows))))
            yield self.batcher.gather(examples), rows.supervision(examples)


def _stream(split: Split, batcher: Batcher, train: TrainSettings, seed: int) -> TrainingStream:
    draws, windows = (train.id_dropout_rate, seed), train.batch_windows
    if isinstance(batcher, NextItemBatcher):
        baskets = Baskets(batcher, split.events)
        size = _batch_size(train, len(baskets), windows)
        return BasketStream(baskets, batcher, size, train, seed)
    size = train.batch_size
    if isinstance(batcher, TimelineBatcher):
        size = _batch_size(train, len(split), windows)
    elif size == DEFAULT_BATCH_SIZE:
        size = _batch_size(train, len(split), 1)
    if batcher.fills_windows:
        return WindowStream(split, batcher, size, *draws, windows)
    return TrainingStream(split, batcher, size, *draws)


def _batch_size(train: TrainSettings, rows: int, multiple: int) -> int:
    """Halves the batch size on a small log, which would otherwise get a few steps only."""
    size = train.batch_size
    while (
        size > MIN_BATCH_SIZE and size % (2 * multiple) == 0 and rows < size * train.min_epoch_steps
    ):
        size //= 2
    return size
