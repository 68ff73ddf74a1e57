"""A split's examples are its events and, where the log has no labels, their sampled negatives.

Examples are never stored. Each has a number, from which `Split.take` works it out when needed.

The *store* is the prepared log, with one row for each event, sorted by user and time. An example's
number is its index in its split, and is not the row of its event. A *request* is the list of items
that a user was shown at one time.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from bst_jax.core.batch import LABEL, Supervision
from bst_jax.core.chunks import map_in_chunks, row_chunks, row_numbers, scratch_array
from bst_jax.core.errors import UserError
from bst_jax.data.batches.batcher import Batcher, Examples
from bst_jax.data.batches.negatives import NegativeSampler, RandomNegatives
from bst_jax.data.store.events import EventStore
from bst_jax.data.store.indexes import changes
from bst_jax.settings import DataSettings


class Split:
    """A `Split` numbers the examples of the training, validation or test rows from 0.

    In a log with labels, each event is one example. In a log without labels, each event is followed
    by its negatives: with two of them, the examples 0, 3, 6, ... are the positives. Events for
    which no negative exists come last, with one example each.

    Args:
        batcher: The batcher of the log.
        name: "train", "valid" or "test".
        events: The store's rows to take, if they are not all those of that split.
        make_sampler: It builds the sampler of negatives from the store, the settings and `name`.

    Attributes:
        events: The store's rows of the split's events.
        examples_per_event: The number of examples for each event, which is 1 + its negatives.
    """

    def __init__(
        self,
        batcher: Batcher,
        name: str,
        events: np.ndarray | None = None,
        make_sampler: Callable[[EventStore, DataSettings, str], NegativeSampler] = RandomNegatives,
    ) -> None:
        self.store = batcher.store
        self.name = name
        self.events = self.store.split_rows(name) if events is None else events

        self.examples_per_event = 1
        self._grouped_rows = self.events  # These have `examples_per_event` examples each.
        self._rows_without_negatives = self.events[:0]
        if not self.store.labelled:
            self.examples_per_event += batcher.data.num_negatives
            self._sampler = make_sampler(self.store, batcher.data, name)
            self._set_aside_events_without_negatives()
        self._grouped_examples = len(self._grouped_rows) * self.examples_per_event

    def __len__(self) -> int:
        return self._grouped_examples + len(self._rows_without_negatives)

    def all(self) -> Examples:
        """Returns every example, as evaluation scores it. A large split's arrays lie on disk."""
        first_example = self.take(np.arange(1))
        columns = [scratch_array((len(self),), column.dtype) for column in first_example]
        for chunk in row_chunks(len(self)):
            for column, values in zip(columns, self.take(row_numbers(chunk)), strict=True):
                column[chunk] = values
        return Examples(*columns)

    def rows(self, numbers: np.ndarray) -> np.ndarray:
        """Returns the store's row of each example's event.

        The rows ascend with the numbers, except that the events without negatives come last.
        """
        rows = self._grouped_rows.take(numbers // self.examples_per_event, mode="clip")
        if len(self._rows_without_negatives):
            is_set_aside = numbers >= self._grouped_examples
            indices = numbers[is_set_aside] - self._grouped_examples
            rows[is_set_aside] = self._rows_without_negatives[indices]
        return rows

    def take(self, numbers: np.ndarray, *salt: object) -> Examples:
        """Returns the examples with these numbers.

        Args:
            numbers: The examples' numbers.
            salt: It seeds the sampled negatives. Training passes its seed and the epoch. Evaluation
                passes nothing, so its negatives are the same in every run.
        """
        store = self.store
        rows = self.rows(numbers)
        if store.labelled:
            return Examples(rows, item_rows=rows, labels=store.labels.take(rows))
        is_negative = (numbers % self.examples_per_event > 0) & (numbers < self._grouped_examples)
        items = store.items.take(rows)
        items[is_negative] = self._sampler.draw(rows[is_negative], numbers[is_negative], *salt)
        # A positive's item features come from the same row as they would for a negative, and not
        # from its own event. Any difference between the two would leak the label.
        return Examples(rows, self._item_rows(items), labels=(~is_negative).astype(np.int8))

    def _item_rows(self, items: np.ndarray) -> np.ndarray:
        """Returns the event whose features describe each of these items."""
        return self.store.item_rows.take(items)

    def supervision(self, examples: Examples) -> Supervision:
        """Returns the examples' labels and weights. A negative has the weight of its positive."""
        weights = None
        if self.store.schema.weighted:
            assert self.store.weights is not None
            weights = self.store.weights.take(examples.rows) / self.mean_training_weight
        labels = {
            name: np.where(values < 0, np.nan, values).astype(np.float32)
            for name, values in self.outcomes(examples).items()
        }
        return Supervision(labels, weights)

    def outcomes(self, examples: Examples) -> dict[str, np.ndarray]:
        """Returns each of the log's labels by name, the main one first. A missing value is −1."""
        if not self.store.outcomes:
            return {LABEL: examples.labels}
        return {
            name: map_in_chunks(self.store.outcome_labels(index).take, examples.rows)
            for index, name in enumerate(self.store.outcomes)
        }

    @cached_property
    def request_edges(self) -> np.ndarray:
        """This is the number of each request's first example, followed by the number of examples.

        Only a log with request ids has it.
        """
        store = self.store
        assert store.request_keys is not None
        columns = (store.users, store.times, store.request_keys)
        starts = []
        for chunk in row_chunks(len(self)):
            # The row before the chunk is read too, to see whether the chunk starts a request.
            overlap = min(chunk.start, 1)
            rows = self._grouped_rows[chunk.start - overlap : chunk.stop]
            starts_request = changes(*(column.take(rows) for column in columns))[overlap:]
            starts.append(chunk.start + np.flatnonzero(starts_request))
        return np.concatenate([*starts, [len(self)]])

    @cached_property
    def mean_training_weight(self) -> float:
        """This is the number by which the log's weights are divided, so that they average 1."""
        if not self.store.schema.weighted:
            return 1.0
        assert self.store.weights is not None
        weights = map_in_chunks(self.store.weights.take, self.store.train_rows)
        mean = float(weights.mean(dtype=np.float64))
        if not mean:
            raise UserError("Every training row has the weight 0. Check data.columns.weight.")
        return mean

    def _set_aside_events_without_negatives(self) -> None:
        """Moves the events for which no negative can be drawn to the end of the numbering."""
        has_no_negatives = self._sampler.has_no_negatives(self.events)
        if not has_no_negatives.any():
            return
        if has_no_negatives.all():
            raise UserError(
                f"No negatives can be drawn for the {self.name} split: each event's basket, or "
                "under data.repeat_negatives=False its user, has every item. Give a log with "
                "labels (data.columns.label), or with more items."
            )
        self._grouped_rows = self.events[~has_no_negatives]
        self._rows_without_negatives = self.events[has_no_negatives]
