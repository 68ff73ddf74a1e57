"""This module draws the verdict's forest plot, which has a panel for each pair of models.

A panel shows our difference on each log with its interval, and the paper's difference below them.
"""

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bst_jax.evaluation.statistics import Difference
from bst_jax.reports.pages import BLUE, GREY, ORANGE, as_svg
from bst_jax.reports.sweep_tables import with_interval
from experiments.verdict.claims import POOLED, Differences, Pair


def forest_plot(differences: Differences) -> str:
    """Returns the plot as SVG. Each panel has its scale, as the paper's gaps differ twelvefold."""
    row_counts = [len(by_log) + 1 for by_log in differences.values()]  # The paper has a row too.
    height_inches = 0.19 * sum(row_counts) + 0.55 * len(row_counts) + 0.3
    figure = Figure((7.5, height_inches), layout="constrained")
    panels = figure.subplots(len(row_counts), squeeze=False, height_ratios=row_counts)[:, 0]
    for axes, (pair, by_log) in zip(panels, differences.items(), strict=True):
        _draw_panel(axes, pair, by_log)
    panels[-1].set_xlabel("Difference in test AUC, with its 95% interval", fontsize=9)
    return as_svg(panels[0])


def _draw_panel(axes: Axes, pair: Pair, by_log: dict[str, Difference]) -> None:
    gap = pair.papers_gap
    rows = range(len(by_log) + 1)
    axes.axvline(0, color=GREY, linewidth=1)
    axes.axvline(gap, color=ORANGE, linewidth=0.8, linestyle=":")
    for row, (log, difference) in enumerate(by_log.items()):
        is_pooled = log == POOLED
        color = "black" if is_pooled else BLUE
        interval = [difference.low, difference.high]
        axes.plot(interval, [row, row], color=color, linewidth=2 if is_pooled else 1.2)
        axes.plot(difference.mean, row, "s" if is_pooled else "o", color=color, markersize=5)
    axes.plot(gap, rows[-1], "D", color=ORANGE, markersize=5)

    axes.set_title(pair.title, loc="left", fontsize=10, fontweight="bold")
    axes.set_ylim(len(rows) - 0.4, -0.6)  # The first row is at the top.
    axes.set_yticks(rows, [*by_log, "The paper"])
    # Each row's numbers are written as the tick labels of an axis on the right.
    right_axis = axes.secondary_yaxis("right")
    numbers = [*map(with_interval, by_log.values()), f"{gap:+.4f}"]
    right_axis.set_ticks(rows, numbers, family="monospace")
    axes.locator_params(axis="x", nbins=6)
    for side in (axes, right_axis):
        side.spines[["top", "left", "right"]].set_visible(False)
        side.tick_params(labelsize=8.5)
        side.tick_params("y", length=0)
