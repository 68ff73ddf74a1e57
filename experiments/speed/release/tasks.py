"""This module says how each kind of work is timed.

Each public function is a generator of figures. A command is timed from its start to its exit. Most
run only once, since the whole table would otherwise take an hour.
"""

import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from experiments.speed.release.logs import Files
from experiments.speed.release.results import Figures
from experiments.speed.release.sides import Figure, Side

# The speed of a trained model does not depend on its weights, so a few steps are enough.
BRIEF_TRAINING = {"train.max_steps": 32, "train.refit": False, "train.evaluate_test": False}
# Only a next-item model needs its ranking of the catalogue to be measured.
BRIEF_UNRANKED = BRIEF_TRAINING | {"train.ranking_k": ()}
_MAX_PROCESS_ROUNDS = 2  # for work that takes a new process each time


@dataclass(frozen=True)
class Job:
    """A `Job` is what a task gets: a side, a log and a model."""

    side: Side
    rounds: int
    name: str  # Jobs of one name share their trained run.
    files: Files
    recipe: str
    keys: dict[str, Any]  # the config keys, beside those of the log

    @property
    def config(self) -> str:
        """This is the config's file with its recipe."""
        return f"configs/log.py:{self.recipe}"

    @property
    def run(self) -> Path:
        """This is the folder of the shared run, which is trained on the log's older events."""
        return self.side.folder / self.name / "run"

    @property
    def cache(self) -> Path:
        """This is the cache of the shared run, and of all that is done with it."""
        return self.run.with_name("cache")

    def flags(self, keys: dict[str, Any]) -> dict[str, Any]:
        """Returns the flags that set the job's config keys, and these."""
        return {f"config.{key}": value for key, value in (self.keys | keys).items()}


def training_loop(job: Job, rows: int) -> Figures:
    """Times the training loop, in rounds of this many rows."""
    keys = job.files.whole | job.keys
    cache = job.side.folder / "stores"
    yield from job.side.probe(
        "training", cache, config_name=job.config, keys=keys, rows=rows, rounds=job.rounds
    )


def small_run(job: Job) -> Figures:
    """Times a whole run with the default settings."""
    flags = {"config": job.config} | job.flags(job.files.whole)
    for _ in range(min(job.rounds, _MAX_PROCESS_ROUNDS)):
        yield Figure("A whole run, with empty caches", _cold_seconds(job.side, "main", flags), "s")


def quick_sweep(side: Side) -> Figures:
    """Times the sweep `depth.py:quick`."""
    flags = {"config": "experiments/depth.py:quick", "workers": 2}
    title = "depth.py:quick with two workers and empty caches"
    yield Figure(title, _cold_seconds(side, "sweep", flags), "s")


def base_run(side: Side) -> Figures:
    """Times the run that the README starts with."""
    seconds = _cold_seconds(side, "main", {"config": "configs/base.py"})
    yield Figure("A whole run of base.py, with empty caches", seconds, "s")


def train(job: Job) -> Figures:
    """Times the training of the shared run. It must come before the tasks that use that run."""
    yield Figure("The command to train, with empty caches", _train_shared_run(job), "s")


def sweep(job: Job) -> Figures:
    """Times a sweep of two brief trials."""
    _require_run(job)
    flags = {"config": "experiments/seeds.py", "config.base": job.config, "config.seeds": "0,1"}
    flags |= job.flags(job.files.old | BRIEF_UNRANKED | {"train.evaluate_test": True})
    seconds = job.side.command_seconds("sweep", job.cache, workdir=job.side.new_folder(), **flags)
    yield Figure("The command to sweep two brief trials", seconds, "s")


def update(job: Job) -> Figures:
    """Times an update of the shared run by the log's latest events."""
    _require_run(job)
    flags = job.flags(job.files.new | {"train.init_from": job.run})
    workdir = job.side.new_folder()
    seconds = job.side.command_seconds(
        "main", job.cache, config=job.config, workdir=workdir, **flags
    )
    yield Figure("The command to update by the latest events", seconds, "s")


def predict(job: Job) -> Figures:
    """Times the command that scores a file."""
    seconds = _seconds_with_run(job, "predict", "scores.parquet", input=job.files.table)
    yield Figure("The command to predict", seconds, "s")


def recommend(job: Job) -> Figures:
    """Times the command that writes every user's list."""
    seconds = _seconds_with_run(job, "recommend", "recommended.parquet")
    yield Figure("The command to recommend to every user", seconds, "s")


def similar(job: Job) -> Figures:
    """Times the command that writes every item's similar items."""
    seconds = _seconds_with_run(job, "similar", "similar.parquet")
    yield Figure("The command to find similar items", seconds, "s")


def export(job: Job, export_format: str) -> Figures:
    """Times an export. That of ONNX is then given requests."""
    seconds = _seconds_with_run(job, "export", export_format, format=export_format)
    yield Figure(f"The command to export as {export_format}", seconds, "s")
    if export_format == "onnx":
        yield from job.side.probe(
            "onnx_requests",
            job.cache,
            model=job.run.with_name(export_format) / "model.onnx",
            old=job.files.old,
            new=job.files.new,
            rounds=job.rounds,
        )


def first_rank(job: Job) -> Figures:
    """Times a new process until its first `rank` has returned, with three states of the cache."""
    _require_run(job)

    def measure(state: str, cache: Path) -> Figure:
        arguments = {"run": job.run, "table": job.files.table, "start_time": time.time()}
        (figure,) = job.side.probe("first_rank", cache, **arguments)
        return figure._replace(title=f"{figure.title}, {state}")

    for _ in range(min(job.rounds, _MAX_PROCESS_ROUNDS)):
        yield measure("with an empty cache", job.side.new_folder())
        shutil.rmtree(job.cache)
        shutil.copytree(_cache_after_training(job), job.cache)
        yield measure("with the cache that training left", job.cache)
    yield measure("with the cache of an earlier process", job.cache)


def methods(job: Job) -> Figures:
    """Times the methods of a loaded model."""
    _require_run(job)
    yield from job.side.probe(
        "methods",
        job.cache,
        run=job.run,
        table=job.files.table,
        new_events=job.files.new["data.path"],
        recommends=job.recipe == "next_item",
        learns=job.keys.get("train.refit", True),
        rounds=job.rounds,
    )


def _cold_seconds(side: Side, command: str, flags: dict[str, Any]) -> float:
    return side.command_seconds(command, side.new_folder(), workdir=side.new_folder(), **flags)


def _train_shared_run(job: Job) -> float:
    flags = job.flags(job.files.old)
    seconds = job.side.command_seconds(
        "main", job.cache, config=job.config, workdir=job.run, **flags
    )
    shutil.copytree(job.cache, _cache_after_training(job))
    return seconds


def _cache_after_training(job: Job) -> Path:
    return job.run.with_name("cache-after-training")


def _require_run(job: Job) -> None:
    if not _cache_after_training(job).exists():
        _train_shared_run(job)


def _seconds_with_run(job: Job, command: str, output_name: str, **flags: object) -> float:
    """Returns the seconds of a command that reads the shared run, and writes beside it."""
    _require_run(job)
    output = job.run.with_name(output_name)
    return job.side.command_seconds(command, job.cache, workdir=job.run, output=output, **flags)
