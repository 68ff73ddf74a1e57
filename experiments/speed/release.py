"""This command times this checkout against an earlier commit, to show whether anything got slower.

    python -m experiments.speed.release [--commit=6f5a20e] [--only=PATTERN]

The two sides take turns, and each measurement has a fresh process. The last column is above 1 where
this checkout is the faster. The commit must be 6f5a20e or a later one.
"""

import compileall
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pyarrow.csv
from absl import app, flags

from bst_jax.data.layouts.shop import simulate
from bst_jax.reports import text_tables
from experiments.speed.checkouts import ROOT, run_python, unpack_commit
from experiments.speed.workload import generated_baskets, generated_log, spread

_COMMIT = flags.DEFINE_string("commit", "6f5a20e", "The commit to compare this checkout with.")
_ROUNDS = flags.DEFINE_integer("rounds", 5, "The number of measurements of each side.")
_ONLY = flags.DEFINE_string("only", "", "Run only the rows whose title matches this pattern.")

# A recipe may differ between commits, so both sides are given the keys that shape a batch.
_BASKET_KEYS = {
    "train.batch_size": 1024,
    "train.batch_windows": 32,
    "model.era_dim": 0,
    "model.num_blocks": 2,
    "model.event_reach": 8,
}

# The two scripts below run in each side's checkout, so they may use only names that both sides
# have. Each prints a rate as its last line.

# This one gathers batches as the training loop does, but has no device to wait for.
_GATHER_SCRIPT = """
import ast, sys, time
from bst_jax import build_model, load_config, load_dataset
from bst_jax.training.feed import Feed, Gatherer

STEPS = 16  # in one dispatch
config = load_config(sys.argv[1], ast.literal_eval(sys.argv[2]))
dispatch_count = int(sys.argv[3])
dataset = load_dataset(config)
stream = dataset.stream
tables = build_model(config, dataset).tables

# Only whole dispatches are gathered, so the steps that are left at an epoch's end are skipped.
dispatches = []
for number in range(dispatch_count):
    epoch, index = divmod(number, stream.steps_per_epoch // STEPS)
    start = epoch * stream.steps_per_epoch + index * STEPS
    dispatches.append(range(start, start + STEPS))

def gather(dispatches):
    feed = Feed(Gatherer(stream, tables, slice(None), STEPS), lambda step: iter(dispatches))
    for _ in dispatches:
        feed.next(0, lambda: True)

gather(dispatches[:2])  # This warms up.
start_time = time.perf_counter()
gather(dispatches)
print(dispatch_count * STEPS * stream.rows_per_step / (time.perf_counter() - start_time))
"""

# This one times a `Work` of the benchmark against the peer, with the checkout's ours.py.
_WORK_SCRIPT = """
import ast, sys, time
from pathlib import Path
from bst_jax.training.compilation import cache_compilations
from experiments.speed.ours import our_side
from experiments.speed.workload import Work

folder = Path(sys.argv[2])
cache_compilations(folder / "compiled")
runner = our_side(Work("", **ast.literal_eval(sys.argv[1])), folder)

def rate(min_seconds):
    start_time = time.perf_counter()
    examples = 0
    while not examples or time.perf_counter() - start_time < min_seconds:
        examples += runner.advance()
    runner.wait()
    return examples / (time.perf_counter() - start_time)

rate(0)  # This compiles.
print(rate(3))
"""


class Row(NamedTuple):
    """A `Row` is one thing that both sides are timed on."""

    title: str
    measure: Callable[[Path], float]  # It takes a checkout's folder, and returns one measurement.
    is_duration: bool = False  # The measurement is in seconds. Otherwise it is a rate.


def gathering_rate(recipe: str, log: Path, keys: dict, dispatches: int, checkout: Path) -> float:
    """Returns the examples per second that the host puts into batches, without any training."""
    arguments = (f"configs/log.py:{recipe}", keys | {"data.path": str(log)}, dispatches)
    output = run_python(checkout, log.parent / "cache", "-c", _GATHER_SCRIPT, *arguments)
    return float(output.splitlines()[-1])


def work_rate(work_fields: dict, folder: Path, checkout: Path) -> float:
    """Returns the examples per second of the `Work` that has these fields."""
    output = run_python(checkout, folder / "cache", "-c", _WORK_SCRIPT, work_fields, folder)
    return float(output.splitlines()[-1])


def command_seconds(arguments: list[str], checkout: Path) -> float:
    """Returns the time of a whole run, from the command to its report, with empty caches."""
    with tempfile.TemporaryDirectory() as folder:
        command = ["-m", "bst_jax.main", f"--workdir={folder}/run", *arguments]
        start_time = time.perf_counter()
        run_python(checkout, Path(folder, "cache"), *command)
        return time.perf_counter() - start_time


def write_small_log(path: Path) -> None:
    """Writes 20,000 events of the simulated shop to a CSV file."""
    events, _, items = simulate(users=500, events_per_user=40, seed=0)
    events = events.join(items.select(["item_id", "category"]), "item_id")
    pyarrow.csv.write_csv(events.sort_by("timestamp"), path)


def all_rows(folder: Path) -> list[Row]:
    """Returns the rows of the table, and writes the logs that they read into `folder`."""
    small_log = folder / "small.csv"
    write_small_log(small_log)
    small_run = ["--config=configs/log.py:timeline", f"--config.data.path={small_log}"]
    log = generated_log(folder, items=4000, users=10_000)
    baskets = generated_baskets(folder)

    def work_row(title: str, **work_fields: object) -> Row:
        return Row(title, partial(work_rate, work_fields, folder))

    def command_row(title: str, arguments: list[str]) -> Row:
        return Row(title, partial(command_seconds, arguments), is_duration=True)

    timeline = {"recipe": "timeline", "blocks": 2, "history": 200}
    return [
        *(work_row(f"Training paper, {blocks} block(s)", blocks=blocks) for blocks in (1, 2, 3)),
        work_row("Training timeline, 2 block(s)", **timeline),
        work_row("Scoring paper, candidates/s", scoring=True),
        work_row("Ranking timeline, candidates/s", scoring=True, **timeline),
        work_row("Ranking 100 items, requests/s", recipe="", call="rank_user"),
        Row("The host's examples/s, paper", partial(gathering_rate, "paper", log, {}, 400)),
        Row(
            "The host's baskets/s", partial(gathering_rate, "next_item", baskets, _BASKET_KEYS, 12)
        ),
        command_row("base.py, seconds", ["--config=configs/base.py"]),
        command_row("log.py:timeline on 20,000 rows, seconds", small_run),
    ]


def compare(row: Row, earlier_checkout: Path) -> dict[str, str]:
    """Measures the two sides in turns, and returns the row's cells."""
    our_values = []
    earlier_values = []
    speedups = []
    for _ in range(_ROUNDS.value):
        ours = row.measure(ROOT)
        earlier = row.measure(earlier_checkout)
        our_values.append(ours)
        earlier_values.append(earlier)
        speedups.append(earlier / ours if row.is_duration else ours / earlier)

    style = ".1f" if row.is_duration else ",.0f"
    return {
        "Work": row.title,
        "Ours": format(statistics.median(our_values), style),
        _COMMIT.value: format(statistics.median(earlier_values), style),
        "Times as fast": spread(speedups, ".2f"),
    }


def main(_: list[str]) -> None:
    """Times the rows that `--only` picks, and prints the table."""
    with tempfile.TemporaryDirectory() as scratch:
        earlier_checkout = unpack_commit(_COMMIT.value, Path(scratch))
        # An installation compiles the byte code, so neither side is timed doing that.
        for checkout in (ROOT, earlier_checkout):
            compileall.compile_dir(checkout / "bst_jax", quiet=1)
        rows = [row for row in all_rows(Path(scratch)) if re.search(_ONLY.value, row.title)]
        table = [compare(row, earlier_checkout) for row in rows]
    print(text_tables.markdown(table))


if __name__ == "__main__":
    app.run(main)
