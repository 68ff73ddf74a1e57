"""One process's work on a sweep. Processes share nothing but the folder, and its locks."""

import logging
import sys
import time
import traceback
from pathlib import Path

from bst_jax.config.experiments import Experiment
from bst_jax.core import files
from bst_jax.core.errors import UserError
from bst_jax.evaluation.metrics import best_validation, metric_in, settled, title
from bst_jax.runs.staging import FolderInUse, locked
from bst_jax.runs.train import train_until
from bst_jax.sweeps.planning import Planner
from bst_jax.sweeps.shards import Shard
from bst_jax.sweeps.trials import Task
from bst_jax.training.compilation import reusing_steps

POLL_SECONDS = 1


@reusing_steps()
def work(experiment: Experiment, workdir: Path, shard: Shard, tune_only: bool) -> None:
    """Runs the shard's tasks that no other process holds.

    With none left, it takes on other shards' tuning, since they may not even have started.
    """
    logging.getLogger("bst_jax").setLevel(logging.WARNING)  # One line a trial is enough.
    planner = Planner(experiment, workdir)
    while True:
        settings = planner.settings()
        tuning = [task for setting in settings for task in setting.tuning_tasks]
        own, awaited = shard.tasks(settings)
        if sum(run_if_free(task) for task in own if task in tuning or not tune_only):
            continue
        if not tuning:
            return
        while all(task.due for task in tuning) and not any(map(run_if_free, awaited + tuning)):
            time.sleep(POLL_SECONDS)


def run_if_free(task: Task) -> bool:
    """Returns whether this process ran it."""
    trial = task.trial
    started = time.perf_counter()
    try:
        with locked(trial.folder):
            if not task.due:
                return False
            outcome = _outcome(task)
    except FolderInUse:
        return False
    took = time.perf_counter() - started
    print(f"{trial.folder.name}: {outcome} ({took:.0f} s)", file=sys.stderr, flush=True)
    return True


def _outcome(task: Task) -> str:
    """Trains, or writes failure.txt. An unexpected error adds its traceback there."""
    trial, name = task.trial, task.trial.config.train.select_by
    try:
        metrics = train_until(task.validations, trial.config, trial.folder, {}, held=True)
        valid = metrics["valid"] if metrics else best_validation(trial.validations(), name)
        outcome = f"validation {title(settled(name, valid))} {metric_in(valid, name):.4f}"
    except Exception as error:
        expected = isinstance(error, UserError | OSError)
        cause = " ".join((str(error) if expected else repr(error)).split())
        details = "" if expected else traceback.format_exc()
        files.write_text(trial.failure_file, f"{cause}\n{details}")
        return f"FAILED: {cause}"
    return outcome if metrics else f"{outcome} so far"
