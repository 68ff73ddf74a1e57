"""This check measures what requests and live counts add to the time of `rank` and of preparing.

    python -m experiments.checks.counts_cost [--millions=100] [--scratch=DIR]

It runs the timeline model on a generated log twice. One side reads the log's requests and keeps
live counts, and the other does neither. size.py defines the two flags.
"""

import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
from absl import app, flags

from bst_jax import TrainedModel, load_config, load_run, train_and_evaluate
from experiments.checks.size import TABLE_HEADER, measure

# This writes a log like that of size.py, in which every ten rows make a request.
GENERATE = """
import duckdb, sys
events = int(sys.argv[2])
duckdb.sql(f'''
    SELECT i % {events // 10} AS request_id, hash(request_id, 'user') % {events // 100} AS user_id,
        hash(i, 'item') % {events // 25} AS item_id, hash(item_id) % 10000 AS category,
        1700000000 + hash(request_id, 'time') % 777600 AS timestamp,
        (hash(i, 'label') % 10 = 0)::INT AS label
    FROM range({events}) AS events(i)''').write_csv(sys.argv[1])
"""
PREPARE = """
import ast, sys
from bst_jax import TrainedModel, load_config, load_dataset
load_dataset(load_config("configs/log.py:timeline", ast.literal_eval(sys.argv[1])))
"""
SIDES = {"without": {"data.columns.request": "", "data.live_counts": False}, "with": {}}
_RANKING_LOG_EVENTS = 200_000
_AFTER_THE_LOG = 1_700_777_700  # A service asks about a time after the log's end.
_ROUNDS = 15
_CALLS_PER_ROUND = 20


def train_briefly(folder: Path, log: Path, side: str) -> TrainedModel:
    """Returns one side's model after a few steps."""
    keys = {
        "data.path": str(log),
        "data.cache_dir": str(folder / "cache"),
        "train.max_steps": 16,
        "train.refit": False,
        "train.evaluate_test": False,
    }
    train_and_evaluate(load_config("configs/log.py:timeline", keys | SIDES[side]), folder / side)
    return load_run(folder / side)


def seconds_per_call(model: TrainedModel, candidates: int, rng: np.random.Generator) -> float:
    """Returns the mean time of `rank` over one round of random requests."""
    item_count = _RANKING_LOG_EVENTS // 25
    requests = rng.integers(item_count, size=(_CALLS_PER_ROUND, candidates)).tolist()
    start_time = time.perf_counter()
    for user, items in enumerate(requests):
        model.rank(items, user=user, time=_AFTER_THE_LOG)
    return (time.perf_counter() - start_time) / _CALLS_PER_ROUND


def time_ranking(folder: Path, log: Path) -> None:
    """Prints both sides' time for `rank`. Their models take turns."""
    models = {side: train_briefly(folder, log, side) for side in SIDES}
    rng = np.random.default_rng(0)
    for candidates in (100, 1000):
        seconds: dict[str, list[float]] = {side: [] for side in SIDES}
        for _ in range(1 + _ROUNDS):
            for side, model in models.items():
                seconds[side].append(seconds_per_call(model, candidates, rng))

        # The first round compiles, so it is left out.
        with_ms = 1e3 * np.array(seconds["with"][1:])
        without_ms = 1e3 * np.array(seconds["without"][1:])
        ratios = with_ms / without_ms
        print(
            f"rank, {candidates} items: "
            f"{np.median(with_ms):.2f} ms against {np.median(without_ms):.2f}, "
            f"a ratio of {np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})"
        )


def time_preparing(folder: Path, log: Path) -> None:
    """Prints both sides' time and peak memory for preparing the log, each from an empty cache."""
    print(TABLE_HEADER)
    seconds = {}
    for side, side_keys in SIDES.items():
        shutil.rmtree(folder / "cache")
        keys = {"data.path": str(log)} | side_keys
        seconds[side] = measure(f"Preparing, {side}", folder, "-c", PREPARE, keys)
    print(f"Preparing takes {seconds['with'] / seconds['without']:.2f} times as long.")


def main(_: list[str]) -> None:
    """Times `rank` on a small log, and preparing on a large one."""
    with tempfile.TemporaryDirectory(dir=flags.FLAGS.scratch) as scratch:
        folder = Path(scratch)
        log = folder / "log.csv"
        measure("", folder, "-c", GENERATE, log, _RANKING_LOG_EVENTS)
        time_ranking(folder, log)
        measure("", folder, "-c", GENERATE, log, round(flags.FLAGS.millions * 1e6))
        time_preparing(folder, log)


if __name__ == "__main__":
    app.run(main)
