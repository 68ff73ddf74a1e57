"""A split's examples are its events and, where the log has no labels, their sampled negatives.

Examples are never stored. Each has a number, from which `Split.take` works it out when needed.

The *store* is the prepared log, with one row for each event, sorted by user and time. An example's
number is its index in its split, and is not the row of its event. A *request* is the list of items
that a user was shown at one time, or else an event with its sampled negatives.
"""

from functools import cached_property

import numpy as np

from bst_jax.core.batch import LABEL, Supervision
from bst_jax.core.chunks import (
    array_from_chunks,
    map_in_chunks,
    row_chunks,
    row_numbers,
    scratch_array,
)
from bst_jax.core.errors import UserError
from bst_jax.data.batches.batcher import Batcher, Examples
from bst_jax.data.batches.learned_items import LearnedItems
from bst_jax.data.batches.samplers import build_sampler
from bst_jax.data.batches.sampling import Negatives, Pool
from bst_jax.data.store.indexes import changes


class Split:
    """A `Split` numbers the examples of the training, validation or test rows from 0.

    In a log with labels, each event is one example. In a log without labels, each event is followed
    by its negatives: with two of them, the examples 0, 3, 6, ... are the positives. Events for
    which no negative exists come last, with one example each. If the sampler forms requests,
    such events are left out instead. A round of learning leaves them out too.

    Args:
        batcher: The batcher of the log.
        name: "train", "valid" or "test".
        events: The store's rows to take, if they are not all those of that split.
        learned: In a round of learning, what the model has learned from so far.

    Attributes:
        data: The settings under which the log is batched.
        events: The store's rows of the split's events.
        examples_per_event: The number of examples for each event, which is 1 + its negatives.
        has_requests: Whether the examples form requests: the log's own, or sampled ones.
    """

    def __init__(
        self,
        batcher: Batcher,
        name: str,
        events: np.ndarray | None = None,
        learned: LearnedItems | None = None,
    ) -> None:
        self.store = batcher.store
        self.name = name
        self.events = self.store.split_rows(name) if events is None else events
        self.data = batcher.data

        self.examples_per_event = 1
        self.has_requests = self.store.schema.has_requests
        self._grouped_rows = self.events  # These have `examples_per_event` examples each.
        self._rows_without_negatives = self.events[:0]
        if not self.store.labelled:
            self._sampler = build_sampler(Pool(self.store, self.data, name, self.events, learned))
            self.examples_per_event += self.data.negatives_in(name)
            self.has_requests = self._sampler.forms_requests
            keeps_lone_positives = not self.has_requests and learned is None
            self._set_aside_events_without_negatives(keeps_lone_positives)
        self._grouped_examples = len(self._grouped_rows) * self.examples_per_event

    def __len__(self) -> int:
        return self._grouped_examples + len(self._rows_without_negatives)

    @property
    def sampled_negatives(self) -> int:
        """This is the number of examples that are sampled negatives."""
        return self._grouped_examples - len(self._grouped_rows)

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
        if self.has_requests and self.name != "train":
            items = self._held_out_items.take(numbers)
        else:
            items = self._drawn_items(numbers, salt)
        is_positive = ~self._are_negatives(numbers)
        # A positive's item features come from the same row as they would for a negative, and not
        # from its own event. Any difference between the two would leak the label.
        return Examples(rows, self._item_rows(items), labels=is_positive.astype(np.int8))

    def _are_negatives(self, numbers: np.ndarray) -> np.ndarray:
        return (numbers % self.examples_per_event > 0) & (numbers < self._grouped_examples)

    def _drawn_items(self, numbers: np.ndarray, salt: tuple[object, ...]) -> np.ndarray:
        """Returns each example's item: its event's own, or for a negative the sampler's."""
        rows = self.rows(numbers)
        items = self.store.items.take(rows)
        places = numbers % self.examples_per_event - 1
        is_negative = self._are_negatives(numbers)
        if is_negative.any():
            negatives = Negatives(rows, places, numbers, self.name, salt).select(is_negative)
            items[is_negative] = self._checked(self._sampler.draw(negatives), len(negatives.rows))
        return items

    def _checked(self, items: np.ndarray, count: int) -> np.ndarray:
        """Returns what a sampler has drawn, and refuses anything but `count` items' numbers."""
        items = np.asarray(items)
        has_form = items.shape == (count,) and items.dtype.kind in "iu"
        if not (has_form and items.min() >= 0 and items.max() < self.store.item_count):
            raise UserError(
                f"The `draw` of {self.data.negatives} must return one whole number for each "
                f"negative, from 0 to below the {self.store.item_count:,} items."
            )
        return items

    @cached_property
    def _held_out_items(self) -> np.ndarray:
        """These are all the examples' items. Measuring requests reads them many times."""
        return array_from_chunks(len(self), lambda chunk: self._drawn_items(row_numbers(chunk), ()))

    def _item_rows(self, items: np.ndarray) -> np.ndarray:
        """Returns the event whose features describe each of these items."""
        return self.store.item_rows.take(items)

    def supervision(self, examples: Examples) -> Supervision:
        """Returns the examples' labels and weights. A negative has its positive's row weight."""
        weights = self._class_weights(examples.labels)
        if self.store.schema.weighted:
            assert self.store.weights is not None
            row_weights = self.store.weights.take(examples.rows) / self.mean_training_weight
            weights = row_weights if weights is None else weights * row_weights
        labels = {
            name: np.where(values < 0, np.nan, values).astype(np.float32)
            for name, values in self.outcomes(examples).items()
        }
        return Supervision(labels, weights)

    def _class_weights(self, labels: np.ndarray) -> np.ndarray | None:
        """Returns weights by which fewer negatives count for all, or None if all are drawn.

        The expected loss is then that of `data.num_negatives`, so the scores stay calibrated.
        """
        drawn = self.examples_per_event - 1
        wanted = self.data.num_negatives
        if self.store.labelled or drawn == wanted:
            return None
        weights = np.where(labels == 1, 1, wanted / drawn)
        return (weights * (1 + drawn) / (1 + wanted)).astype(np.float32)  # They average 1.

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

        Only a split that `has_requests` has it.
        """
        store = self.store
        if not store.labelled:
            return np.arange(0, len(self) + 1, self.examples_per_event)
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

    def _set_aside_events_without_negatives(self, keep: bool) -> None:
        """Moves the events for which no negative can be drawn to the end, or leaves them out."""
        has_no_negatives = self._sampler.has_no_negatives(self.events)
        if not has_no_negatives.any():
            return
        self._grouped_rows = self.events[~has_no_negatives]
        if keep:
            self._rows_without_negatives = self.events[has_no_negatives]
