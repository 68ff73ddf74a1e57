"""These are the figures of a run's report that describe its training and its scored rows.

Several functions take `scores`, which holds the rows' scores for the model and for each reference,
such as the item's click rate. `item_rate_title` is the legend's name for that rate.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from bst_jax.evaluation.metrics import metric_value, title
from bst_jax.evaluation.row_metrics import auc, auc_influence
from bst_jax.reports.pages import BLUE, GREEN, GREY, ORANGE, new_axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes
_COLORS = {"model": BLUE, "item_rate": GREY, "item_and_position": ORANGE, "best_possible": GREEN}
_TITLES = {
    "model": "Model",
    "item_and_position": "Click rate and position",
    "best_possible": "Best possible",
}
_MIN_ROWS_PER_CLASS = 10  # With fewer positives or negatives, a group of rows gets no AUC.
_Z_95 = 1.96  # Error bars are 95% intervals over the rows.
_DAY = 86_400
_SECONDS_PER_UNIT = {"y": 365 * _DAY, "d": _DAY, "h": 3600, "min": 60, "s": 1}
_GAP_TICKS = (1, 10, 60, 600, 3600, _DAY, 7 * _DAY, 60 * _DAY, 365 * _DAY)


def duration(seconds: float) -> str:
    """Formats seconds in the largest unit that fits, such as "1.5 h"."""
    unit = next((unit for unit, size in _SECONDS_PER_UNIT.items() if seconds >= size), "s")
    return f"{round(seconds / _SECONDS_PER_UNIT[unit], 1):g} {unit}"


def attention_by_gap(seconds: np.ndarray, attention: np.ndarray) -> Axes:
    """Plots the mean attention that history events get, against their age in seconds."""
    bins = np.array_split(np.argsort(seconds, kind="stable"), min(12, len(seconds)))
    gaps = [np.median(seconds[events]) for events in bins]
    means = [attention[events].mean() for events in bins]

    axes = new_axes("Time from the event to the target", "Attention; 1 is an even share")
    axes.axhline(1, color=GREY, linestyle=":", linewidth=1)
    axes.semilogx(gaps, means, "o-", color=BLUE, markersize=4)
    ticks = [tick for tick in _GAP_TICKS if gaps[0] / 4 <= tick <= gaps[-1] * 4]
    axes.set_xticks(ticks, map(duration, ticks))
    axes.minorticks_off()
    axes.set_ylim(0, max(1.5, axes.get_ylim()[1]))
    return axes


def loss_curves(losses: list[tuple[int, float]], validations: list[dict]) -> Axes:
    """Plots the training loss, given as (step, loss) pairs, and each validation's log loss."""
    axes = new_axes("Step", "Loss")
    axes.plot(*zip(*losses, strict=True), color=BLUE, linewidth=1, label="Training")
    if validations:
        steps = [metrics["step"] for metrics in validations]
        values = [metrics["logloss"] for metrics in validations]
        axes.plot(steps, values, "o-", color=ORANGE, markersize=4, label="Validation (log loss)")
    axes.legend(frameon=False)
    return axes


def validation_curve(validations: list[dict], metric: str, best_step: int) -> Axes:
    """Plots the metric that selects the weights, and marks the step that it chose."""
    steps = [metrics["step"] for metrics in validations]
    values = [metric_value(metrics, metric) for metrics in validations]
    axes = new_axes("Step", f"Validation {title(metric)}")
    axes.plot(steps, values, "o-", color=ORANGE, markersize=4)
    axes.axvline(best_step, color=GREY, linestyle="--", label="Chosen weights")
    axes.legend(frameon=False)
    return axes


def roc(labels: np.ndarray, scores: dict[str, np.ndarray], item_rate_title: str) -> Axes:
    """Plots the ROC curve of each kind of score, with its AUC in the legend."""
    axes = new_axes("False positive rate", "True positive rate")
    axes.plot([0, 1], [0, 1], ":", color=GREY, linewidth=1)
    for name, values in scores.items():
        quantiles = np.quantile(values, np.linspace(0, 1, 201), method="lower")
        thresholds = np.r_[-np.inf, quantiles]
        false_positive_rates = _share_above(values[labels == 0], thresholds)
        true_positive_rates = _share_above(values[labels == 1], thresholds)
        legend = f"{_TITLES.get(name, item_rate_title)}: {auc(labels, values):.4f}"
        axes.plot(false_positive_rates, true_positive_rates, color=_COLORS[name], label=legend)
    axes.legend(frameon=False, loc="lower right")
    return axes


def _share_above(values: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    return 1 - np.searchsorted(np.sort(values), thresholds, "right") / len(values)


def calibration(labels: np.ndarray, scores: np.ndarray, observed_title: str) -> Axes:
    """Plots the share of positives against the mean score, for each decile of the scores."""
    deciles = np.array_split(np.argsort(scores), min(10, len(scores)))
    predicted = [scores[rows].mean() for rows in deciles]
    observed = [labels[rows].mean() for rows in deciles]
    margins = [_Z_95 * labels[rows].std() / len(rows) ** 0.5 for rows in deciles]

    axes = new_axes("Mean score in a tenth of the rows", observed_title)
    top = max(*predicted, *observed)
    axes.plot([0, top], [0, top], ":", color=GREY, linewidth=1)
    axes.errorbar(predicted, observed, margins, fmt="o-", color=BLUE, markersize=4, elinewidth=1)
    return axes


def auc_by_history(
    labels: np.ndarray, scores: dict[str, np.ndarray], lengths: np.ndarray, item_rate_title: str
) -> Axes:
    """Plots the AUC of each kind of score, for rows that are grouped by their history's length."""
    groups = _rows_by_length(lengths)
    axes = new_axes("Events in the history, and rows", "AUC, with its 95% interval")
    for index, (name, values) in enumerate(scores.items()):
        points = [_auc_and_margin(labels[rows], values[rows]) for rows in groups.values()]
        aucs, margins = np.transpose(points)
        x = np.arange(len(groups)) + 0.06 * index  # The shift keeps the error bars apart.
        legend = _TITLES.get(name, item_rate_title)
        axes.errorbar(
            x,
            aucs,
            margins,
            fmt="o-",
            color=_COLORS[name],
            markersize=4,
            elinewidth=1,
            label=legend,
        )
    ticks = [f"{span}\n{len(rows):,}" for span, rows in groups.items()]
    axes.set_xticks(range(len(groups)), ticks)
    axes.legend(frameon=False)
    return axes


def _rows_by_length(lengths: np.ndarray) -> dict[str, np.ndarray]:
    """Groups rows by ranges of length that widen geometrically, such as "0", "1" and "2–4"."""
    longest = lengths.max()
    starts = np.unique([0, 1, *np.geomspace(1, max(longest, 1), 5).round().astype(int)])
    ends = np.r_[starts[1:] - 1, longest]
    groups = {}
    for start, end in zip(starts, ends, strict=True):
        rows = np.flatnonzero((start <= lengths) & (lengths <= end))
        if len(rows):
            span = f"{start}–{end}" if end > start else f"{start}"
            groups[span] = rows
    return groups


def _auc_and_margin(labels: np.ndarray, scores: np.ndarray) -> tuple[float, float]:
    if np.bincount(labels, minlength=2).min() < _MIN_ROWS_PER_CLASS:
        return np.nan, np.nan
    value, influence = auc_influence(labels, scores)
    standard_error = float(np.linalg.norm(influence))
    return value, _Z_95 * standard_error
