"""This check plots test AUC against response time, for BST and the timeline model on ML-100K.

    python -m experiments.checks.cost --path=ml-100k

It reads the AUCs from the sweeps in experiments/results, and writes auc_against_cost.svg there. It
measures the response times anew, so the machine should be idle.
"""

import csv
from collections import defaultdict
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

from absl import app, flags

from bst_jax import load_config
from bst_jax.reports import pages
from bst_jax.sweeps.response_time import response_ms

_PATH = flags.DEFINE_string("path", None, "The folder of MovieLens 100K.", required=True)
_RESULTS = Path(__file__).parent.parent / "results"


class Point(NamedTuple):
    """A `Point` is one setting's position in the plot."""

    milliseconds: float  # the time to rank 1,000 candidates
    auc: float  # the mean over the seeds


def sweep_points(sweep: str, recipe: str) -> dict[str, list[Point]]:
    """Times each setting of a sweep on ML-100K, and returns the points of each of its groups."""
    aucs = defaultdict(list)
    table = _RESULTS / f"{sweep}-movielens-{recipe or 'default'}" / "results.csv"
    with table.open() as file:
        for row in csv.DictReader(file):
            # The columns with a dot in their name are the config keys that the sweep varied.
            setting = tuple((key, value) for key, value in row.items() if "." in key and value)
            aucs[row["group"], setting].append(float(row["test_auc"]))

    points = defaultdict(list)
    for (group, setting), seed_aucs in aucs.items():
        keys = dict(setting)
        config = load_config(f"movielens.py:{recipe}", {"data.path": _PATH.value, **keys})
        point = Point(response_ms(config), mean(seed_aucs))
        points[group].append(point)
        print(recipe, group, keys, f"{point.milliseconds:.1f} ms, AUC {point.auc:.4f}", flush=True)
    return points


def main(_: list[str]) -> None:
    """Draws a line for each depth of the timeline model, a line for BST, and a point for `best`."""
    axes = pages.new_axes("Response, ms for 1,000 candidates", "Test AUC on ML-100K", (7.5, 4.5))

    def plot(points: list[Point], style: str, label: str, **options: Any) -> None:
        times = [point.milliseconds for point in points]
        aucs = [point.auc for point in points]
        axes.plot(times, aucs, style, markersize=4, label=label, **options)

    for group, points in sweep_points("reach", "timeline").items():
        blocks = group.partition("=")[2]
        plot(points, "o-", f"Timeline, {blocks} block(s); 20, 100, 500 events", linewidth=1)

    by_history = sweep_points("history", "")
    # The groups' names differ only in a number, so a shorter name has a smaller one.
    groups = sorted(by_history, key=lambda name: (len(name), name))
    points = [by_history[group][0] for group in groups]
    plot(points, "s--", "BST, 1 block; 5 to 100 events", color=pages.GREY)

    (best,) = sweep_points("seeds", "best")[""]
    plot([best], "D", "BST, best", color="black")

    axes.legend(frameon=False, fontsize=8, loc="lower right")
    (_RESULTS / "auc_against_cost.svg").write_text(pages.as_svg(axes), encoding="utf-8")


if __name__ == "__main__":
    app.run(main)
