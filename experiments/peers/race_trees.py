r"""This command races our model against LightGBM's lambdarank, from the file to the same AUC.

    python -m experiments.peers.race_trees --config=configs/trivago.py:timeline \
        --path=impressions.parquet --behaviour_path=actions.parquet [--live]

The goal is the trees' best request AUC on validation. Both sides start with empty caches and may
use every core of the CPU. The peer's time has the reading of the log, its features and its trees up
to the best one. It is spared its imports, the computing of its AUCs and any search for a setting.
Our time runs from the start of `bst_jax.main` to the first validation that reaches the goal.
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from dataclasses import replace

import numpy as np
from absl import app, flags

from bst_jax import Dataset, load_config, load_dataset
from experiments.peers import request_tables
from experiments.peers.co_clicks import CoClicks
from experiments.peers.known_events import KnownEvents
from experiments.peers.race import Curve, Point, best_point, use_the_cpu
from experiments.peers.tables import Table
from experiments.peers.tastes import Tastes
from experiments.peers.trees import train_trees

_CONFIG = flags.DEFINE_string("config", None, "A config with the timeline recipe.", required=True)
_PATH = flags.DEFINE_string("path", None, "A log of requests.", required=True)
_BEHAVIOUR = flags.DEFINE_string("behaviour_path", "", "The second log, if there is one.")
_LIVE = flags.DEFINE_bool("live", False, "Give the trees the further features of live_trees.py.")
_LEAVES = flags.DEFINE_integer("leaves", 31, "The size of a tree.")
_SECONDS = flags.DEFINE_float("seconds", 60, "We give up at the first validation after this time.")

_VALIDATION_LINE = re.compile(r"step \d+/\d+: validation .*request AUC ([\d.]+)")
_DIGITS = 4  # of the AUC in that line


def peer_table(dataset: Dataset, setting: dict) -> Table:
    """Returns the training and validation rows in the order of time, with the trees' columns."""
    train_count = len(dataset.store.train_rows)
    rows = request_tables.rows_in_time_order(dataset)[: train_count + len(dataset.store.valid_rows)]
    table = request_tables.plain_table(dataset, rows)
    if not _LIVE.value:
        return table
    events = KnownEvents(dataset)
    live_columns = CoClicks(events, rows).columns() | Tastes(events).columns(rows)
    table = replace(table, columns=table.columns | live_columns)
    table = table.only(request_tables.best_columns(table[:train_count], setting))
    return request_tables.with_best_relative_columns(table)


def peer_curve(keys: dict[str, str], folder: str) -> Curve:
    """Goes from the file to trees that have stopped improving. It has a point for each tree."""
    start_time = time.perf_counter()
    dataset = load_dataset(load_config(_CONFIG.value, keys | {"data.cache_dir": folder}))
    if not dataset.store.schema.shows_lists or dataset.data.split.by != "time":
        raise app.UsageError("This peer needs a log of requests that is split by time.")
    print(f"The peer has read the log after {time.perf_counter() - start_time:.1f} s.", flush=True)
    setting = request_tables.SETTING | {"num_leaves": _LEAVES.value}
    table = peer_table(dataset, setting)
    print(f"It has its features after {time.perf_counter() - start_time:.1f} s.", flush=True)

    train_count = len(dataset.store.train_rows)
    valid = table[train_count:]
    curve: Curve = []

    def validate(scores: np.ndarray) -> float:
        nonlocal start_time
        seconds = time.perf_counter() - start_time
        curve.append(Point(seconds, round(valid.auc(scores), _DIGITS)))
        start_time = time.perf_counter() - seconds  # The clock stands still meanwhile.
        return curve[-1].value

    train_trees(table[:train_count], valid, setting, seed=0, validate=validate)
    return curve


def our_curve(keys: dict[str, str], folder: str, goal: float) -> Curve:
    """Runs the training command until it reaches the goal, stops improving or runs out of time."""
    keys = keys | {"data.cache_dir": f"{folder}/cache"}
    command = [sys.executable, "-m", "bst_jax.main", f"--config={_CONFIG.value}"]
    command += [f"--workdir={folder}/run", *(f"--config.{key}={keys[key]}" for key in keys)]
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}

    curve: Curve = []
    start_time = time.perf_counter()
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        assert process.stdout
        lines = []
        for line in process.stdout:
            lines.append(line)
            if match := _VALIDATION_LINE.search(line):
                curve.append(Point(time.perf_counter() - start_time, float(match[1])))
                if curve[-1].value >= goal or curve[-1].seconds > _SECONDS.value:
                    process.kill()
                    return curve
    if process.returncode or not curve:
        sys.exit("".join(lines))
    return curve


def main(_: list[str]) -> None:
    """Runs the peer and then our model, and prints when each reached the lower of their bests."""
    use_the_cpu()
    keys = {"data.path": _PATH.value, "data.behaviour_path": _BEHAVIOUR.value}
    with tempfile.TemporaryDirectory() as folder:
        theirs = peer_curve(keys, f"{folder}/peer")
        goal = best_point(theirs)
        trees = theirs.index(goal) + 1
        print(f"Its best AUC is {goal.value:.4f}, with {trees} trees after {goal.seconds:.1f} s.")
        ours = our_curve(keys, folder, goal.value)

    print("Ours:", ", ".join(f"{point.value:.4f} at {point.seconds:.1f} s" for point in ours))
    best = best_point(ours)
    if best.value >= goal.value:
        ratio = goal.seconds / best.seconds
        print(f"We reach it after {best.seconds:.1f} s, which is {ratio:.2f} times as fast.")
    else:
        passing = next(point for point in theirs if point.value >= best.value)
        print(
            f"We have not reached it. Our best is {best.value:.4f} after {best.seconds:.1f} s, "
            f"which the peer has after {passing.seconds:.1f} s."
        )


if __name__ == "__main__":
    app.run(main)
