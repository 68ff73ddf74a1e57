"""Metrics of scored rows, and their derivatives by each row's weight, which give variances."""

import math

import numpy as np
from scipy.special import expit

from bst_jax.core.chunks import map_in_chunks, row_chunks, scratch_array
from bst_jax.data.store.indexes import changes


def auc(labels: np.ndarray, scores: np.ndarray) -> float:
    """The chance that a positive outscores a negative, ties counting half. NaN with one class.

    Rows with the label −1 have none, and are left out.
    """
    negatives, positives = (_sorted_where(labels, label, scores) for label in (0, 1))
    twice_wins = sum(
        int(negatives.searchsorted(positives[part], side).sum())
        for part in row_chunks(len(positives))
        for side in ("left", "right")
    )
    return twice_wins / (2 * len(positives) * len(negatives) or math.nan)


def _sorted_where(labels: np.ndarray, label: int, scores: np.ndarray) -> np.ndarray:
    parts, done = list(row_chunks(len(labels))), 0
    chosen = scratch_array((sum(int((labels[p] == label).sum()) for p in parts),), scores.dtype)
    for part in parts:
        own = scores[part][labels[part] == label]
        chosen[done : (done := done + len(own))] = own
    chosen.sort()
    return chosen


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
    labels: np.ndarray, logits: np.ndarray, weights: np.ndarray, shift: float = 0.0
) -> float | None:
    """Σ weight · score / Σ weight · label, over the rows that have a label."""
    scores = positives = 0.0
    for part in row_chunks(len(labels)):
        known = weights[part].astype(np.float64) * (labels[part] >= 0)
        scores += float(known @ probabilities(logits[part] + shift))
        positives += float(known @ labels[part])
    return scores / positives if positives else None


def all_metrics(labels: np.ndarray, logits: np.ndarray) -> dict:
    """Pooled over a split's rows. Those with the label −1 have none, and are left out."""
    rows = positives = 0
    losses = scores = 0.0
    for part in row_chunks(len(labels)):
        own, of_own = (x[part][labels[part] >= 0] for x in (labels, logits))
        rows, positives = rows + len(own), positives + int(own.sum())
        losses += float(np.logaddexp(0, np.where(own, -of_own, of_own), dtype=np.float64).sum())
        scores += float(probabilities(of_own).sum())
    if positives in (0, rows):
        return dict.fromkeys(("auc", "logloss", "calibration")) | {"rows": rows}
    return {
        "auc": auc(labels, map_in_chunks(probabilities, logits)),
        "logloss": losses / rows,
        "calibration": scores / positives,
        "rows": rows,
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
