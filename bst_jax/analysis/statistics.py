"""The difference between two settings' AUCs, with an interval over seeds and test users."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri, stdtrit

CONFIDENCE = 0.95
POWER = 0.8


@dataclass(frozen=True)
class Difference:
    mean: float
    margin: float  # half of the interval; infinite with one seed or one user
    detectable: float  # a true difference of this size is found with about POWER

    @property
    def verdict(self) -> str:
        if abs(self.mean) <= self.margin:
            return "not distinguishable"
        return "better" if self.mean > 0 else "worse"


def paired_difference(
    labels: np.ndarray,
    users: np.ndarray,
    scores: np.ndarray,
    reference: np.ndarray,
    comparisons: int = 1,
) -> Difference:
    """AUC(scores) − AUC(reference), where both hold a row of scores for each seed.

    margin² = t²(seeds − 1) · v_seeds + t²(users − 1) · v_users. This is Banerjee's interval, which
    keeps its level even with two seeds. v_users is DeLong's variance with each user's rows as one
    cluster. Bonferroni's rule spreads the level over the comparisons.
    """
    _, users = np.unique(users, return_inverse=True)
    aucs, influence = zip(
        *(auc_influence(labels, row) for row in (*scores, *reference)), strict=True
    )
    seeds = len(scores)
    by_seed = np.subtract(aucs[:seeds], aucs[seeds:])
    by_user = np.bincount(users, np.mean(influence[:seeds], 0) - np.mean(influence[seeds:], 0))
    if seeds < 2 or len(by_user) < 2:
        return Difference(float(by_seed.mean()), math.inf, math.inf)
    variances = np.array([by_seed.var(ddof=1) / seeds, by_user.var(ddof=1) * len(by_user)])
    t = stdtrit([seeds - 1, len(by_user) - 1], 1 - (1 - CONFIDENCE) / 2 / comparisons)
    margin = math.sqrt(t**2 @ variances)
    detectable = margin + float(ndtri(POWER)) * math.sqrt(variances.sum())
    return Difference(float(by_seed.mean()), margin, detectable)


def auc_influence(labels: np.ndarray, scores: np.ndarray) -> tuple[float, np.ndarray]:
    """The AUC, and how far each row moves it: the AUC's derivative by the row's weight."""
    positive = labels == 1
    wins = _share_below(scores[~positive], scores[positive])
    losses = 1 - _share_below(scores[positive], scores[~positive])
    auc, influence = float(wins.mean()), np.empty(len(labels))
    influence[positive] = (wins - auc) / len(wins)
    influence[~positive] = (losses - auc) / len(losses)
    return auc, influence


def _share_below(others: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Ties count half."""
    others = np.sort(others)
    return (others.searchsorted(scores) + others.searchsorted(scores, "right")) / 2 / len(others)
