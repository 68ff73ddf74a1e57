"""A gatherer turns the examples that an order picked into a batch of arrays.

This file has the interface and the plainest gatherer, in which each row has a history of its own.
`WindowGatherer` lets the rows of a pack share their history, and `BasketGatherer` makes the
batches of the next-item model.

An *order* (see `orders.py`) picks each step's examples, in *parts* that the devices share out. A
part is a single row or a *pack*, which is a run of consecutive examples. A `share` is the parts
that one *host*, which is one process of the run, takes.
"""

from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

from bst_jax.core.batch import Batch, RequestSupervision, Supervision
from bst_jax.core.threads import prefetch
from bst_jax.data.batches.batcher import Batcher, Examples
from bst_jax.data.batches.examples import Split
from bst_jax.data.batches.id_dropout import IdDropoutPlan
from bst_jax.data.batches.orders import Order, Selection

SCORING_BATCHES = 2  # One scoring call takes as many parts as this many training batches.
# The rows to gather in one call. More would not fit into the processor's cache, and with fewer the
# threads would mostly wait for Python's interpreter lock.
ROWS_PER_CALL = 8192

# A batch to score, and a mask over the rows of all hosts that is False at padding.
ScoringBatch = tuple[Batch, np.ndarray]


class Gatherer(Protocol):
    """A `Gatherer` makes batches for training, and batches of the same kind for scoring."""

    has_labels: bool  # whether its training batches come with a `Supervision`
    rows_per_call: int  # how many rows `training_batch` is best asked for at a time
    scoring_parts: int  # the number of parts in a scoring batch, over all hosts

    def training_batch(self, batcher: Batcher, selection: Selection) -> tuple[Batch, Any]:
        """Returns the batch of the selected examples, and what the loss compares it with."""

    def scoring_batches(
        self, batcher: Batcher, split: Split, numbers: np.ndarray, share: slice
    ) -> Iterator[ScoringBatch]:
        """Yields the `share` of the parts of batches that hold these ascending examples in order.

        All the batches have one shape, so that the model is compiled only once.
        """


class RowGatherer:
    """This gatherer gives each example a row with its own history, as BST and its baselines need.

    Args:
        split: The training split, whose examples the order numbers.
        order: The order whose selections will be gathered.
        dropout: The rates at which ids are replaced by the unknown id.
        seed: The seed of the sampled negatives.
    """

    has_labels = True
    rows_per_call = ROWS_PER_CALL

    def __init__(self, split: Split, order: Order, dropout: IdDropoutPlan, seed: int) -> None:
        self._split = split
        self._rows_per_part = order.rows_per_part
        self._dropout = dropout
        self._seed = seed
        # Scoring needs no packs, so its parts are single rows.
        self.scoring_parts = SCORING_BATCHES * order.parts * order.rows_per_part

    def training_batch(
        self, batcher: Batcher, selection: Selection
    ) -> tuple[Batch, Supervision | RequestSupervision]:
        """Returns the batch of the selected examples, with their labels and weights."""
        examples = self._split.take(selection.numbers, self._seed, selection.epoch)
        dropout = self._dropout.for_parts(selection.counters, self._rows_per_part)
        batch = batcher.gather(examples, dropout)
        return batch, training_supervision(self._split, examples, selection)

    def scoring_batches(
        self, batcher: Batcher, split: Split, numbers: np.ndarray, share: slice
    ) -> Iterator[ScoringBatch]:
        """Yields batches of these examples, with a history for each."""
        return scoring_rows(batcher, split, numbers, share, self.scoring_parts)


def scoring_rows(
    batcher: Batcher, split: Split, numbers: np.ndarray, share: slice, rows_per_batch: int
) -> Iterator[ScoringBatch]:
    """Yields the `share` of each batch of some examples. The last repeats its last example."""

    def gather(start: int) -> ScoringBatch:
        indices = start + np.arange(rows_per_batch)
        examples = split.take(numbers.take(indices[share], mode="clip"))
        return batcher.gather(examples), indices < len(numbers)

    starts = range(0, len(numbers), rows_per_batch)
    return (future.result() for future in prefetch(gather, starts))


def training_supervision(
    split: Split, examples: Examples, selection: Selection
) -> Supervision | RequestSupervision:
    """Returns the examples' labels, and the log's weights times the order's (0 at padding)."""
    supervision = split.supervision(examples)
    if selection.weights is None:
        return supervision
    weights = selection.weights
    if supervision.weights is not None:
        weights = weights * supervision.weights
    if selection.request_starts is None:
        return Supervision(supervision.labels, weights)
    return RequestSupervision(supervision.labels, weights, selection.request_starts)
