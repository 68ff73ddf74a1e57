"""The test predictions of several seeds' runs, and the AUC that they gain over others."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow.parquet as pq

from bst_jax.evaluation.row_metrics import auc, auc_influence, mean_influence
from bst_jax.evaluation.statistics import Difference, Estimate, difference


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

    @property
    def estimate(self) -> Estimate:
        seeds = (auc_influence(self.labels_R, scores) for scores in self.scores_SR)
        return Estimate.of(seeds, self.users_R)


def gain(periods: Sequence[Predictions], references: Sequence[Predictions]) -> Difference:
    pairs = zip(periods, references, strict=True)
    if not all(np.array_equal(own.labels_R, other.labels_R) for own, other in pairs):
        raise ValueError("The runs scored different rows.")
    own, other = ([period.estimate for period in side] for side in (periods, references))
    return difference(Estimate.over_periods(own), Estimate.over_periods(other))


def mean_gain(values_SU: np.ndarray, reference_SU: np.ndarray | float) -> Difference:
    """The same for a mean over users, such as a recall."""
    users = np.arange(values_SU.shape[1])
    sides = np.broadcast_arrays(values_SU, reference_SU)
    own, other = (Estimate.of(map(mean_influence, side), users) for side in sides)
    return difference(own, other)
