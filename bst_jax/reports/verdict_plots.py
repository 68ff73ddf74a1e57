"""The figures behind a run's verdict: its gains, the attention by position, and its slices."""

import textwrap
from itertools import pairwise

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from bst_jax.reports.comparisons import Comparison, Standing
from bst_jax.reports.pages import BLUE, GREEN, GREY, ORANGE, RED, new_axes

FEWEST_REQUESTS = 20  # A smaller slice is too noisy to draw.
_MOST_SLICES = 30
_LINEAR_POSITIONS = 40  # More positions get a logarithmic axis.


def gains(standing: Standing) -> Axes | None:
    """Each paired gain with its interval. None if there is none to draw."""
    first = [standing.earlier, standing.order_shown, standing.best_rule]
    others = sorted((own for own in standing.rules if own not in first), key=lambda own: own.gain)
    drawn = [own for own in (*first, *others) if own and own.interval and not own.is_undecided]
    if not drawn:
        return None
    unit = "clicks, as a share of today's" if standing.in_clicks else standing.measure
    axes = new_axes(f"The model's gain in {unit}", "", (6.0, 1.2 + 0.55 * len(drawn)))
    axes.axvline(0, color="black", linewidth=1)
    for place, own in enumerate(drawn):
        color = GREEN if own.wins else RED if own.loses else GREY
        axes.plot(own.interval or [], [place] * 2, color=color, linewidth=4, alpha=0.4)
        axes.plot([own.gain], [place], "o", color=color)
        label = standing.amount(own.gain) + ("" if own.wins or own.loses else ", a tie")
        backdrop = {"facecolor": "white", "edgecolor": "none", "pad": 1}
        axes.text(own.gain, place - 0.2, label, ha="center", color=color, bbox=backdrop)
    axes.set_yticks(range(len(drawn)), [_rival_label(own, standing) for own in drawn])
    axes.set_ylim(len(drawn) - 0.5, -0.7)
    axes.margins(x=0.15)
    axes.locator_params(axis="x", nbins=5)
    axes.grid(False, axis="y")
    if standing.in_clicks:
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    return axes


def _rival_label(comparison: Comparison, standing: Standing) -> str:
    is_best = comparison == standing.best_rule
    return textwrap.fill(f"over {comparison.rival}" + (" (best rule)" if is_best else ""), 24)


def attention_by_position(bias: dict) -> Axes:
    """Draws the entry `position_bias` of a run's metrics."""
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
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    if bias["positions"][-1] - bias["positions"][0] > _LINEAR_POSITIONS:
        axes.set_xscale("symlog")
    axes.set_ylim(0, 1.2 * max(max(curve["attention"]) for _, curve, _ in curves))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return axes


def slices(entries: list[dict]) -> Axes | None:
    """Each slice's request AUC, beside its best rule's. None if no slice is large enough."""
    slicings = [own["by"] for own in entries]
    drawn = [
        own for own in entries if own["count"] >= FEWEST_REQUESTS and slicings.count(own["by"]) > 1
    ][:_MOST_SLICES]
    if not drawn:
        return None
    axes = new_axes("Request AUC on logged clicks", "", (6.0, 1.2 + 0.2 * len(drawn)))
    # Each slicing is set apart by a gap.
    gaps = np.cumsum([0, *(a["by"] != b["by"] for a, b in pairwise(drawn))])
    places = np.arange(len(drawn)) + 0.6 * gaps
    of_model = [own["auc"] for own in drawn]
    of_rules = [max(own["baselines"].values(), default=np.nan) for own in drawn]
    axes.hlines(places, of_rules, of_model, color=GREY, linewidth=1)
    axes.plot(of_rules, places, "o", color=GREY, markersize=5, label="The slice's best rule")
    axes.plot(of_model, places, "o", color=BLUE, markersize=5, label="The model")
    labels = [f"{own['by'][:20]}: {own['value'][:20]} ({own['count']:,})" for own in drawn]
    axes.set_yticks(places, labels, fontsize=8)
    axes.set_ylim(places[-1] + 1, -1)
    axes.legend(frameon=False, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)
    return axes
