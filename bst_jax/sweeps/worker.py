"""One process's work on a sweep. Processes share nothing but the folder, and its locks."""

import logging
import sys
import time
import traceback
from pathlib import Path

from filelock import Timeout

from bst_jax.config.experiments import Experiment
from bst_jax.core import files
from bst_jax.core.errors import UserError
from bst_jax.core.files import acquired
from bst_jax.evaluation.metrics import best_validation, metric_in, title
from bst_jax.runs.staging import FolderInUse
from bst_jax.runs.train import train_until
from bst_jax.sweeps.planning import Planner
from bst_jax.sweeps.shards import Shard
from bst_jax.sweeps.trials import Task, Trial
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
    trial.folder.mkdir(parents=True, exist_ok=True)
    try:
        claim = acquired(trial.folder / ".claim", "--workdir", blocking=False)
    except Timeout:
        return False
    with claim:
        if not task.due:
            return False
        started = time.perf_counter()
        try:
            outcome = _train(task)
        except FolderInUse:
            return False
        except Exception as error:
            outcome = f"FAILED: {_record_failure(trial, error)}"
    took = time.perf_counter() - started
    print(f"{trial.folder.name}: {outcome} ({took:.0f} s)", file=sys.stderr, flush=True)
    return True


def _train(task: Task) -> str:
    trial, name = task.trial, task.trial.config.train.select_by
    metrics = train_until(task.validations, trial.config, trial.folder, {})
    valid = metrics["valid"] if metrics else best_validation(trial.validations(), name)
    outcome = f"validation {title(name)} {metric_in(valid, name):.4f}"
    return outcome if metrics else f"{outcome} so far"


def _record_failure(trial: Trial, error: Exception) -> str:
    """Writes failure.txt and returns the cause. An unexpected error adds its traceback."""
    expected = isinstance(error, UserError | OSError)
    cause = " ".join((str(error) if expected else repr(error)).split())
    files.write_text(trial.failure_file, f"{cause}\n{'' if expected else traceback.format_exc()}")
    return cause
