"""A stale model, a daily update and a daily retraining, on the last four days of KuaiRand.

python -m experiments.checks.updating --path=kuairand-pure --workdir=runs/updating

For each test day, the day before validates and all earlier days train. An update starts from the
previous day's update, and makes one pass over the one day that is new to it.
"""

from datetime import datetime, timedelta
from pathlib import Path
from statistics import mean

import pyarrow.compute as pc
from absl import app, flags

from bst_jax import load_config, train_and_evaluate
from bst_jax.analysis.text_tables import markdown
from bst_jax.files import read_json
from experiments.checks.predictions import Predictions, gain, in_words

_PATH = flags.DEFINE_string("path", None, "KuaiRand-Pure.", required=True)
_WORKDIR = flags.DEFINE_string("workdir", None, "Finished runs in it are kept.", required=True)
_RECIPE = flags.DEFINE_string("recipe", "", "Of configs/kuairand.py.")
_SEEDS = flags.DEFINE_integer("seeds", 3, "At least 2.")

UPDATE = {"train.num_epochs": 1, "train.learning_rate": 1e-3, "train.table_l2": 0.0}
DAY = timedelta(days=1)
FIRST, *LATER = (datetime.fromisoformat("2022-05-04T00:00+08:00") + n * DAY for n in range(5))


def trained(name: str, day: datetime, seed: int, options: dict) -> Path:
    folder = Path(_WORKDIR.value, f"{name}-{day:%m%d}-{seed}")
    split = {"data.split.valid_start": day - DAY, "data.split.test_start": day}
    ends = {} if name == "stale" else {"data.end": day + DAY}
    times = {key: time.isoformat() for key, time in (split | ends).items()}
    options = {"data.path": _PATH.value, "seed": seed} | times | options
    train_and_evaluate(load_config(f"kuairand.py:{_RECIPE.value}", options), folder)
    return folder


def examples(runs: list[Path]) -> float:
    """A retraining counts only up to the checkpoint that it kept."""
    metrics = [read_json(run / "metrics.json") for run in runs]
    return mean(
        m["examples"] * (1 if "parent" in m else m["best_step"] / m["steps"]) for m in metrics
    )


def main(_: list[str]) -> None:
    seeds, rows = range(_SEEDS.value), []
    stale = updated = [trained("stale", FIRST, seed, {}) for seed in seeds]
    days: dict[str, list[Predictions]] = {"Stale": [], "Updated": [], "Retrained": []}
    for day in LATER:
        updated = [
            trained("updated", day, seed, UPDATE | {"train.init_from": str(run)})
            for seed, run in enumerate(updated)
        ]
        retrained = [trained("retrained", day, seed, {}) for seed in seeds]
        start, end = (int(time.timestamp() * 1000) for time in (day, day + DAY))
        of_day = (pc.field("timestamp") >= start) & (pc.field("timestamp") < end)
        for own, runs in zip(days.values(), (stale, updated, retrained), strict=True):
            own.append(Predictions.of(runs, rows=of_day))
        rows.append(
            {"Day": f"{day:%Y-%m-%d}"}
            | {name: f"{own[-1].auc:.4f}" for name, own in days.items()}
            | {"Update's share of the examples": f"{examples(updated) / examples(retrained):.1%}"}
        )
    print(markdown(rows))
    for other in ("Stale", "Retrained"):
        print(f"Updated less {other.lower()}: {in_words(gain(days['Updated'], days[other]))}")


if __name__ == "__main__":
    app.run(main)
