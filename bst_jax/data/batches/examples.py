"""The examples of a split: its events and, where the log has no labels, sampled negatives."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from bst_jax.batch import LABEL, Supervision
from bst_jax.data.draws import first_not_below, random_bits
from bst_jax.data.store.events import EventStore
from bst_jax.errors import UserError


class Examples(NamedTuple):
    rows: np.ndarray  # the event that gives the user, the time and the context
    item_rows: np.ndarray  # the event that gives the item and its features
    labels: np.ndarray


class Split:
    """Numbers a split's examples from 0: each event, followed by its negatives."""

    def __init__(self, store: EventStore, name: str, num_negatives: int) -> None:
        self.store, self.name = store, name
        self._rows = store[f"{name}_rows"]
        self.group = 1 if store.labelled else 1 + num_negatives  # examples for each event
        self._lone_rows = self._rows[:0]
        if not store.labelled:
            pool, size = ("train", "in_training") if name == "train" else ("all", "distinct")
            self._skips, self._offsets = store[f"{pool}_skips"], store[f"{pool}_skip_offsets"]
            self._choices = store.facts["fields"]["item"][size] - np.diff(self._offsets)
            if not self._choices.all():
                self._set_aside_users_without_negatives()

    def __len__(self) -> int:
        return len(self._rows) * self.group + len(self._lone_rows)

    def all(self) -> Examples:
        return self.take(np.arange(len(self)))

    def rows(self, numbers: np.ndarray) -> np.ndarray:
        """The event of each example. They come in the order of user and time."""
        rows = self._rows.take(numbers // self.group, mode="clip")
        if len(self._lone_rows):
            lone = numbers - len(self._rows) * self.group
            rows[lone >= 0] = self._lone_rows[lone[lone >= 0]]
        return rows

    def take(self, numbers: np.ndarray, *stream: object) -> Examples:
        """The examples with these numbers.

        `stream` seeds the sampled negatives. Evaluation passes none, so its negatives never vary.
        """
        store = self.store
        rows = self.rows(numbers)
        if store.labelled:
            return Examples(rows, rows, store["label"].take(rows))
        negative = (numbers % self.group > 0) & (numbers < len(self._rows) * self.group)
        items = store["item"].take(rows)
        bits = random_bits(numbers[negative], "negatives", self.name, *stream)
        items[negative] = self._other_items(store["user"].take(rows[negative]), bits)
        # Positives are described the way negatives are, or the difference would leak the label.
        return Examples(rows, store["item_rows"].take(items), (~negative).astype(np.int8))

    def supervision(self, examples: Examples) -> Supervision:
        """The examples' labels and weights. A sampled negative has the weight of its positive."""
        weights = None
        if self.store.facts.get("weighted"):
            weights = self.store["weight"].take(examples.rows) / self._mean_training_weight
        return Supervision({LABEL: examples.labels.astype(np.float32)}, weights)

    @cached_property
    def _mean_training_weight(self) -> float:
        mean = float(self.store["weight"][self.store["train_rows"]].mean(dtype=np.float64))
        if not mean:
            raise UserError("Every training row has the weight 0. Check data.columns.weight.")
        return mean

    def _other_items(self, users: np.ndarray, bits: np.ndarray) -> np.ndarray:
        """Draws, for each user, one item that they have no event with, uniformly."""
        rank = (bits % self._choices[users].astype(np.uint64)).astype(np.int64)
        start, stop = self._offsets[users], self._offsets[users + 1]
        return rank + first_not_below(self._skips, start, stop, rank + 1) - start

    def _set_aside_users_without_negatives(self) -> None:
        """A user with events on every item gets no negatives. Their positives are numbered last."""
        lone = self._choices[self.store["user"][self._rows]] == 0
        if lone.all():
            raise UserError(
                f"No negatives can be drawn for the {self.name} split: its users have touched "
                "every item. Give a log with labels (data.columns.label), or with more items."
            )
        self._rows, self._lone_rows = self._rows[~lone], self._rows[lone]
