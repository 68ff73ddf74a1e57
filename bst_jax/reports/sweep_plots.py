"""The figures of a sweep's report. Each is None where the sweep has nothing for it."""

import numpy as np
from matplotlib.axes import Axes

from bst_jax.evaluation.findings import Findings
from bst_jax.evaluation.metrics import sign
from bst_jax.reports.pages import BLUE, GREY, ORANGE, new_axes
from bst_jax.reports.sweep_tables import measure


def heat_map(findings: Findings, grid_keys: list[str]) -> Axes | None:
    """The metric by the first two grid keys that vary. Validation picks among a cell's settings."""
    varying = [key for key in grid_keys if len({r.values[key] for r in findings.results}) > 1]
    if len(varying) < 2:
        return None
    down, across = varying[:2]
    rows, columns = (
        list(dict.fromkeys(result.values[key] for result in findings.results))
        for key in (down, across)
    )
    aucs = np.full((len(rows), len(columns)), np.nan)
    axes = new_axes(across, down)
    for result in sorted(findings.results, key=lambda result: result.selection_value):
        cell = rows.index(result.values[down]), columns.index(result.values[across])
        aucs[cell] = result.by_seed(findings.split).mean()
    # A floor under the colour range, so that noise does not look like a pattern.
    middle = (np.nanmax(aucs) + np.nanmin(aucs)) / 2
    reach = max(np.nanmax(aucs) - middle, 0.005)
    colors = "Blues" if sign(findings.metric) > 0 else "Blues_r"  # The better, the darker.
    image = axes.imshow(aucs, colors, aspect="auto", vmin=middle - reach, vmax=middle + reach)
    picked = {(r.values[down], r.values[across]) for r in findings.chosen.values()}
    for y, x in np.argwhere(~np.isnan(aucs)).tolist():
        text = f"{aucs[y, x]:.4f}" + ("*" if (rows[y], columns[x]) in picked else "")
        color = "white" if sign(findings.metric) * (aucs[y, x] - middle) > 0.2 * reach else "black"
        axes.text(x, y, text, ha="center", va="center", color=color)
    axes.set_xticks(range(len(columns)), map(str, columns))
    axes.set_yticks(range(len(rows)), map(str, rows))
    axes.grid(False)
    axes.set_title(
        f"{measure(findings.split, findings.metric)}; * picked on validation", fontsize=10
    )
    axes.figure.colorbar(image)
    return axes


def differences(findings: Findings, paper_auc: dict[str, float]) -> Axes | None:
    if not findings.differences:
        return None
    axes = new_axes(f"Test {findings.metric_title} less that of {findings.reference}", "")
    groups, found = zip(*findings.differences.items(), strict=True)
    margins = [d.margin if d.bounded else np.nan for d in found]
    places = np.arange(len(groups))
    axes.axvline(0, color=GREY)
    means = [difference.mean for difference in found]
    axes.errorbar(means, places, xerr=margins, fmt="o", color=BLUE, capsize=3, label="Ours, 95%")
    if findings.reference in paper_auc:
        theirs = [paper_auc.get(group, np.nan) - paper_auc[findings.reference] for group in groups]
        axes.plot(theirs, places + 0.2, "D", color=ORANGE, markersize=5, label="The paper's log")
    axes.set_yticks(places, groups)
    axes.set_ylim(len(groups) - 0.4, -0.6)
    axes.locator_params(axis="x", nbins=5)
    axes.legend(frameon=False, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)
    return axes


def auc_against_cost(findings: Findings) -> Axes | None:
    timed = [result for result in findings.results if result.response_ms is not None]
    if not timed:
        return None
    axes = new_axes("Response, ms for 1,000 candidates", measure(findings.split, findings.metric))
    names = []
    for group in findings.chosen:
        members = [result for result in timed if result.group == group]
        aucs = np.array([result.by_seed(findings.split) for result in members])
        if members:
            means = aucs.mean(1)
            spread = np.abs([means - aucs.min(1), aucs.max(1) - means])
            costs = np.array([result.response_ms for result in members])
            axes.errorbar(costs, means, spread, fmt="o", markersize=5, linewidth=1)
            names.append(group)
    axes.set_xlim(left=0)
    axes.set_title("Bars span the seeds", fontsize=10)
    if any(findings.chosen):
        # Left to itself, the legend would skip a name that starts with an underscore.
        axes.legend(axes.containers, names, frameon=False, fontsize=8)
    return axes
