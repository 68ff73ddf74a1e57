"""This check compares three ways to keep a model current, on the last four days of KuaiRand.

    python -m experiments.checks.updating --path=kuairand-pure --workdir=runs/updating

Each day is scored by models that were trained on the log before it:

    Stale        one model, which is trained a day before the first test day and never again
    Updated      the previous day's model, trained on with `train.init_from` and no other change
    Retrained    a model that is trained from scratch each day
"""

from datetime import datetime, timedelta
from pathlib import Path
from statistics import mean

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from absl import app, flags

from bst_jax import load_config, load_run, train_and_evaluate
from bst_jax.core.files import read_json
from bst_jax.reports.sweep_tables import with_interval
from bst_jax.reports.text_tables import markdown
from experiments.checks.predictions import Predictions, auc_gain

_PATH = flags.DEFINE_string("path", None, "The folder of KuaiRand-Pure.", required=True)
_WORKDIR = flags.DEFINE_string("workdir", None, "Finished runs in it are reused.", required=True)
_RECIPE = flags.DEFINE_string("recipe", "", "The recipe of configs/kuairand.py.")
_SEEDS = flags.DEFINE_integer("seeds", 3, "The number of seeds, at least 2.")

# These undo the config's fixed split, so that KuaiRand is split and refitted as a user's log is.
DEFAULT_SPLIT = {"train.refit": True, "data.split.valid_start": "", "data.split.test_start": ""}
DAY = timedelta(days=1)
STALE_DAY = datetime.fromisoformat("2022-05-04T00:00+08:00")  # The stale model's log ends here.
TEST_DAYS = [STALE_DAY + number * DAY for number in range(1, 5)]


def train_until(name: str, day: datetime, seed: int, init_from: Path | None = None) -> Path:
    """Trains on the log before this day, from scratch or from a run. Returns the run's folder."""
    folder = Path(_WORKDIR.value, f"{name}-{day:%m%d}-{seed}")
    options = DEFAULT_SPLIT | {"data.path": _PATH.value, "data.end": day.isoformat(), "seed": seed}
    if init_from:
        options |= {"train.init_from": str(init_from)}
    train_and_evaluate(load_config(f"kuairand.py:{_RECIPE.value}", options), folder)
    return folder


def score_day(runs: list[Path], log: pa.Table, day: datetime) -> Predictions:
    """Returns the runs' scores of one day's rows. Even a stale model reads current histories."""
    start_ms = int(day.timestamp() * 1000)
    end_ms = int((day + DAY).timestamp() * 1000)
    rows = log.filter((pc.field("time_ms") >= start_ms) & (pc.field("time_ms") < end_ms))
    scores = np.stack([load_run(run).score(rows, history=log) for run in runs])
    return Predictions(rows["is_click"].to_numpy(), rows["user_id"].to_numpy(), scores)


def mean_examples(runs: list[Path]) -> float:
    """Returns the mean number of examples that the runs trained on, with their refits."""
    all_metrics = [read_json(run / "metrics.json") for run in runs]
    return mean(metrics["examples"] + metrics["refit"]["examples"] for metrics in all_metrics)


def main(_: list[str]) -> None:
    """Prints each day's AUCs, and the updated model's gain over the other two."""
    files = sorted(Path(_PATH.value).rglob("log_standard_*.csv"))
    log = pa.concat_tables(map(pyarrow.csv.read_csv, files))
    seeds = range(_SEEDS.value)
    stale = [train_until("stale", STALE_DAY, seed) for seed in seeds]
    updated = stale  # The first update starts from the stale model.

    predictions: dict[str, list[Predictions]] = {"Stale": [], "Updated": [], "Retrained": []}
    rows = []
    for day in TEST_DAYS:
        updated = [train_until("updated", day, seed, init_from=updated[seed]) for seed in seeds]
        retrained = [train_until("retrained", day, seed) for seed in seeds]
        row = {"Day": f"{day:%Y-%m-%d}"}
        for name, runs in (("Stale", stale), ("Updated", updated), ("Retrained", retrained)):
            day_predictions = score_day(runs, log, day)
            predictions[name].append(day_predictions)
            row[name] = f"{day_predictions.auc:.4f}"
        share = mean_examples(updated) / mean_examples(retrained)
        row["Update's share of the examples"] = f"{share:.1%}"
        rows.append(row)

    print(markdown(rows))
    for other in ("Stale", "Retrained"):
        gain = auc_gain(predictions["Updated"], predictions[other])
        print(f"Updated less {other.lower()}: {with_interval(gain)}")


if __name__ == "__main__":
    app.run(main)
