"""The training batch of any step, as a function of the seed and the step alone."""

import copy
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from bst_jax.core.batch import Batch
from bst_jax.core.threads import ahead
from bst_jax.data.batches.batcher import Batcher
from bst_jax.data.batches.examples import Split
from bst_jax.data.draws import IdDropout, shuffled
from bst_jax.settings import TrainSettings

MIN_BATCH_SIZE = 16
SCORING_BATCHES = 2  # One scoring call takes this many training batches' worth of rows.


class TrainingStream:
    """A batch has `parts` that devices share out. Here they are its rows, each with its history."""

    parts_key = "train.batch_size"
    has_labels = True  # whether its batches come with a `Supervision`
    # To gather: more would leave the processor's cache, and with fewer, threads queue for Python.
    rows_at_once = 8192

    def __init__(
        self, split: Split, batcher: Batcher, batch_size: int, train: TrainSettings, seed: int
    ) -> None:
        self._split, self._batcher, self._seed = split, batcher, seed
        self._id_dropout_rate = train.id_dropout_rate
        self.batch_size = self.parts = batch_size
        self.rows_per_step: float = batch_size
        self.steps_per_epoch = -(-len(split) // batch_size)

    @property
    def scoring_parts(self) -> int:
        return SCORING_BATCHES * self.batch_size

    def at_top(self) -> Self:
        """A stream whose rows are all shown at the top position."""
        own = copy.copy(self)
        own._batcher = self._batcher.at_top()
        return own

    def batches(self, step: int, count: int, share: slice = slice(None)) -> tuple[Batch, Any]:
        """`count` consecutive batches of one epoch, concatenated, with their labels.

        `share` picks the parts of each batch that this host trains on. An epoch's last batch is
        filled up with parts of its first.
        """
        (epoch, places, counters), size = self._places(step, count, share), len(self._split)
        numbers = shuffled(places % size, size, "order", self._seed, epoch)
        examples = self._split.take(numbers, self._seed, epoch)
        dropout = IdDropout(self._id_dropout_rate, self._seed, counters)
        return self._batcher.gather(examples, dropout), self._split.supervision(examples)

    def for_scoring(
        self, split: Split, numbers: np.ndarray, share: slice
    ) -> Iterator[tuple[Batch, np.ndarray]]:
        """This host's share of batches of one shape, which hold these ascending examples in order.

        Each comes with a mask over the rows of all hosts, which is False where a row only fills up.
        """
        size = self.scoring_parts

        def gather(start: int) -> tuple[Batch, np.ndarray]:
            places = start + np.arange(size)
            examples = split.take(numbers.take(places[share], mode="clip"))
            return self._batcher.gather(examples), places < len(numbers)

        return (future.result() for future in ahead(gather, range(0, len(numbers), size)))

    def _places(self, step: int, count: int, share: slice) -> tuple[int, np.ndarray, np.ndarray]:
        """The epoch, and each part's place in it and in the whole of training."""
        epoch, first = divmod(step, self.steps_per_epoch)
        steps = first + np.arange(count)
        places = (steps[:, None] * self.parts + np.arange(self.parts)[share]).ravel()
        return epoch, places, places + epoch * self.steps_per_epoch * self.parts


def fitted_batch_size(train: TrainSettings, rows: int, multiple: int) -> int:
    """Halves the batch size on a small log, which would otherwise get a few steps only."""
    size, steps = train.batch_size, train.min_epoch_steps
    while size > MIN_BATCH_SIZE and size % (2 * multiple) == 0 and rows < size * steps:
        size //= 2
    return size
