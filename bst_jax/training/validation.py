"""This module computes the metrics of one validation, from the logits of the validation split.

They are the few that are cheap enough to compute many times in a run. The full evaluation of the
chosen weights is in `evaluation/rows.py`.

A *request* is the list of items that a user was shown at one time. In a log with several labels,
the *main* label is the first.
"""

from functools import cached_property

import numpy as np

from bst_jax.core.chunks import array_from_chunks, row_numbers
from bst_jax.data.batches.examples import Split
from bst_jax.evaluation.metrics import custom_row_metric, is_custom_row_metric
from bst_jax.evaluation.requests import Requests
from bst_jax.evaluation.row_metrics import all_metrics


class Validator:
    """A `Validator` measures logits against a split's main label, which it reads only once."""

    def __init__(self, split: Split, select_by: str) -> None:
        self.split = split
        self._select_by = select_by  # the metric that picks the best weights

    def metrics(self, logits: np.ndarray) -> dict:
        """Returns the metrics over all examples, and the means by request if there are requests."""
        return all_metrics(self._labels, logits) | Requests(self.split).summary(logits)

    def custom_metric(self, logits: np.ndarray) -> dict[str, float]:
        """Returns {name: value} if a user-defined row metric picks the weights, or else {}."""
        if not is_custom_row_metric(self._select_by):
            return {}
        value = custom_row_metric(self._select_by, self._labels, logits, self._users)
        return {self._select_by: value}

    @cached_property
    def _labels(self) -> np.ndarray:
        def main_labels(chunk: slice) -> np.ndarray:
            labels_by_name = self.split.outcomes(self.split.take(row_numbers(chunk)))
            return next(iter(labels_by_name.values()))

        return array_from_chunks(len(self.split), main_labels)

    @cached_property
    def _users(self) -> np.ndarray:
        def users(chunk: slice) -> np.ndarray:
            return self.split.store.users.take(self.split.rows(row_numbers(chunk)))

        return array_from_chunks(len(self.split), users)
