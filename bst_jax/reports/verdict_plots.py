"""These figures support a run's verdict: its gains, the position bias, and its slices.

A gain is the model's figure minus a rival's, such as a simple rule's (see `comparisons.py`). A
slice is a subset of the requests, which are the lists that users were shown. "Attention" here is
how often users notice a display position, and not the Transformer's attention.
"""

from __future__ import annotations

import textwrap
from collections import Counter
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from bst_jax.core.imports import LazyModule
from bst_jax.reports.comparisons import Comparison, Standing
from bst_jax.reports.pages import BLUE, GREEN, GREY, ORANGE, RED, new_axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

ticker = LazyModule("matplotlib.ticker")
_MIN_REQUESTS = 20  # A smaller slice is too noisy to draw.
_MAX_SLICES = 30
_MAX_LINEAR_POSITIONS = 40  # More positions get a logarithmic axis.


def gains(standing: Standing) -> Axes | None:
    """Draws the model's gain over each rival with its interval, or returns None if it has none."""
    main_rivals = [standing.earlier, standing.order_shown, standing.best_rule]
    other_rules = [rule for rule in standing.rules if rule not in main_rivals]
    other_rules.sort(key=lambda rule: rule.gain)
    drawn = [
        comparison
        for comparison in (*main_rivals, *other_rules)
        if comparison and comparison.interval and not comparison.is_undecided
    ]
    if not drawn:
        return None

    unit = "clicks, as a share of today's" if standing.in_clicks else standing.measure
    axes = new_axes(f"The model's gain in {unit}", "", (6.0, 1.2 + 0.55 * len(drawn)))
    axes.axvline(0, color="black", linewidth=1)
    for y, comparison in enumerate(drawn):
        _draw_gain(axes, y, comparison, standing)
    labels = [_rival_label(comparison, standing) for comparison in drawn]
    axes.set_yticks(range(len(drawn)), labels)
    axes.set_ylim(len(drawn) - 0.5, -0.7)
    axes.margins(x=0.15)
    axes.locator_params(axis="x", nbins=5)
    axes.grid(False, axis="y")
    if standing.in_clicks:
        axes.xaxis.set_major_formatter(ticker.PercentFormatter(1))
    return axes


def _draw_gain(axes: Axes, y: int, comparison: Comparison, standing: Standing) -> None:
    label = standing.format_gain(comparison.gain)
    if comparison.wins:
        color = GREEN
    elif comparison.loses:
        color = RED
    else:
        color = GREY
        label += ", a tie"
    axes.plot(comparison.interval or [], [y, y], color=color, linewidth=4, alpha=0.4)
    axes.plot([comparison.gain], [y], "o", color=color)
    backdrop = {"facecolor": "white", "edgecolor": "none", "pad": 1}
    axes.text(comparison.gain, y - 0.2, label, ha="center", color=color, bbox=backdrop)


def _rival_label(comparison: Comparison, standing: Standing) -> str:
    label = f"over {comparison.rival}"
    if comparison == standing.best_rule:
        label += " (best rule)"
    return textwrap.fill(label, 24)


def attention_by_position(bias: dict) -> Axes:
    """Draws how often users notice each position, from the entry `position_bias` of the metrics."""
    axes = new_axes("Position", "Attention, relative to the top")
    curves = [("Items that are new to the user", bias, BLUE)]
    if "familiar" in bias:
        curves.append(("Items that they clicked or viewed before", bias["familiar"], ORANGE))
    for label, curve, color in curves:
        positions = curve["positions"]
        axes.plot(positions, curve["attention"], "o-", color=color, markersize=3, label=label)
        axes.fill_between(positions, *np.transpose(curve["intervals"]), color=color, alpha=0.2)
    if len(curves) > 1:
        axes.legend(frameon=False)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    if bias["positions"][-1] - bias["positions"][0] > _MAX_LINEAR_POSITIONS:
        axes.set_xscale("symlog")
    axes.set_ylim(0, 1.2 * max(max(curve["attention"]) for _, curve, _ in curves))
    axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    return axes


def slices(entries: list[dict]) -> Axes | None:
    """Draws the request AUC of each slice beside that of the slice's best rule.

    An entry is one slice, such as the requests whose `by` (device) has one `value` (phone). The
    result is None if no slice is large enough.
    """
    slices_per_key = Counter(entry["by"] for entry in entries)
    drawn = [
        entry
        for entry in entries
        if entry["count"] >= _MIN_REQUESTS and slices_per_key[entry["by"]] > 1
    ]
    drawn = drawn[:_MAX_SLICES]
    if not drawn:
        return None

    # A gap sets the slices of one key apart from those of the next.
    starts_a_key = [above["by"] != below["by"] for above, below in pairwise(drawn)]
    y = np.arange(len(drawn)) + 0.6 * np.cumsum([0, *starts_a_key])
    model_aucs = [entry["auc"] for entry in drawn]
    rule_aucs = [max(entry["baselines"].values(), default=np.nan) for entry in drawn]
    labels = [f"{entry['by'][:20]}: {entry['value'][:20]} ({entry['count']:,})" for entry in drawn]

    axes = new_axes("Request AUC on logged clicks", "", (6.0, 1.2 + 0.2 * len(drawn)))
    axes.hlines(y, rule_aucs, model_aucs, color=GREY, linewidth=1)
    axes.plot(rule_aucs, y, "o", color=GREY, markersize=5, label="The slice's best rule")
    axes.plot(model_aucs, y, "o", color=BLUE, markersize=5, label="The model")
    axes.set_yticks(y, labels, fontsize=8)
    axes.set_ylim(y[-1] + 1, -1)
    axes.legend(frameon=False, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)
    return axes
