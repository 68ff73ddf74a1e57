"""This module computes the metrics of scored rows, and each row's influence on them.

A row's influence is the derivative of a metric with respect to that row's weight. To first order,
it is how far the metric would fall without the row. `statistics.py` sums the influences by user to
get a metric's variance.
"""

import math

import numpy as np

from bst_jax.core.chunks import map_in_chunks, row_chunks, scratch_array
from bst_jax.data.store.indexes import changes

Influence = tuple[float, np.ndarray]  # a metric's value, and each row's influence on it


def probabilities(logits: np.ndarray) -> np.ndarray:
    """Returns sigmoid(logits), in float64 so that large logits stay distinct."""
    with np.errstate(over="ignore"):  # A very low logit gives 1 / ∞, which is right.
        return 1 / (1 + np.exp(-logits.astype(np.float64)))


def auc(labels: np.ndarray, scores: np.ndarray) -> float:
    """Returns the chance that a random positive outscores a random negative.

        AUC = (pairs that the positive wins + ½ · tied pairs) / (positives · negatives)

    It is NaN if there is only one class. Rows with the label −1 have none, and are left out.
    """
    negatives = _sorted_scores(labels, scores, label=0)
    positives = _sorted_scores(labels, scores, label=1)
    pair_count = len(positives) * len(negatives)
    if not pair_count:
        return math.nan
    # The two searches both count a lower negative, and only the second counts a tied one.
    twice_wins = 0
    for chunk in row_chunks(len(positives)):
        twice_wins += int(negatives.searchsorted(positives[chunk], "left").sum())
        twice_wins += int(negatives.searchsorted(positives[chunk], "right").sum())
    return twice_wins / (2 * pair_count)


def _sorted_scores(labels: np.ndarray, scores: np.ndarray, label: int) -> np.ndarray:
    """Returns the scores of the rows with this label, in ascending order and in bounded memory."""
    count = sum(int((labels[chunk] == label).sum()) for chunk in row_chunks(len(labels)))
    selected = scratch_array((count,), scores.dtype)
    start = 0
    for chunk in row_chunks(len(labels)):
        chunk_scores = scores[chunk][labels[chunk] == label]
        selected[start : start + len(chunk_scores)] = chunk_scores
        start += len(chunk_scores)
    selected.sort()
    return selected


def group_aucs(
    labels: np.ndarray, scores: np.ndarray, groups: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each group's AUC and its number of rows, for the groups in ascending order.

    It uses the Mann-Whitney formula. A group's rows are ranked from 1 by ascending score, and tied
    rows share their mean rank. With P positives and N negatives,

        AUC = (Σ the positives' ranks − P (P + 1) / 2) / (P · N).

    A group with only one class gets NaN.
    """
    order = np.lexsort((scores, groups))
    labels = labels[order]
    starts_group = changes(groups[order])
    group_starts = np.flatnonzero(starts_group)
    group_sizes = np.diff(group_starts, append=len(labels))
    tie_starts = np.flatnonzero(starts_group | changes(scores[order]))
    tie_sizes = np.diff(tie_starts, append=len(labels))

    overall_ranks = np.repeat(tie_starts + (tie_sizes + 1) / 2, tie_sizes)
    ranks = overall_ranks - np.repeat(group_starts, group_sizes)
    positives = np.add.reduceat(labels, group_starts, dtype=np.float64)
    wins = np.add.reduceat(ranks * labels, group_starts) - positives * (positives + 1) / 2
    pairs = positives * (group_sizes - positives)
    aucs = np.divide(wins, pairs, out=np.full(len(group_sizes), np.nan), where=pairs > 0)
    return aucs, group_sizes


def weighted_calibration(
    labels: np.ndarray, logits: np.ndarray, weights: np.ndarray, shift: float = 0.0
) -> float | None:
    """Returns Σ weight · sigmoid(logit + shift) / Σ weight · label, over the rows with a label.

    It is None if no positive has any weight.
    """
    score_sum = 0.0
    label_sum = 0.0
    for chunk in row_chunks(len(labels)):
        chunk_weights = np.where(labels[chunk] >= 0, weights[chunk].astype(np.float64), 0.0)
        score_sum += float(chunk_weights @ probabilities(logits[chunk] + shift))
        label_sum += float(chunk_weights @ labels[chunk])
    return score_sum / label_sum if label_sum else None


def all_metrics(labels: np.ndarray, logits: np.ndarray, scores: np.ndarray | None = None) -> dict:
    """Returns the AUC, the log loss and the calibration of all rows together, and their number.

        log loss    = the mean of −log(the probability that is given to the row's label)
        calibration = Σ probability / Σ label, which is 1 if the scores are right on average

    The three are None if there is only one class.

    Args:
        labels: Each row's label. A row with −1 has none, and is left out.
        logits: Each row's logit.
        scores: `probabilities(logits)`, if the caller has them already.
    """
    if scores is None:
        scores = map_in_chunks(probabilities, logits)
    row_count = 0
    positive_count = 0
    loss_sum = 0.0
    score_sum = 0.0
    for chunk in row_chunks(len(labels)):
        has_label = labels[chunk] >= 0
        chunk_labels = labels[chunk][has_label]
        chunk_logits = logits[chunk][has_label]
        row_count += len(chunk_labels)
        positive_count += int(chunk_labels.sum())
        # −log sigmoid(x) = log(1 + exp(−x)), where x is the logit of the row's label.
        negated_logits = np.where(chunk_labels, -chunk_logits, chunk_logits)
        loss_sum += float(np.logaddexp(0, negated_logits, dtype=np.float64).sum())
        score_sum += float(scores[chunk][has_label].sum())
    if positive_count in (0, row_count):
        return {"auc": None, "logloss": None, "calibration": None, "rows": row_count}
    return {
        "auc": auc(labels, scores),
        "logloss": loss_sum / row_count,
        "calibration": score_sum / positive_count,
        "rows": row_count,
    }


def mean_influence(values: np.ndarray) -> Influence:
    """Returns the mean of n values, and each one's influence on it: (value − mean) / n."""
    mean = values.mean()
    return float(mean), (values - mean) / len(values)


def logloss_influence(labels: np.ndarray, scores: np.ndarray) -> Influence:
    """Returns the log loss of these probabilities, and each row's influence on it."""
    likelihoods = np.where(labels == 1, scores, 1 - scores)
    losses = -np.log(np.maximum(likelihoods, np.finfo(float).epsneg))
    return mean_influence(losses)


def auc_influence(labels: np.ndarray, scores: np.ndarray) -> Influence:
    """Returns the AUC, and each row's influence on it. These are DeLong's components.

    A row's influence is (its AUC against all rows of the other class − the AUC) / the size of its
    class.
    """
    is_positive = labels == 1
    positives = scores[is_positive]
    negatives = scores[~is_positive]
    positive_aucs = _share_below(negatives, positives)
    negative_aucs = 1 - _share_below(positives, negatives)
    value = auc(labels, scores)
    influence = np.empty(len(labels))
    influence[is_positive] = (positive_aucs - value) / len(positives)
    influence[~is_positive] = (negative_aucs - value) / len(negatives)
    return value, influence


def _share_below(others: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Returns, for each score, the share of `others` that lie below it. Ties count half."""
    others = np.sort(others)
    below = others.searchsorted(scores, "left")
    not_above = others.searchsorted(scores, "right")
    return (below + not_above) / 2 / len(others)
