"""Running the trials that a sweep's folder lacks."""

import logging
import sys
import traceback
from pathlib import Path

from tqdm import tqdm

from bst_jax import files
from bst_jax.analysis.ranking import metric_in, title
from bst_jax.config.experiments import Experiment
from bst_jax.data.cache import acquired
from bst_jax.errors import UserError
from bst_jax.provenance import changed_code
from bst_jax.run import train_and_evaluate
from bst_jax.staging import FolderInUse
from bst_jax.sweeps.folder import claim
from bst_jax.sweeps.trials import Setting, Trial, plan, shard_of
from bst_jax.training.compilation import reusing_steps


def run_shard(experiment: Experiment, workdir: Path, shard: str) -> tuple[list[Setting], int]:
    """Runs the tuning stage, if any, and then its winners. Also returns how many trials failed."""
    settings = plan(experiment, workdir)
    trials = shard_of(settings, shard)
    _refuse_changed_code(settings)
    workdir.mkdir(parents=True, exist_ok=True)
    with acquired(workdir / ".results.lock", "--workdir"):  # Without locks, every trial would fail.
        claim(workdir, experiment)
    if not experiment.tune:
        return settings, run_missing(trials)
    tuning = {trial.folder for setting in settings for trial in setting.tuning_trials}
    failures = run_missing([trial for trial in trials if trial.folder in tuning], "tuning trials")
    winners = shard_of(plan(experiment, workdir), shard)
    failures += run_missing([trial for trial in winners if trial.folder not in tuning])
    return plan(experiment, workdir), failures  # Other shards may have found winners meanwhile.


def _refuse_changed_code(settings: list[Setting]) -> None:
    """A finished trial is never opened again, so the run's own check would not see it."""
    trials = [t for s in settings for t in (*s.tuning_trials, *s.trials) if t.finished]
    changes = {t.folder: changed_code(t.folder, t.config, training=True) for t in trials}
    if stale := [folder for folder, names in changes.items() if names]:
        names = sorted({name for names in changes.values() for name in names})
        timed = (s for s in settings if s.trials and s.trials[0].folder in stale)
        paths = [*stale, *(s.timing_file for s in timed if s.timing_file.exists())]
        raise UserError(
            f"Your code has changed since {len(stale)} of the {len(trials)} finished trials were "
            f"made: {', '.join(names)}. Give another --workdir, undo the change, or delete these "
            "to run them again:" + "".join(f"\n  {path}" for path in paths)
        )


@reusing_steps()
def run_missing(trials: list[Trial], kind: str = "trials") -> int:
    """Runs the unfinished trials, and returns how many failed."""
    missing = [trial for trial in trials if not trial.finished]
    print(f"{len(trials) - len(missing)} of {len(trials)} {kind} are finished.", file=sys.stderr)
    logging.getLogger("bst_jax").setLevel(logging.WARNING)  # One line a trial is enough.
    failures = 0
    for trial in tqdm(missing, unit="trial", disable=None, leave=False, smoothing=0):
        try:
            name = trial.config.train.select_by
            value = metric_in(train_and_evaluate(trial.config, trial.folder)["valid"], name)
            trial.failure_file.unlink(missing_ok=True)
            outcome = f"validation {title(name)} {value:.4f}"
        except FolderInUse:
            outcome = "another process is running it"
        except Exception as error:
            failures += 1
            outcome = f"FAILED: {_record_failure(trial, error)}"
        tqdm.write(f"{trial.folder.name}: {outcome}", file=sys.stderr)
    return failures


def _record_failure(trial: Trial, error: Exception) -> str:
    """Writes failure.txt and returns the cause. An unexpected error adds its traceback."""
    expected = isinstance(error, UserError | OSError)
    cause = " ".join((str(error) if expected else repr(error)).split())
    trial.folder.mkdir(parents=True, exist_ok=True)
    files.write_text(trial.failure_file, f"{cause}\n{'' if expected else traceback.format_exc()}")
    return cause
