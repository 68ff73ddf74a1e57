"""This module holds the rows on which the boosted trees are trained and measured."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bst_jax import Dataset
from bst_jax.data.batches.examples import Split
from bst_jax.evaluation.row_metrics import auc, group_aucs
from experiments.peers.features import Columns, feature_columns


@dataclass(frozen=True)
class Table:
    """A `Table` holds the feature columns and the labels of some examples."""

    columns: Columns
    labels: np.ndarray
    # This is each row's request as an ascending number, or None if the log has no requests.
    requests: np.ndarray | None

    @classmethod
    def of(cls, dataset: Dataset, split: Split) -> Self:
        """Returns a split's examples in their order, with the columns of `features.py`."""
        requests = None
        if dataset.store.schema.shows_lists:
            requests = split.request_edges.searchsorted(np.arange(len(split)), "right")
        examples = split.all()
        return cls(feature_columns(dataset, examples), examples.labels, requests)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: slice) -> Self:
        columns = {name: column[rows] for name, column in self.columns.items()}
        requests = None if self.requests is None else self.requests[rows]
        return type(self)(columns, self.labels[rows], requests)

    def only(self, names: Iterable[str]) -> Self:
        """Returns the table with only these columns."""
        return replace(self, columns={name: self.columns[name] for name in names})

    def with_relative_columns(self, names: Iterable[str]) -> Self:
        """Returns the table with more columns: each of these minus its mean in the row's request.

        Trees score each row alone, so only these tell them how it compares with its rivals.
        """
        assert self.requests is not None
        sizes = np.bincount(self.requests)[self.requests]
        relative = {}
        for name in names:
            # The age of an event that never happened is infinite.
            values = np.nan_to_num(self.columns[name], posinf=1e7)
            means = np.bincount(self.requests, values)[self.requests] / sizes
            relative[f"{name}, relative"] = (values - means).astype(np.float32)
        return replace(self, columns=self.columns | relative)

    def request_start(self, row: int) -> int:
        """Returns the first row of this row's request."""
        assert self.requests is not None
        return int(self.requests.searchsorted(self.requests[row]))

    def matrix(self, names: list[str]) -> np.ndarray:
        """Returns these columns side by side."""
        return np.stack([self.columns[name] for name in names]).T

    def auc(self, scores: np.ndarray) -> float:
        """Returns the mean AUC within a request, or that of all rows if there are no requests."""
        if self.requests is None:
            return auc(self.labels, scores)
        request_aucs, _ = group_aucs(self.labels, scores, self.requests)
        return float(np.nanmean(request_aucs))
