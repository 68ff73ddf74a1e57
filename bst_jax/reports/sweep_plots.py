"""These are the figures of a sweep's report. Each is None if the sweep has nothing for it.

A setting is one combination of the swept config values. A group is one of the things that the sweep
compares, such as "num_blocks=2". It can hold several settings, of which validation picks one. The
other groups are compared with the reference group.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from bst_jax.evaluation.findings import Findings
from bst_jax.evaluation.metrics import sign
from bst_jax.reports.pages import BLUE, GREY, ORANGE, new_axes
from bst_jax.reports.sweep_tables import measure

if TYPE_CHECKING:
    from matplotlib.axes import Axes
# The colours span at least this much on either side, so that noise does not look like a pattern.
_MIN_COLOR_RANGE = 0.005


def heat_map(findings: Findings, grid_keys: list[str]) -> Axes | None:
    """Draws the metric over the first two keys of the grid that have several values.

    Where further keys vary, a cell shows its setting that is best on validation.
    """
    varying_keys = [key for key in grid_keys if len(_values_tried(findings, key)) > 1]
    if len(varying_keys) < 2:
        return None
    row_key, column_key = varying_keys[:2]
    rows = _values_tried(findings, row_key)
    columns = _values_tried(findings, column_key)

    cells = np.full((len(rows), len(columns)), np.nan)
    # The best setting comes last, so it overwrites the others of its cell.
    for result in sorted(findings.results, key=lambda result: result.selection_value):
        row = rows.index(result.values[row_key])
        column = columns.index(result.values[column_key])
        cells[row, column] = result.by_seed(findings.split).mean()

    middle = (np.nanmax(cells) + np.nanmin(cells)) / 2
    half_range = max(np.nanmax(cells) - middle, _MIN_COLOR_RANGE)
    direction = sign(findings.metric)
    colors = "Blues" if direction > 0 else "Blues_r"  # The better a cell, the darker it is.
    axes = new_axes(column_key, row_key)
    image = axes.imshow(
        cells, colors, aspect="auto", vmin=middle - half_range, vmax=middle + half_range
    )

    picked = {
        (result.values[row_key], result.values[column_key]) for result in findings.chosen.values()
    }
    for row, column in np.argwhere(~np.isnan(cells)).tolist():
        value = cells[row, column]
        mark = "*" if (rows[row], columns[column]) in picked else ""
        is_dark = direction * (value - middle) > 0.2 * half_range
        color = "white" if is_dark else "black"
        axes.text(column, row, f"{value:.4f}{mark}", ha="center", va="center", color=color)
    axes.set_xticks(range(len(columns)), map(str, columns))
    axes.set_yticks(range(len(rows)), map(str, rows))
    axes.grid(False)
    axes.set_title(
        f"{measure(findings.split, findings.metric)}; * picked on validation", fontsize=10
    )
    axes.figure.colorbar(image)
    return axes


def _values_tried(findings: Findings, key: str) -> list:
    """Returns the distinct values of a config key, in the sweep's order."""
    return list(dict.fromkeys(result.values[key] for result in findings.results))


def differences(findings: Findings, paper_auc: dict[str, float]) -> Axes | None:
    """Draws each group's difference from the reference, beside the paper's where it has one."""
    if not findings.differences:
        return None
    groups = list(findings.differences)
    ours = list(findings.differences.values())
    means = [difference.mean for difference in ours]
    margins = [difference.margin if difference.bounded else np.nan for difference in ours]
    y = np.arange(len(groups))

    axes = new_axes(f"Test {findings.metric_title} less that of {findings.reference}", "")
    axes.axvline(0, color=GREY)
    axes.errorbar(means, y, xerr=margins, fmt="o", color=BLUE, capsize=3, label="Ours, 95%")
    if findings.reference in paper_auc:
        reference_auc = paper_auc[findings.reference]
        papers = [paper_auc.get(group, np.nan) - reference_auc for group in groups]
        axes.plot(papers, y + 0.2, "D", color=ORANGE, markersize=5, label="The paper's log")
    axes.set_yticks(y, groups)
    axes.set_ylim(len(groups) - 0.4, -0.6)
    axes.locator_params(axis="x", nbins=5)
    axes.legend(frameon=False, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)
    return axes


def auc_against_cost(findings: Findings) -> Axes | None:
    """Draws each setting's metric against its response time, with a colour for each group."""
    timed = [result for result in findings.results if result.response_ms is not None]
    if not timed:
        return None
    axes = new_axes("Response, ms for 1,000 candidates", measure(findings.split, findings.metric))
    drawn_groups = []
    for group in findings.chosen:
        results = [result for result in timed if result.group == group]
        if not results:
            continue
        by_seed = np.array([result.by_seed(findings.split) for result in results])
        means = by_seed.mean(1)
        below_and_above = np.abs([means - by_seed.min(1), by_seed.max(1) - means])
        costs = np.array([result.response_ms for result in results])
        axes.errorbar(costs, means, below_and_above, fmt="o", markersize=5, linewidth=1)
        drawn_groups.append(group)
    axes.set_xlim(left=0)
    axes.set_title("Bars span the seeds", fontsize=10)
    if any(findings.chosen):
        # Left to itself, the legend would skip a name that starts with an underscore.
        axes.legend(axes.containers, drawn_groups, frameon=False, fontsize=8)
    return axes
