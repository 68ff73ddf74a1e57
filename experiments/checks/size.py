"""This check measures time and peak memory on large generated logs.

    python -m experiments.checks.size [--millions=100] [--scratch=DIR]

It first times the way from a file to the first training step, beside a bare sort of the same file.
It then measures whole runs, to show how their memory depends on the log's length. Each measurement
has a separate process. The largest log has twice the events that `--millions` gives.

It needs Linux, and 50 GB of disk by default. Other checks use its `measure` and its flags.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from absl import app, flags

_MILLIONS = flags.DEFINE_float("millions", 100, "The events of the timed log, in millions.")
_SCRATCH = flags.DEFINE_string("scratch", None, "Where the logs go. Default: the temporary folder.")

# This writes a log with as many columns as Taobao's, in no order. It has a user for every 100 of
# `base_events`, and an item for every 25.
GENERATE = """
import duckdb, sys
events, base_events = map(int, sys.argv[2:])
duckdb.sql(f'''
    SELECT hash(i, 'user') % {base_events // 100} AS user_id,
        hash(i, 'item') % {base_events // 25} AS item_id, hash(item_id) % 10000 AS category,
        1700000000 + hash(i, 'time') % 777600 AS timestamp,
        (hash(i, 'label') % 10 = 0)::INT AS label
    FROM range({events}) AS events(i)''').write_csv(sys.argv[1])
"""
# This prepares a log, and runs one training step.
FIRST_STEP = """
import sys
from bst_jax import load_config, load_dataset
from bst_jax.runs.building import build_trainer
config = load_config("configs/log.py", {"data.path": sys.argv[1]})
trainer = build_trainer(config, load_dataset(config))
_, outcome = trainer.train(trainer.start()[0], trainer.inputs(range(1)))
outcome.metrics["loss"].block_until_ready()
"""
# This only reads and sorts a log, under our memory limit. Any preparation has to do that much.
BARE_SORT = """
import sys
from pathlib import Path
from bst_jax.data.reading import sql
with sql.connect(Path(sys.argv[1]).parent) as db:
    rows = db.read_csv(sys.argv[1]).order("user_id, timestamp")
    sum(len(batch) for batch in rows.to_arrow_reader())
"""

TABLE_HEADER = "| Work | Seconds | Peak GB |\n| --- | --- | --- |"


def measure(title: str, folder: Path, *arguments: object) -> float:
    """Runs Python in a new process, prints its time and peak memory, and returns the seconds.

    Args:
        title: The first cell of the printed row. If it is empty, nothing is printed.
        folder: It gets the process's cache and output.
        *arguments: The arguments of `python`.
    """
    start_time = time.perf_counter()
    command = [sys.executable, *map(str, arguments)]
    environment = os.environ | {"BST_JAX_CACHE": str(folder / "cache")}
    peak_bytes = 0
    with (folder / "output.txt").open("w") as output:
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
        while process.poll() is None:
            peak_bytes = max(peak_bytes, _resident_bytes(process.pid))
            time.sleep(0.02)
    if process.returncode:
        sys.exit((folder / "output.txt").read_text())

    seconds = time.perf_counter() - start_time
    if title:
        print(f"| {title} | {seconds:.0f} | {peak_bytes / 1e9:.1f} |", flush=True)
    return seconds


def _resident_bytes(pid: int) -> int:
    """Returns a process's memory, less its mapped files, which the system can drop at any time."""
    status = Path(f"/proc/{pid}/status").read_text()
    kibibytes = re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", status)
    return 1024 * sum(map(int, kibibytes))


def generate_log(log: Path, scale: float, id_scale: float) -> str:
    """Writes a new log, deletes the cache and the run of the last one, and returns its title.

    Args:
        log: The file to write.
        scale: The number of its events, as a multiple of `--millions`.
        id_scale: It has the users and the items of a log of this scale.
    """
    for name in ("cache", "run"):
        shutil.rmtree(log.parent / name, ignore_errors=True)
    events = round(_MILLIONS.value * scale * 1e6)
    base_events = round(_MILLIONS.value * id_scale * 1e6)
    measure("", log.parent, "-c", GENERATE, log, events, base_events)
    return f"{_MILLIONS.value * scale:g} million events"


def measure_preparation(log: Path) -> None:
    """Times the way to the first step for a tenth of the log, for all of it, and from the cache."""
    folder = log.parent
    for scale in (0.1, 1):
        size = generate_log(log, scale, id_scale=scale)
        seconds = measure(f"{size}, file to first step", folder, "-c", FIRST_STEP, log)
    measure("The same log again", folder, "-c", FIRST_STEP, log)
    title = "The same file, only read and sorted by DuckDB"
    sort_seconds = measure(title, folder, "-c", BARE_SORT, log)
    print(f"File to first step took {seconds / sort_seconds:.2f} times as long as the bare sort.")


def measure_whole_runs(log: Path) -> None:
    """Measures a short run, and then the same with ten times the history or the events."""
    folder = log.parent
    for scale, max_history in ((0.2, 20), (0.2, 200), (2, 20)):
        # The larger log has the same users and items, so that only its rows can take more memory.
        size = generate_log(log, scale, id_scale=0.2)
        command = [
            *("-m", "bst_jax.main"),
            "--config=configs/log.py",
            f"--workdir={folder}/run",
            f"--config.data.path={log}",
            f"--config.data.max_history={max_history}",
            "--config.data.split.period=1",
            "--config.train.max_steps=200",
            "--config.train.refit=False",
        ]
        measure(f"{size}, a whole run of 200 steps, histories of {max_history}", folder, *command)


def main(_: list[str]) -> None:
    """Prints the table, a row at a time."""
    print(TABLE_HEADER)
    with tempfile.TemporaryDirectory(dir=_SCRATCH.value) as scratch:
        log = Path(scratch, "log.csv")
        measure_preparation(log)
        measure_whole_runs(log)


if __name__ == "__main__":
    app.run(main)
