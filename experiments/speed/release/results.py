"""This module lets the two sides take turns, and pools their figures into the table's rows."""

import statistics
from collections import defaultdict
from collections.abc import Generator
from contextlib import closing

from bst_jax.reports.text_tables import Rows
from experiments.speed.release.sides import Figure, SideError
from experiments.speed.workload import spread

Figures = Generator[Figure, None, None]


def take_turns(subject: str, figures: dict[str, Figures]) -> tuple[Rows, SideError | None]:
    """Runs one task on both sides.

    Args:
        subject: The log and the model of the task, for the table.
        figures: The task's generator for each side, by the side's name. Ours is the first.

    Returns:
        A row for each title that both sides have measured, and the error that ended the task, if
        there was one.
    """
    ours, earlier = figures.values()
    pairs_by_title = defaultdict(list)
    error = None
    with closing(ours), closing(earlier):
        try:
            for pair in zip(ours, earlier, strict=True):
                pairs_by_title[pair[0].title].append(pair)
        except SideError as failure:
            error = failure
    return [_row(subject, list(figures), pairs) for pairs in pairs_by_title.values()], error


def _row(subject: str, side_names: list[str], pairs: list[tuple[Figure, Figure]]) -> dict[str, str]:
    """Returns each side's median, and the ratio, which is taken within each pair of turns."""
    title, _, unit = pairs[0][0]
    row = {"Work": title, "On": subject, "Unit": unit}
    for name, figures in zip(side_names, zip(*pairs, strict=True), strict=True):
        values = [figure.value for figure in figures if figure.value is not None]
        row[name] = _number(statistics.median(values)) if values else ""

    ratios = []
    for ours, earlier in pairs:
        if ours.value and earlier.value:
            ratio = ours.value / earlier.value
            ratios.append(ratio if unit.endswith("/s") else 1 / ratio)
    if len(ratios) > 1:
        row["Times as fast"] = spread(ratios, ".2f")
    else:
        row["Times as fast"] = f"{ratios[0]:.2f}" if ratios else ""
    return row


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
