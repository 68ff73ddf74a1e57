"""What requests and live counts add to the time of preparing a log and of `rank`.

python -m experiments.checks.counts_cost [--millions=100] [--scratch=DIR]
"""

import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
from absl import app, flags

from bst_jax import load_config, load_run, train_and_evaluate
from experiments.checks.size import measure

# As in `size`, but ten rows make a request.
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
from bst_jax import load_config, load_dataset
load_dataset(load_config("configs/log.py:timeline", ast.literal_eval(sys.argv[1])))
"""
SIDES = {"without": {"data.columns.request": "", "data.live_counts": False}, "with": {}}
_RANKED_EVENTS, _ROUNDS, _CALLS = 200_000, 15, 20


def time_rank(folder: Path, log: Path) -> None:
    """For the moment after the log, as a service asks. The two models alternate."""
    models, rng = [], np.random.default_rng(0)
    for name, keys in SIDES.items():
        brief = {"data.path": str(log), "train.max_steps": 16, "train.refit": False}
        brief |= {"data.cache_dir": str(folder / "cache"), "train.evaluate_test": False}
        train_and_evaluate(load_config("configs/log.py:timeline", brief | keys), folder / name)
        models.append(load_run(folder / name))
    for candidates in (100, 1000):
        seconds = np.zeros((1 + _ROUNDS, len(models)))  # The first round compiles.
        for place in np.ndindex(seconds.shape):
            requests = rng.integers(_RANKED_EVENTS // 25, size=(_CALLS, candidates)).tolist()
            started = time.perf_counter()
            for user, items in enumerate(requests):
                models[place[1]].rank(items, user=user, time=1_700_777_700)
            seconds[place] = (time.perf_counter() - started) / _CALLS
        ratios, (without, with_counts) = seconds[1:, 1] / seconds[1:, 0], np.median(seconds[1:], 0)
        print(
            f"rank, {candidates} items: {1e3 * with_counts:.2f} ms against {1e3 * without:.2f}, "
            f"a ratio of {np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})"
        )


def main(_: list[str]) -> None:
    with tempfile.TemporaryDirectory(dir=flags.FLAGS.scratch) as scratch:
        folder, log, seconds = Path(scratch), Path(scratch, "log.csv"), []
        measure("", folder, "-c", GENERATE, log, _RANKED_EVENTS)
        time_rank(folder, log)
        measure("", folder, "-c", GENERATE, log, round(flags.FLAGS.millions * 1e6))
        print("| Work | Seconds | Peak GB |\n| --- | --- | --- |")
        for name, keys in SIDES.items():
            shutil.rmtree(folder / "cache")
            config = {"data.path": str(log)} | keys
            seconds.append(measure(f"Preparing, {name}", folder, "-c", PREPARE, config))
        print(f"Preparing takes {seconds[1] / seconds[0]:.2f} times as long.")


if __name__ == "__main__":
    app.run(main)
