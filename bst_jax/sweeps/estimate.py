"""This module estimates how long a sweep's missing trials will take, for `--dry_run`.

It times a few training steps and a little scoring of each setting, and scales those times up.

A setting is one combination of the swept config values, and a trial is one run of a setting. A
shard is one machine's share of the trials. Tuning trains a setting's candidates in rounds, and
drops the worse half after each (see `halving.py`).
"""

import time
from typing import NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

from bst_jax.config.experiments import Experiment
from bst_jax.data.cache import cache_root
from bst_jax.runs.building import build_trainer, load_dataset
from bst_jax.settings import TrainSettings
from bst_jax.sweeps.halving import rounds
from bst_jax.sweeps.shards import Shard
from bst_jax.sweeps.trials import Setting, Trial
from bst_jax.training.compilation import cache_compilations
from bst_jax.training.schedule import Schedule
from bst_jax.training.trainer import copy_params

MAX_TIMED_SETTINGS = 12  # Any further settings get the mean cost of these.
SCORED_ROWS = 4096  # Scoring is timed on this many validation rows.


class Cost(NamedTuple):
    """A `Cost` is the time that one setting's work takes, in seconds."""

    compiling: float  # once for each config; its seeds share the compiled steps
    trial: float  # for each whole trial


class _RemainingWork(NamedTuple):
    """This is what one setting has left for one shard to do. Both counts can be fractions."""

    setting: Setting
    num_configs: float  # to compile
    num_trials: float  # to train, in units of a whole trial


def seconds_left(
    experiment: Experiment, settings: list[Setting], shard: Shard, tune_only: bool = False
) -> float:
    """Returns the time that one worker needs for the shard's missing trials.

    Where no trial of a setting has finished yet, it assumes that training never stops early.
    """
    remaining = _remaining_work(experiment, settings, shard, tune_only)
    if not remaining:
        return 0.0

    num_timed = min(len(remaining), MAX_TIMED_SETTINGS)
    timed_indices = np.unique(np.linspace(0, len(remaining) - 1, num_timed).round())
    costs = {int(index): _cost(remaining[int(index)].setting) for index in timed_indices}
    mean_cost = Cost(*np.mean(list(costs.values()), axis=0))

    seconds = 0.0
    for index, work in enumerate(remaining):
        cost = costs.get(index, mean_cost)
        seconds += work.num_configs * cost.compiling + work.num_trials * cost.trial
    return seconds


def format_duration(seconds: float) -> str:
    """Returns a duration in seconds, minutes or hours, such as "12 minutes"."""
    if seconds < 90:
        return f"{seconds:.0f} seconds"
    if seconds < 90 * 60:
        return f"{seconds / 60:.0f} minutes"
    return f"{seconds / 3600:.1f} hours"


def _remaining_work(
    experiment: Experiment, settings: list[Setting], shard: Shard, tune_only: bool
) -> list[_RemainingWork]:
    final_periods = 0 if tune_only else experiment.periods
    final_trials = [] if tune_only else shard.final_trials(settings)
    missing_folders = {trial.folder for trial in final_trials if not trial.finished}

    remaining = []
    for setting in settings:
        if setting.tuning_tasks:
            # It is not yet known which trials will run, so each shard gets an equal share.
            num_configs = len(setting.candidates) + final_periods
            num_final_trials = final_periods * len(set(experiment.seeds))
            num_trials = _tuning_left(setting, experiment.metric) + num_final_trials
            remaining.append(
                _RemainingWork(setting, num_configs / shard.count, num_trials / shard.count)
            )
        elif missing := [trial for trial in setting.trials if trial.folder in missing_folders]:
            periods = {trial.config.data.split.period for trial in missing}
            remaining.append(_RemainingWork(setting, len(periods), len(missing)))
    return remaining


def _tuning_left(setting: Setting, metric: str) -> float:
    """Returns how much training the setting's tuning still needs, in units of a whole trial."""
    num_seeds = len(setting.candidates[0].trials)
    planned = 0.0
    previous_share = 0.0
    for num_candidates, share in rounds(setting.candidates, metric):
        planned += num_candidates * num_seeds * (share - previous_share)
        previous_share = share
    done = sum(_share_done(trial) for trial in setting.tuning_trials)
    return max(planned - done, 0)


def _share_done(trial: Trial) -> float:
    return 1 if trial.finished else len(trial.validations()) / trial.max_validations


def _cost(setting: Setting) -> Cost:
    """Returns a setting's cost. It prefers finished trials' times, which include early stopping."""
    finished = [trial.metrics() for trial in setting.trials if trial.finished]
    # The time of a trial that was resumed covers only its last part.
    seconds = [metrics["total_seconds"] for metrics in finished if not metrics["resumed_from_step"]]
    if seconds:
        return Cost(compiling=0, trial=float(np.median(seconds)))
    trials = setting.trials or setting.tuning_trials
    return _measure_cost(trials[0].config)


def _measure_cost(config: ConfigDict) -> Cost:
    """Times a few steps and some scoring twice. The first time includes compiling them."""
    dataset = load_dataset(config)
    train = TrainSettings.of(config.train)
    cache_compilations(cache_root(config.data.cache_dir) / "compiled")
    steps_per_epoch = dataset.stream.steps_per_epoch
    num_steps = min(train.steps_per_dispatch, steps_per_epoch)
    valid = dataset.splits["valid"]
    rows = np.arange(min(SCORED_ROWS, len(valid)))

    timestamps = [time.perf_counter()]
    trainer = build_trainer(config, dataset)
    trainer.require_memory()
    state = trainer.initial_state()
    for _ in range(2):
        state, _ = jax.block_until_ready(trainer.train(state, trainer.inputs(range(num_steps))))
        timestamps.append(time.perf_counter())
        trainer.inspect(copy_params(state), valid, rows)
        timestamps.append(time.perf_counter())
    first_training, first_scoring, training, scoring = np.diff(timestamps)

    last_step = Schedule(train, steps_per_epoch).last_step
    num_validations = last_step / steps_per_epoch * train.evals_per_epoch
    scored_rows = (num_validations + 1) * len(valid)  # The test rows are about as many.
    return Cost(
        compiling=max(first_training + first_scoring - training - scoring, 0),
        trial=last_step * training / num_steps + scored_rows * scoring / len(rows),
    )
