"""A training stream gives the batch of any step, as a function of the seed and the step alone.

So a resumed run needs no iterator state, threads can gather steps in any order, and each host can
gather only its share of a batch. `stream_factories.py` builds the stream of each kind of model.

A *host* is one process of the run. A *pack* is a run of consecutive examples that stays on one
device, and a *window* is a pack whose examples share the events of their histories.
"""

import copy
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from bst_jax.core.batch import Batch, LengthGroup
from bst_jax.data.batches.batcher import Batcher
from bst_jax.data.batches.examples import Split
from bst_jax.data.batches.gatherers import Gatherer, ScoringBatch
from bst_jax.data.batches.orders import Order
from bst_jax.settings import TrainSettings

MIN_BATCH_SIZE = 16


class TrainingStream:
    """A `TrainingStream` is an order of examples together with a way to gather them.

    Attributes:
        order: It decides which examples each step takes.
        gatherer: It makes a batch of those examples. It reads their features through the batcher.
        parts: The number of units in a batch that devices share out: rows, packs or windows.
        parts_key: The config key that sets `parts`.
        batch_size: The number of examples in a batch, including padding.
        rows_per_step: The mean number of examples in a batch, without padding.
        steps_per_epoch: The number of steps that it takes to visit every example.
        scoring_parts: The number of parts in a batch of `for_scoring`.
        has_labels: Whether the training batches come with labels. The next-item model's do not.
        rows_per_call: How many rows `batches` is best asked for in one call.
        length_groups: Bounds on the lengths of each training batch's histories, if any are known.
    """

    def __init__(
        self,
        order: Order,
        gatherer: Gatherer,
        batcher: Batcher,
        length_groups: tuple[LengthGroup, ...] = (),
    ) -> None:
        self.length_groups = length_groups
        self.order = order
        self.gatherer = gatherer
        self._batcher = batcher

        self.parts = order.parts
        self.parts_key = order.parts_key
        self.batch_size = order.parts * order.rows_per_part
        self.rows_per_step = order.rows_per_step
        self.steps_per_epoch = order.steps_per_epoch

        self.scoring_parts = gatherer.scoring_parts
        self.has_labels = gatherer.has_labels
        self.rows_per_call = gatherer.rows_per_call

    def batches(self, step: int, count: int, share: slice = slice(None)) -> tuple[Batch, Any]:
        """Returns some consecutive training batches, concatenated, and what the loss needs.

        Args:
            step: The first step, counted from the start of training.
            count: The number of steps, which must all lie in one epoch.
            share: The parts of each batch that this host trains on.
        """
        selection = self.order.select(step, count, share)
        return self.gatherer.training_batch(self._batcher, selection)

    def for_scoring(
        self, split: Split, numbers: np.ndarray, share: slice
    ) -> Iterator[ScoringBatch]:
        """Yields this host's share of batches of one shape, which hold some examples in order.

        Each batch comes with a mask over the rows of all hosts, which is False at padding.

        Args:
            split: Any split of the log.
            numbers: The examples of that split to score, in ascending order.
            share: The parts of each batch, out of `scoring_parts`, that this host scores.
        """
        return self.gatherer.scoring_batches(self._batcher, split, numbers, share)

    def at_top(self) -> Self:
        """Returns a copy whose batches treat every row as shown at the top of its list."""
        stream = copy.copy(self)
        stream._batcher = self._batcher.at_top()
        return stream


def fitted_batch_size(train: TrainSettings, rows: int, multiple: int) -> int:
    """Returns the batch size, halved until an epoch has `train.min_epoch_steps` steps.

    A small log would otherwise get only a few steps.

    Args:
        train: The training settings.
        rows: The number of training examples.
        multiple: The batch size stays a multiple of this.
    """
    size = train.batch_size
    while rows < size * train.min_epoch_steps:
        can_halve = size > MIN_BATCH_SIZE and size % (2 * multiple) == 0
        if not can_halve:
            break
        size //= 2
    return size
