"""The examples of a split: its events and, where the log has no labels, sampled negatives."""

from functools import cached_property

import numpy as np

from bst_jax.core.batch import LABEL, Supervision
from bst_jax.core.errors import UserError
from bst_jax.data.batches.batcher import Batcher, Examples
from bst_jax.data.batches.negatives import negatives_for


class Split:
    """Numbers a split's examples from 0: each event, followed by its negatives."""

    def __init__(self, batcher: Batcher, name: str, only_new: bool = False) -> None:
        self.store, self.name = batcher.store, name
        rows = self.store[f"{name}_rows"]
        self.events = self._rows = rows[~self.store.already_trained(rows)] if only_new else rows
        self.group, self._lone_rows = 1, self._rows[:0]  # A group is the examples of one event.
        if not self.store.labelled:
            self.group += batcher.data.num_negatives
            self._negatives = negatives_for(self.store, batcher.data, name)
            self._set_aside_events_without_negatives()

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
        items[negative] = self._negatives.draw(rows[negative], numbers[negative], *stream)
        # Positives are described the way negatives are, or the difference would leak the label.
        return Examples(rows, store["item_rows"].take(items), (~negative).astype(np.int8))

    def supervision(self, examples: Examples) -> Supervision:
        """The examples' labels and weights. A sampled negative has the weight of its positive."""
        weights = None
        if self.store.schema.weighted:
            weights = self.store["weight"].take(examples.rows) / self._mean_training_weight
        labels = {
            name: np.where(own < 0, np.nan, own).astype(np.float32)
            for name, own in self.outcomes(examples).items()
        }
        return Supervision(labels, weights)

    def outcomes(self, examples: Examples) -> dict[str, np.ndarray]:
        """Each label by its name, the main one first. −1 stands for a missing one."""
        named = enumerate(self.store.outcomes)
        several = {name: self.store[f"outcome_{n}"].take(examples.rows) for n, name in named}
        return several or {LABEL: examples.labels}

    @cached_property
    def _mean_training_weight(self) -> float:
        mean = float(self.store["weight"][self.store["train_rows"]].mean(dtype=np.float64))
        if not mean:
            raise UserError("Every training row has the weight 0. Check data.columns.weight.")
        return mean

    def _set_aside_events_without_negatives(self) -> None:
        """Those that bar every item are numbered last."""
        if not (lone := self._negatives.lacking(self._rows)).any():
            return
        if lone.all():
            raise UserError(
                f"No negatives can be drawn for the {self.name} split: each event's basket, or "
                "under data.repeat_negatives=False its user, has every item. Give a log with "
                "labels (data.columns.label), or with more items."
            )
        self._rows, self._lone_rows = self._rows[~lone], self._rows[lone]
