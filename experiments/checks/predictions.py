"""This module lets the checks compare two models' runs, with an interval for the difference.

It serves scores that `bst_jax.evaluation.pairing` cannot read: those of a further outcome, and
those that a check computes itself. The shapes' letters are S for seeds, R for rows and U for users.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow.parquet as pq

from bst_jax.evaluation.metrics import metric_named
from bst_jax.evaluation.row_metrics import auc, mean_influence
from bst_jax.evaluation.statistics import Difference, Estimate, difference


class Predictions(NamedTuple):
    """`Predictions` are the scores that each seed of one model gave to the same test rows."""

    labels_R: np.ndarray
    users_R: np.ndarray
    scores_SR: np.ndarray

    @classmethod
    def read(cls, runs: Sequence[Path], suffix: str = "") -> "Predictions":
        """Reads each run's test predictions. A `suffix` such as "_like" picks a further outcome."""
        order = [(key, "ascending") for key in ("user_id", "timestamp", "item_id")]
        tables = [pq.read_table(run / "predictions.parquet").sort_by(order) for run in runs]
        return cls(
            labels_R=tables[0][f"label{suffix}"].to_numpy(),
            users_R=tables[0]["user_id"].to_numpy(),
            scores_SR=np.stack([table[f"score{suffix}"] for table in tables]),
        )

    @property
    def auc(self) -> float:
        """This is the mean of the seeds' AUCs."""
        return float(np.mean([auc(self.labels_R, scores) for scores in self.scores_SR]))

    @property
    def estimate(self) -> Estimate:
        """This is each seed's AUC, with each user's influence on it."""
        user_ids_U, user_indices_R = np.unique(self.users_R, return_inverse=True)
        scores = list(self.scores_SR)
        return metric_named("auc").estimate(self.labels_R, scores, user_indices_R, user_ids_U)


def auc_gain(periods: Sequence[Predictions], references: Sequence[Predictions]) -> Difference:
    """Returns a model's AUC minus a reference's, as a mean over test periods such as days.

    Args:
        periods: The model's predictions for each period.
        references: The reference's predictions for the same periods and rows.
    """
    for period, reference in zip(periods, references, strict=True):
        if not np.array_equal(period.labels_R, reference.labels_R):
            raise ValueError("The runs scored different rows.")
    return difference(
        Estimate.over_periods([period.estimate for period in periods]),
        Estimate.over_periods([reference.estimate for reference in references]),
    )


def mean_gain(values_SU: np.ndarray, reference_SU: np.ndarray | float) -> Difference:
    """Returns the mean of a metric that each user has, such as recall, minus a reference's.

    The reference is broadcast, so it may be one value for each user, or a single number.
    """
    users_U = np.arange(values_SU.shape[1])
    values_SU, broadcast_reference_SU = np.broadcast_arrays(values_SU, reference_SU)
    return difference(
        Estimate.from_rows(map(mean_influence, values_SU), users_U),
        Estimate.from_rows(map(mean_influence, broadcast_reference_SU), users_U),
    )
