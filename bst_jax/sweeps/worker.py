"""This module holds the loop of one worker process, which trains a sweep's pending trials.

Workers do not talk to each other. They share only the sweep's folder, and a worker locks a trial's
folder while it trains there.

A trial is one run of the sweep. A task is to train a trial to its end, or to the end of a round of
tuning (see `halving.py`). A shard is the share of the trials that one command's workers train.
"""

import logging
import sys
import time
import traceback
from pathlib import Path
from typing import NamedTuple

from bst_jax.config.experiments import Experiment
from bst_jax.core import files
from bst_jax.core.errors import UserError
from bst_jax.evaluation.metrics import best_validation, metric_value, resolve_auto, title
from bst_jax.runs.staging import FolderInUse, locked
from bst_jax.runs.train import train_until
from bst_jax.sweeps.planning import Planner
from bst_jax.sweeps.shards import Shard, all_tuning_tasks
from bst_jax.sweeps.trials import Setting, Task, all_trials
from bst_jax.training.compilation import reusing_steps

POLL_SECONDS = 1


class Worker(NamedTuple):
    """A `Worker` is one of a command's processes."""

    number: int = 0
    workers: int = 1

    def in_order(self, tasks: list[Task], settings: list[Setting]) -> list[Task]:
        """Returns the tasks in the order in which this worker tries them.

        A setting's trials share their compiled steps. So the settings are dealt to the workers in
        turn, and each does its own first. It then helps the others, from the end of their lists.
        """
        own_folders = {trial.folder for trial in all_trials(settings[self.number :: self.workers])}
        own_tasks = [task for task in tasks if task.trial.folder in own_folders]
        other_tasks = [task for task in tasks if task.trial.folder not in own_folders]
        return own_tasks + other_tasks[::-1]


@reusing_steps()
def work(
    experiment: Experiment, workdir: Path, shard: Shard, tune_only: bool, worker: Worker
) -> None:
    """Does the shard's tasks that no other process holds, until none is left.

    Tuning can go on only when all shards have finished a round. So a worker without tasks takes on
    other shards' tuning, since those shards may not even have started.
    """
    logging.getLogger("bst_jax").setLevel(logging.WARNING)  # One line for each trial is enough.
    planner = Planner(experiment, workdir)
    while True:
        settings = planner.settings()
        tasks = worker.in_order(shard.pending_tasks(settings, tune_only), settings)
        was_run = [_run_if_free(task) for task in tasks]
        if any(was_run):
            continue  # The results may have completed a round of tuning, so plan again.

        tuning_tasks = all_tuning_tasks(settings)
        if not tuning_tasks:
            return
        _run_or_await_one(shard.awaited_tasks(settings) + tuning_tasks)


def _run_or_await_one(tasks: list[Task]) -> None:
    """Returns once one of these tasks has been done, by this process or by another."""
    while all(task.pending for task in tasks):
        for task in tasks:
            if _run_if_free(task):
                return
        time.sleep(POLL_SECONDS)


def _run_if_free(task: Task) -> bool:
    """Does the task, unless another process holds it or has done it. Returns whether it did."""
    start_time = time.perf_counter()
    try:
        with locked(task.trial.folder):
            if not task.pending:
                return False
            outcome = _train(task)
    except FolderInUse:
        return False
    seconds = time.perf_counter() - start_time
    print(f"{task.trial.folder.name}: {outcome} ({seconds:.0f} s)", file=sys.stderr, flush=True)
    return True


def _train(task: Task) -> str:
    """Trains in the trial's locked folder, and returns a few words on the outcome.

    If the trial fails, its cause goes to failure.txt, and the sweep goes on with the other trials.
    """
    trial = task.trial
    select_by = trial.config.train.select_by
    try:
        metrics = train_until(task.validations, trial.config, trial.folder, {}, already_locked=True)
        has_paused = not metrics
        valid = best_validation(trial.validations(), select_by) if has_paused else metrics["valid"]
        metric_title = title(resolve_auto(select_by, valid))
        outcome = f"validation {metric_title} {metric_value(valid, select_by):.4f}"
    except Exception as error:
        is_expected = isinstance(error, UserError | OSError)
        message = str(error) if is_expected else repr(error)
        cause = " ".join(message.split())  # The tables show the file's first line.
        details = "" if is_expected else traceback.format_exc()
        files.write_text(trial.failure_file, f"{cause}\n{details}")
        return f"FAILED: {cause}"
    return f"{outcome} so far" if has_paused else outcome
