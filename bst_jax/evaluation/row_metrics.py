"""Metrics of scored rows, and their derivatives by each row's weight, which give variances."""

import numpy as np
from scipy.special import expit

from bst_jax.data.store.indexes import changes


def auc(labels: np.ndarray, scores: np.ndarray) -> float:
    """The chance that a positive outscores a negative, ties counting half. NaN with one class."""
    return float(group_aucs(labels, scores, np.zeros(len(labels), np.int8))[0][0])


def group_aucs(
    labels: np.ndarray, scores: np.ndarray, groups: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The AUC (NaN with one class) and the number of rows of each group, in sorted order."""
    order = np.lexsort((scores, groups))
    labels, scores, groups = labels[order], scores[order], groups[order]
    new_group = changes(groups)
    ties = np.flatnonzero(new_group | changes(scores))
    starts = np.flatnonzero(new_group)
    rows, tied = np.diff(starts, append=len(labels)), np.diff(ties, append=len(labels))
    ranks = np.repeat(ties + (tied + 1) / 2, tied) - np.repeat(starts, rows)
    positives = np.add.reduceat(labels, starts, dtype=np.float64)
    wins = np.add.reduceat(ranks * labels, starts) - positives * (positives + 1) / 2
    pairs = positives * (rows - positives)
    return np.divide(wins, pairs, out=np.full(len(rows), np.nan), where=pairs > 0), rows


def probabilities(logits: np.ndarray) -> np.ndarray:
    return expit(logits.astype(np.float64))


def weighted_calibration(
    labels: np.ndarray, logits: np.ndarray, weights: np.ndarray
) -> float | None:
    """Σ weight · score / Σ weight · label, over the rows that have a label."""
    labels, logits, weights = (x[labels >= 0] for x in (labels, logits, weights.astype(np.float64)))
    positives = weights @ labels
    return float(weights @ probabilities(logits) / positives) if positives else None


def all_metrics(labels: np.ndarray, logits: np.ndarray) -> dict:
    """Pooled over a split's rows. Those with the label −1 have none, and are left out."""
    labels, logits = labels[labels >= 0], logits[labels >= 0]
    if len(np.unique(labels)) < 2:
        return dict.fromkeys(("auc", "logloss", "calibration")) | {"rows": len(labels)}
    scores, signed = probabilities(logits), np.where(labels, -logits, logits).astype(np.float64)
    return {
        "auc": auc(labels, scores),
        "logloss": float(np.logaddexp(0, signed).mean()),
        "calibration": float(scores.mean() / labels.mean()),
        "rows": len(labels),
    }


Influence = tuple[float, np.ndarray]


def mean_influence(values: np.ndarray) -> Influence:
    return float(values.mean()), (values - values.mean()) / len(values)


def logloss_influence(labels: np.ndarray, scores: np.ndarray) -> Influence:
    likelihoods = np.where(labels == 1, scores, 1 - scores)
    return mean_influence(-np.log(np.maximum(likelihoods, np.finfo(float).epsneg)))


def auc_influence(labels: np.ndarray, scores: np.ndarray) -> Influence:
    """These are DeLong's components."""
    positive = labels == 1
    wins = _share_below(scores[~positive], scores[positive])
    losses = 1 - _share_below(scores[positive], scores[~positive])
    value, influence = auc(labels, scores), np.empty(len(labels))
    influence[positive] = (wins - value) / len(wins)
    influence[~positive] = (losses - value) / len(losses)
    return value, influence


def _share_below(others: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """For each score, the share of `others` that lie below it. Ties count half."""
    others = np.sort(others)
    return (others.searchsorted(scores) + others.searchsorted(scores, "right")) / 2 / len(others)
