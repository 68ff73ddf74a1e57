"""The figures of a run's report."""

import numpy as np
from matplotlib.axes import Axes

from bst_jax.evaluation.metrics import metric_in, title
from bst_jax.evaluation.row_metrics import auc, auc_influence
from bst_jax.reports.pages import BLUE, GREEN, GREY, ORANGE, new_axes

_COLORS = {"model": BLUE, "item_rate": GREY, "item_and_position": ORANGE, "best_possible": GREEN}
_NAMES = {
    "model": "Model",
    "item_and_position": "Click rate and position",
    "best_possible": "Best possible",
}
_FEWEST_OF_A_CLASS = 10  # With fewer rows, a slice gets no AUC.
_Z = 1.96  # Bars are 95% intervals over the rows.
_UNITS = {"y": 365 * 86_400, "d": 86_400, "h": 3600, "min": 60, "s": 1}


def duration(seconds: float) -> str:
    unit = next((unit for unit, size in _UNITS.items() if seconds >= size), "s")
    return f"{round(seconds / _UNITS[unit], 1):g} {unit}"


def attention_by_gap(seconds: np.ndarray, attention: np.ndarray) -> Axes:
    axes = new_axes("Time from the event to the target", "Attention; 1 is an even share")
    bins = np.array_split(np.argsort(seconds, kind="stable"), min(12, len(seconds)))
    gaps = [np.median(seconds[rows]) for rows in bins]
    axes.axhline(1, color=GREY, linestyle=":", linewidth=1)
    axes.semilogx(gaps, [attention[rows].mean() for rows in bins], "o-", color=BLUE, markersize=4)
    ticks = [1, 10, 60, 600, 3600, 86_400, 7 * 86_400, 60 * 86_400, 365 * 86_400]
    ticks = [tick for tick in ticks if gaps[0] / 4 <= tick <= gaps[-1] * 4]
    axes.set_xticks(ticks, map(duration, ticks))
    axes.minorticks_off()
    axes.set_ylim(0, max(1.5, axes.get_ylim()[1]))
    return axes


def loss_curves(losses: list[tuple[int, float]], evaluations: list[dict]) -> Axes:
    axes = new_axes("Step", "Loss")
    axes.plot(*zip(*losses, strict=True), color=BLUE, linewidth=1, label="Training")
    if evaluations:
        steps, values = ([metrics[key] for metrics in evaluations] for key in ("step", "logloss"))
        axes.plot(steps, values, "o-", color=ORANGE, markersize=4, label="Validation (log loss)")
    axes.legend(frameon=False)
    return axes


def validation_curve(evaluations: list[dict], name: str, best_step: int) -> Axes:
    axes = new_axes("Step", f"Validation {title(name)}")
    points = [(metrics["step"], metric_in(metrics, name)) for metrics in evaluations]
    axes.plot(*zip(*points, strict=True), "o-", color=ORANGE, markersize=4)
    axes.axvline(best_step, color=GREY, linestyle="--", label="Chosen weights")
    axes.legend(frameon=False)
    return axes


def roc(labels: np.ndarray, scores: dict[str, np.ndarray], item: str) -> Axes:
    axes = new_axes("False positive rate", "True positive rate")
    axes.plot([0, 1], [0, 1], ":", color=GREY, linewidth=1)
    for key, values in scores.items():
        cuts = np.r_[-np.inf, np.quantile(values, np.linspace(0, 1, 201), method="lower")]
        rates = [
            1
            - np.searchsorted(np.sort(values[labels == label]), cuts, "right")
            / (labels == label).sum()
            for label in (0, 1)
        ]
        label = f"{_NAMES.get(key, item)}: {auc(labels, values):.4f}"
        axes.plot(*rates, color=_COLORS[key], label=label)
    axes.legend(frameon=False, loc="lower right")
    return axes


def calibration(labels: np.ndarray, scores: np.ndarray, observed_title: str) -> Axes:
    axes = new_axes("Mean score in a tenth of the rows", observed_title)
    bins = np.array_split(np.argsort(scores), min(10, len(scores)))
    predicted, observed = ([values[rows].mean() for rows in bins] for values in (scores, labels))
    top = max(*predicted, *observed)
    axes.plot([0, top], [0, top], ":", color=GREY, linewidth=1)
    margins = [_Z * labels[rows].std() / len(rows) ** 0.5 for rows in bins]
    axes.errorbar(predicted, observed, margins, fmt="o-", color=BLUE, markersize=4, elinewidth=1)
    return axes


def auc_by_history(
    labels: np.ndarray, scores: dict[str, np.ndarray], lengths: np.ndarray, item: str
) -> Axes:
    axes = new_axes("Events in the history, and rows", "AUC, with its 95% interval")
    longest = lengths.max()
    starts = np.unique([0, 1, *np.geomspace(1, max(longest, 1), 5).round().astype(int)])
    groups = np.searchsorted(starts, lengths, "right") - 1
    slices = {group: np.flatnonzero(groups == group) for group in np.unique(groups)}
    for shift, (key, values) in enumerate(scores.items()):
        found = [_auc_and_margin(labels[rows], values[rows]) for rows in slices.values()]
        places, style = np.arange(len(slices)) + 0.06 * shift, {"fmt": "o-", "elinewidth": 1}
        name, color = _NAMES.get(key, item), _COLORS[key]
        axes.errorbar(places, *np.transpose(found), color=color, markersize=4, label=name, **style)  # type: ignore[arg-type,misc]
    ends = np.r_[starts[1:] - 1, longest]
    ticks = [
        (f"{starts[g]}–{ends[g]}" if ends[g] > starts[g] else f"{starts[g]}") + f"\n{len(rows):,}"
        for g, rows in slices.items()
    ]
    axes.set_xticks(range(len(slices)), ticks)
    axes.legend(frameon=False)
    return axes


def _auc_and_margin(labels: np.ndarray, scores: np.ndarray) -> tuple[float, float]:
    if np.bincount(labels, minlength=2).min() < _FEWEST_OF_A_CLASS:
        return np.nan, np.nan
    value, influence = auc_influence(labels, scores)
    return value, _Z * float(np.linalg.norm(influence))
