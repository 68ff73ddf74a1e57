"""A stale model, a daily update and a daily retraining, on the last four days of KuaiRand.

python -m experiments.checks.updating --path=kuairand-pure --workdir=runs/updating

Each run delivers a model from the log before a test day, and that model scores the day. An update
starts from the previous day's, and has no further flag.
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
from experiments.checks.predictions import Predictions, gain

_PATH = flags.DEFINE_string("path", None, "KuaiRand-Pure.", required=True)
_WORKDIR = flags.DEFINE_string("workdir", None, "Finished runs in it are kept.", required=True)
_RECIPE = flags.DEFINE_string("recipe", "", "Of configs/kuairand.py.")
_SEEDS = flags.DEFINE_integer("seeds", 3, "At least 2.")

AS_OWN_LOG = {"train.refit": True, "data.split.valid_start": "", "data.split.test_start": ""}
DAY = timedelta(days=1)
FIRST, *LATER = (datetime.fromisoformat("2022-05-04T00:00+08:00") + n * DAY for n in range(5))


def trained(name: str, day: datetime, seed: int, earlier: Path | None = None) -> Path:
    folder = Path(_WORKDIR.value, f"{name}-{day:%m%d}-{seed}")
    options = AS_OWN_LOG | {"data.path": _PATH.value, "data.end": day.isoformat(), "seed": seed}
    if earlier:
        options |= {"train.init_from": str(earlier)}
    train_and_evaluate(load_config(f"kuairand.py:{_RECIPE.value}", options), folder)
    return folder


def scored(runs: list[Path], log: pa.Table, day: datetime) -> Predictions:
    """Histories are current, whatever the model's age."""
    start, end = (int(time.timestamp() * 1000) for time in (day, day + DAY))
    rows = log.filter((pc.field("time_ms") >= start) & (pc.field("time_ms") < end))
    scores = np.stack([load_run(run).score(rows, history=log) for run in runs])
    return Predictions(rows["is_click"].to_numpy(), rows["user_id"].to_numpy(), scores)


def examples(runs: list[Path]) -> float:
    metrics = [read_json(run / "metrics.json") for run in runs]
    return mean(own["examples"] + own["refit"]["examples"] for own in metrics)


def main(_: list[str]) -> None:
    files = sorted(Path(_PATH.value).rglob("log_standard_*.csv"))
    log = pa.concat_tables(map(pyarrow.csv.read_csv, files))
    seeds, rows = range(_SEEDS.value), []
    stale = updated = [trained("stale", FIRST, seed) for seed in seeds]
    days: dict[str, list[Predictions]] = {"Stale": [], "Updated": [], "Retrained": []}
    for day in LATER:
        updated = [trained("updated", day, seed, run) for seed, run in enumerate(updated)]
        retrained = [trained("retrained", day, seed) for seed in seeds]
        for own, runs in zip(days.values(), (stale, updated, retrained), strict=True):
            own.append(scored(runs, log, day))
        rows.append(
            {"Day": f"{day:%Y-%m-%d}"}
            | {name: f"{own[-1].auc:.4f}" for name, own in days.items()}
            | {"Update's share of the examples": f"{examples(updated) / examples(retrained):.1%}"}
        )
    print(markdown(rows))
    for other in ("Stale", "Retrained"):
        print(f"Updated less {other.lower()}: {with_interval(gain(days['Updated'], days[other]))}")


if __name__ == "__main__":
    app.run(main)
