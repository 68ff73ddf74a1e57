"""This command times the three uses of learning on Globo, against an earlier commit.

    python -m experiments.speed.learning --path=globo [--commit=6f5a20e]

Both sides train `log.py:timeline` for one epoch on the log's first days, with their refit. Each
then updates that run by the next hour, and that update by the hour after. A loaded model of this
checkout learns the same hours with `learn`. Each side keeps one cache throughout, as a user would.
"""

import compileall
import sys
import tempfile
import time
from datetime import datetime, timedelta
from pathlib import Path

import pyarrow.compute as pc
import pyarrow.parquet as pq
from absl import app, flags

from bst_jax.reports import text_tables
from experiments.speed.checkouts import ROOT, run_python, unpack_commit

_PATH = flags.DEFINE_string("path", None, "The folder of Globo's sampled requests.", required=True)
_COMMIT = flags.DEFINE_string("commit", "6f5a20e", "The commit to compare this checkout with.")

FIRST_HOUR = datetime(2017, 10, 4, 18)
HOURS = 2
_FILES = {"path": "impressions.parquet", "behaviour_path": "other_clicks.parquet"}

# It prints the seconds of `learn` for each hour's folder.
_LEARN_SCRIPT = """
import sys, time
from bst_jax import load_run

model = load_run(sys.argv[1])
for folder in sys.argv[2:]:
    model.observe(f"{folder}/other_clicks.parquet")
    model.observe(f"{folder}/impressions.parquet")
    start_time = time.perf_counter()
    model.learn()
    print(time.perf_counter() - start_time)
"""


def cut_log(folder: Path) -> list[Path]:
    """Writes the log's first days, and then each hour, to a subfolder each. Returns those."""
    edges = [datetime.min, *(FIRST_HOUR + timedelta(hours=hour) for hour in range(HOURS + 1))]
    parts = [folder / f"part{number}" for number in range(HOURS + 1)]
    times = pc.field("timestamp")
    for name in _FILES.values():
        table = pq.read_table(Path(_PATH.value, name))
        for part, start, stop in zip(parts, edges, edges[1:], strict=False):
            part.mkdir(exist_ok=True)
            pq.write_table(table.filter((times >= start) & (times < stop)), part / name)
    return parts


def command_seconds(checkout: Path, folder: Path, parts: list[Path]) -> list[float]:
    """Returns the seconds of the first run and of each update, from the command to its report."""
    seconds = []
    for number, part in enumerate(parts):
        command = ["-m", "bst_jax.main", "--config=configs/log.py:timeline"]
        command += [f"--config.data.{key}={part / name}" for key, name in _FILES.items()]
        command += ["--config.train.num_epochs=1", f"--workdir={folder / str(number)}"]
        if number:
            command.append(f"--config.train.init_from={folder / str(number - 1)}")
        start_time = time.perf_counter()
        run_python(checkout, folder / "cache", *command)
        seconds.append(time.perf_counter() - start_time)
        print(f"{checkout.name}, {part.name}: {seconds[-1]:.1f} s", file=sys.stderr)
    return seconds


def table_row(title: str, ours: float, earlier: float) -> dict[str, str]:
    """Returns a row of the table, from both sides' seconds."""
    seconds = {"Ours": f"{ours:.1f}", _COMMIT.value: f"{earlier:.1f}"}
    return {"Work, in seconds": title, **seconds, "Times as fast": f"{earlier / ours:.1f}"}


def main(_: list[str]) -> None:
    """Times both sides, and prints the table."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        earlier_checkout = unpack_commit(_COMMIT.value, folder)
        for checkout in (ROOT, earlier_checkout):
            compileall.compile_dir(checkout / "bst_jax", quiet=1)
        parts = cut_log(folder)
        ours = command_seconds(ROOT, folder / "ours", parts)
        earlier = command_seconds(earlier_checkout, folder / "theirs", parts)
        arguments = ("-c", _LEARN_SCRIPT, folder / "ours/0", *parts[1:])
        learning = run_python(ROOT, folder / "ours/cache", *arguments).split()

    table = [table_row("One epoch, with the refit", ours[0], earlier[0])]
    for hour in range(1, HOURS + 1):
        table.append(table_row(f"An update by hour {hour}", ours[hour], earlier[hour]))
    for hour, seconds in enumerate(learning, 1):
        table.append(table_row(f"`learn` on hour {hour}", float(seconds), earlier[hour]))
    print(text_tables.markdown(table))


if __name__ == "__main__":
    app.run(main)
