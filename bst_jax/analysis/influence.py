"""Metrics with their derivatives by each row's weight, from which variances follow."""

import numpy as np

from bst_jax.analysis import metrics

Influence = tuple[float, np.ndarray]


def mean_influence(values: np.ndarray) -> Influence:
    return float(values.mean()), (values - values.mean()) / len(values)


def logloss_influence(labels: np.ndarray, scores: np.ndarray) -> Influence:
    likelihoods = np.where(labels == 1, scores, 1 - scores)
    return mean_influence(-np.log(np.maximum(likelihoods, np.finfo(float).epsneg)))


def gauc_influence(labels: np.ndarray, scores: np.ndarray, users: np.ndarray) -> Influence:
    """A user's influence is shared evenly among their rows. `users` counts from 0 without gaps."""
    aucs, rows = metrics.group_aucs(labels, scores, users)
    both = ~np.isnan(aucs)
    gauc = float(np.average(aucs[both], weights=rows[both]))
    return gauc, np.where(both, aucs - gauc, 0)[users] / rows[both].sum()


def auc_influence(labels: np.ndarray, scores: np.ndarray) -> Influence:
    """These are DeLong's components."""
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
