"""These figures follow the frozen model and the replay through the held-out rows.

The *frozen* model is the one that training ended with, and the *replay* goes on learning. A *span*
is one of the consecutive intervals of time into which the metrics' "over_time" cuts a split.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from bst_jax.core.imports import LazyModule
from bst_jax.evaluation.metrics import title
from bst_jax.reports.pages import BLUE, GREY, ORANGE, RED, new_axes
from bst_jax.reports.replay_summary import consecutive_splits, main_entry
from bst_jax.reports.run_plots import duration

if TYPE_CHECKING:
    from matplotlib.axes import Axes

dates = LazyModule("matplotlib.dates")
Spans = dict[str, list[dict]]  # each split's spans, by its name

_COLORS = {"replay": BLUE, "frozen": ORANGE}
_MIN_SPANS = 3  # Fewer points show no course.
# The axis spans at least this much on either side of 1, so that noise does not look like a drift.
_MIN_CALIBRATION_RANGE = 0.1


def figures(metrics: dict) -> dict[str, Axes]:
    """Draws the main metric and the calibration over time, and returns them by their captions."""
    splits = consecutive_splits(metrics)
    if not splits:
        return {}
    main_courses = {split: main_entry(metrics, split)["over_time"] for split in splits}
    main_spans = {split: course["spans"] for split, course in main_courses.items()}
    if sum(map(len, main_spans.values())) < _MIN_SPANS:
        return {}

    metric = main_courses[splits[-1]]["metric"]
    name = title(metric)[0].upper() + title(metric)[1:]
    drawn = {f"{name} over time": _over_time(main_spans, metric, name, metrics["learning"])}
    if metrics["predicts_labels"]:
        row_spans = {split: metrics[split]["replay"]["over_time"]["spans"] for split in splits}
        axes = _over_time(row_spans, "calibration", "Calibration; 1 is ideal", metrics["learning"])
        axes.axhline(1, color=GREY, linestyle=":", linewidth=1)
        low, high = axes.get_ylim()
        axes.set_ylim(min(low, 1 - _MIN_CALIBRATION_RANGE), max(high, 1 + _MIN_CALIBRATION_RANGE))
        drawn["Calibration over time"] = axes
    return drawn


def _over_time(spans_by_split: Spans, metric: str, ylabel: str, learning: dict) -> Axes:
    """Plots both models' value in each span, and marks the test and the setbacks."""
    axes = new_axes("Time, UTC", ylabel)
    pace = duration(learning["learn_every"])
    legends = {"replay": f"Replay, learning every {pace}", "frozen": "Frozen"}
    for spans in spans_by_split.values():
        times = _times(spans, "median")
        for model, color in _COLORS.items():
            values = np.array([span[model].get(metric) for span in spans], float)
            # Only a model's first line gets an entry in the legend.
            axes.plot(times, values, "o-", color=color, markersize=3, label=legends.pop(model, ""))

    if len(spans_by_split) > 1:
        test_start = _times(spans_by_split["test"], "start")[0]
        axes.axvline(test_start, color=GREY, linestyle="--", linewidth=1, label="Test begins")
    # An update's own rounds, and their setbacks, come before the held-out rows.
    first_time = _times(next(iter(spans_by_split.values())), "start")[0]
    setback_times = _times(learning["setbacks"], "time")
    for index, time in enumerate(setback_times[setback_times >= first_time]):
        axes.axvline(time, color=RED, linewidth=1, label="" if index else "Setback")

    locator = dates.AutoDateLocator(minticks=3, maxticks=7)
    axes.xaxis.set_major_locator(locator)
    axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))
    axes.legend(frameon=False, fontsize=8, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)
    return axes


def _times(entries: list[dict], key: str) -> np.ndarray:
    return np.array([entry[key] for entry in entries], "datetime64[s]")
