"""Draws test AUC against response time for BST and the timeline model on ML-100K.

python -m experiments.checks.cost --path=ml-100k

The AUCs are those in experiments/results. The times are taken now, so the machine should be idle.
"""

import csv
from collections import defaultdict
from pathlib import Path
from statistics import mean

from absl import app, flags

from bst_jax import load_config
from bst_jax.reports import pages
from bst_jax.sweeps.cost import response_ms

_PATH = flags.DEFINE_string("path", None, "MovieLens 100K.", required=True)
_RESULTS = Path(__file__).parent.parent / "results"


def points(sweep: str, recipe: str) -> dict[str, list[tuple[float, float]]]:
    """For each of a sweep's groups, the time and the mean AUC of each setting."""
    aucs, found = defaultdict(list), defaultdict(list)
    with (_RESULTS / f"{sweep}-movielens-{recipe or 'default'}" / "results.csv").open() as file:
        for row in csv.DictReader(file):
            swept = tuple((key, value) for key, value in row.items() if "." in key and value)
            aucs[row["group"], swept].append(float(row["test_auc"]))
    for (group, swept), values in aucs.items():
        config = load_config(f"movielens.py:{recipe}", {"data.path": _PATH.value, **dict(swept)})
        found[group].append((response_ms(config), mean(values)))
        print(
            recipe,
            group,
            dict(swept),
            "{:.1f} ms, AUC {:.4f}".format(*found[group][-1]),
            flush=True,
        )
    return found


def main(_: list[str]) -> None:
    axes = pages.new_axes("Response, ms for 1,000 candidates", "Test AUC on ML-100K", (7.5, 4.5))
    for group, own in points("reach", "timeline").items():
        label = f"Timeline, {group.partition('=')[2]} block(s); 20, 100, 500 events"
        axes.plot(*zip(*own, strict=True), "o-", markersize=4, linewidth=1, label=label)
    lengths = points("history", "")
    by_length = [lengths[group][0] for group in sorted(lengths, key=lambda name: (len(name), name))]
    label = "BST, 1 block; 5 to 100 events"
    axes.plot(*zip(*by_length, strict=True), "s--", color=pages.GREY, markersize=4, label=label)
    (best,) = points("seeds", "best")[""]
    axes.plot(*best, "D", color="black", markersize=4, label="BST, best")
    axes.legend(frameon=False, fontsize=8, loc="lower right")
    (_RESULTS / "auc_against_cost.svg").write_text(pages.as_svg(axes), encoding="utf-8")


if __name__ == "__main__":
    app.run(main)
