"""The difference between two settings' AUCs, with an interval over seeds and test users."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri, stdtrit

from bst_jax.analysis import metrics

CONFIDENCE = 0.95
POWER = 0.8


@dataclass(frozen=True)
class Difference:
    mean: float
    margin: float  # half of the interval; infinite with one seed or one user
    detectable: float  # a true difference of this size is found with about POWER

    @property
    def low(self) -> float:
        return self.mean - self.margin

    @property
    def high(self) -> float:
        return self.mean + self.margin

    def verdict(self, equivalence_margin: float = 0.0) -> str:
        if self.low > 0:
            return "better"
        if self.high < 0:
            return "worse"
        within = -equivalence_margin < self.low and self.high < equivalence_margin
        return "equivalent" if within else "not distinguishable"


class PairedScores(NamedTuple):
    """Two models on the R test rows of one period, with S seeds each."""

    labels_R: np.ndarray
    users_R: np.ndarray  # A user has the same value in every period.
    scores_SR: np.ndarray
    reference_SR: np.ndarray


def paired_difference(periods: Sequence[PairedScores], comparisons: int = 1) -> Difference:
    """AUC(scores) − AUC(reference), as a mean over the seeds and the periods.

    margin² = t²(seeds − 1) · v_seeds + t²(users − 1) · v_users. This is Banerjee's interval, which
    keeps its level even with two seeds. v_users is DeLong's variance, with a user's rows of all
    periods as one cluster. Bonferroni's rule spreads the level over the comparisons.
    """
    differences, influences = zip(*map(_difference_and_influence, periods), strict=True)
    return _interval(differences, influences, [p.users_R for p in periods], comparisons)


def mean_difference(
    gains: Sequence[np.ndarray], users: Sequence[np.ndarray], comparisons: int = 1
) -> Difference:
    """`paired_difference` for a mean over users, from each period's [seeds, users] differences."""
    influences = [(own.mean(0) - own.mean()) / own.shape[1] for own in gains]
    return _interval([own.mean(1) for own in gains], influences, users, comparisons)


def _interval(
    differences: Sequence[np.ndarray],
    influences: Sequence[np.ndarray],
    users: Sequence[np.ndarray],
    comparisons: int,
) -> Difference:
    _, numbers = np.unique(np.concatenate(users), return_inverse=True)
    by_seed = np.mean(differences, 0)
    by_user = np.bincount(numbers, np.concatenate(influences)) / len(users)
    seeds = len(by_seed)
    if seeds < 2 or len(by_user) < 2:
        return Difference(float(by_seed.mean()), math.inf, math.inf)
    variances = np.array([by_seed.var(ddof=1) / seeds, by_user.var(ddof=1) * len(by_user)])
    t = stdtrit([seeds - 1, len(by_user) - 1], 1 - (1 - CONFIDENCE) / 2 / comparisons)
    margin = math.sqrt(t**2 @ variances)
    detectable = margin + float(ndtri(POWER)) * math.sqrt(variances.sum())
    return Difference(float(by_seed.mean()), margin, detectable)


def _difference_and_influence(period: PairedScores) -> tuple[np.ndarray, np.ndarray]:
    """Each seed's difference in AUC, and how far each row moves their mean."""
    aucs, influence = zip(
        *(auc_influence(period.labels_R, row) for row in (*period.scores_SR, *period.reference_SR)),
        strict=True,
    )
    seeds = len(period.scores_SR)
    by_row = np.mean(influence[:seeds], 0) - np.mean(influence[seeds:], 0)
    return np.subtract(aucs[:seeds], aucs[seeds:]), by_row


def auc_influence(labels: np.ndarray, scores: np.ndarray) -> tuple[float, np.ndarray]:
    """The AUC, and how far each row moves it: the AUC's derivative by the row's weight."""
    positive = labels == 1
    wins = _share_below(scores[~positive], scores[positive])
    losses = 1 - _share_below(scores[positive], scores[~positive])
    auc, influence = metrics.auc(labels, scores), np.empty(len(labels))
    influence[positive] = (wins - auc) / len(wins)
    influence[~positive] = (losses - auc) / len(losses)
    return auc, influence


def _share_below(others: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """For each score, the share of `others` that lie below it. Ties count half."""
    others = np.sort(others)
    return (others.searchsorted(scores) + others.searchsorted(scores, "right")) / 2 / len(others)
