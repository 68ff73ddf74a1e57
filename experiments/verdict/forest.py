"""The forest plot: a panel for each pair of models, with the paper's gap beside ours."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bst_jax.evaluation.statistics import Difference
from bst_jax.reports.pages import BLUE, GREY, ORANGE, as_svg
from bst_jax.reports.sweep_tables import with_interval
from experiments.verdict.claims import POOLED, Differences, Pair


def forest_plot(differences: Differences) -> str:
    """As SVG. The panels have their own scales, since the paper's gaps differ twelvefold."""
    heights = [len(by_log) + 1 for by_log in differences.values()]
    figure = Figure((7.5, 0.19 * sum(heights) + 0.55 * len(heights) + 0.3), layout="constrained")
    panels = figure.subplots(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (pair, by_log) in zip(panels, differences.items(), strict=True):
        _panel(axes, pair, by_log)
    panels[-1].set_xlabel("Difference in test AUC, with its 95% interval", fontsize=9)
    return as_svg(panels[0])


def _panel(axes: Axes, pair: Pair, by_log: dict[str, Difference]) -> None:
    gap, rows = pair.papers_gap, range(len(by_log) + 1)
    axes.axvline(0, color=GREY, linewidth=1)
    axes.axvline(gap, color=ORANGE, linewidth=0.8, linestyle=":")
    for row, (log, difference) in enumerate(by_log.items()):
        marker, color, width = ("s", "black", 2) if log == POOLED else ("o", BLUE, 1.2)
        axes.plot([difference.low, difference.high], [row, row], color=color, linewidth=width)
        axes.plot(difference.mean, row, marker, color=color, markersize=5)
    axes.plot(gap, rows[-1], "D", color=ORANGE, markersize=5)
    axes.set_title(pair.title, loc="left", fontsize=10, fontweight="bold")
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.set_yticks(rows, [*by_log, "The paper"])
    figures = axes.secondary_yaxis("right")
    figures.set_ticks(
        rows, [*map(with_interval, by_log.values()), f"{gap:+.4f}"], family="monospace"
    )
    axes.locator_params(axis="x", nbins=6)
    for own in (axes, figures):
        own.spines[["top", "left", "right"]].set_visible(False)
        own.tick_params(labelsize=8.5)
        own.tick_params("y", length=0)
