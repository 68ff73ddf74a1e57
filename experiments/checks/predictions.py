"""The test predictions of several seeds' runs, and the AUC that they gain over others."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow.parquet as pq

from bst_jax.analysis.metrics import auc
from bst_jax.analysis.statistics import Difference, PairedScores, paired_difference
from bst_jax.analysis.sweep_tables import signed


class Predictions(NamedTuple):
    labels_R: np.ndarray
    users_R: np.ndarray
    scores_SR: np.ndarray

    @classmethod
    def of(cls, runs: Sequence[Path], suffix: str = "") -> "Predictions":
        """`suffix` names one of several outcomes, as in `_like`."""
        order = [(key, "ascending") for key in ("user_id", "timestamp", "item_id")]
        tables = [pq.read_table(run / "predictions.parquet").sort_by(order) for run in runs]
        labels, users = (tables[0][key].to_numpy() for key in (f"label{suffix}", "user_id"))
        return cls(labels, users, np.stack([table[f"score{suffix}"] for table in tables]))

    @property
    def auc(self) -> float:
        return float(np.mean([auc(self.labels_R, scores) for scores in self.scores_SR]))


def gain(periods: Sequence[Predictions], references: Sequence[Predictions]) -> Difference:
    pairs = list(zip(periods, references, strict=True))
    if not all(np.array_equal(own.labels_R, other.labels_R) for own, other in pairs):
        raise ValueError("The runs scored different rows.")
    return paired_difference([PairedScores(*own, other.scores_SR) for own, other in pairs])


def in_words(difference: Difference) -> str:
    return f"{signed(difference.mean)} ({signed(difference.low)} to {signed(difference.high)})"
