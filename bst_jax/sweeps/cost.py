"""What a setting costs: the time that its trials still need, and the time of a response."""

import statistics
import time
import timeit
from typing import NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

from bst_jax.config.experiments import Experiment
from bst_jax.core import files
from bst_jax.data.cache import cache_root
from bst_jax.families import family_of
from bst_jax.runs.building import build_trainer, load_dataset
from bst_jax.settings import TrainSettings
from bst_jax.sweeps.halving import rounds
from bst_jax.sweeps.shards import Shard
from bst_jax.sweeps.trials import Setting, Trial
from bst_jax.training.compilation import cache_compilations
from bst_jax.training.schedule import Schedule
from bst_jax.training.trainer import copy_params

MOST_TIMED = 12  # Further settings get the mean of these.
SCORED_ROWS = 4096
CANDIDATES, CALLS = 1000, 21


class Cost(NamedTuple):
    """In seconds."""

    compiling: float  # once for the seeds of one config
    trial: float


def seconds_left(
    experiment: Experiment, settings: list[Setting], shard: Shard, tune_only: bool = False
) -> float:
    """For one worker, if no trial that has to be timed stops early."""
    own = {trial.folder for trial in ([] if tune_only else shard.final_trials(settings))}
    periods = 0 if tune_only else experiment.periods
    work = []  # (setting, configs to compile, whole trials)
    for setting in settings:
        if setting.tuning_tasks:
            configs = len(setting.candidates) + periods
            trials = _tuning_left(setting) + periods * len(set(experiment.seeds))
            work.append((setting, configs / shard.count, trials / shard.count))
        elif missing := [t for t in setting.trials if t.folder in own and not t.finished]:
            work.append((setting, len({t.config.data.split.period for t in missing}), len(missing)))
    timed = np.unique(np.linspace(0, len(work) - 1, min(len(work), MOST_TIMED)).round())
    costs = {int(number): _cost(work[int(number)][0]) for number in timed}
    total = 0.0
    for number, (_, compiled, count) in enumerate(work):
        cost = costs.get(number) or Cost(*np.mean(list(costs.values()), 0))
        total += compiled * cost.compiling + count * cost.trial
    return total


def in_words(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 90 * 60 else f"{seconds / 3600:.1f} hours"


def _tuning_left(setting: Setting) -> float:
    """In whole trials."""
    counts, shares = np.transpose(rounds(setting.candidates))
    planned = counts @ np.diff(shares, prepend=0) * len(setting.candidates[0].trials)
    return max(planned - sum(map(_share_done, setting.tuning_trials)), 0)


def _share_done(trial: Trial) -> float:
    return 1 if trial.finished else len(trial.validations()) / trial.possible_stops


def _cost(setting: Setting) -> Cost:
    """Finished trials tell best, since they show when training stops."""
    runs = [trial.metrics() for trial in setting.trials if trial.finished]
    if seconds := [run["total_seconds"] for run in runs if not run["resumed_from_step"]]:
        return Cost(0, float(np.median(seconds)))
    return _timed((setting.trials or setting.tuning_trials)[0].config)


def _timed(config: ConfigDict) -> Cost:
    dataset, train = load_dataset(config), TrainSettings.of(config.train)
    cache_compilations(cache_root(config.data.cache_dir) / "compiled")
    epoch, valid = dataset.stream.steps_per_epoch, dataset.splits["valid"]
    steps, rows = min(train.steps_per_dispatch, epoch), np.arange(min(SCORED_ROWS, len(valid)))
    marks = [time.perf_counter()]
    trainer = build_trainer(config, dataset)
    state = trainer.initial_state()
    for _ in range(2):  # The first turn compiles.
        state, _ = jax.block_until_ready(trainer.train(state, trainer.inputs(range(steps))))
        marks.append(time.perf_counter())
        trainer.inspect(copy_params(state), valid, rows)
        marks.append(time.perf_counter())
    first_training, first_scoring, training, scoring = np.diff(marks)
    last_step = Schedule(train, epoch).last_step
    scorings = last_step / epoch * train.evals_per_epoch + 1  # The last is of the test rows.
    trial = last_step * training / steps + scorings * len(valid) * scoring / len(rows)
    return Cost(max(first_training + first_scoring - training - scoring, 0), trial)


def time_responses(settings: list[Setting]) -> None:
    for setting in settings:
        if not setting.timing_file.exists():
            setting.timing_file.parent.mkdir(exist_ok=True)
            milliseconds = response_ms(setting.trials[0].config)
            files.write_json(setting.timing_file, {"response_ms": round(milliseconds, 2)})


def response_ms(config: ConfigDict) -> float:
    dataset = load_dataset(config)
    trainer, batcher = build_trainer(config, dataset), dataset.batcher
    # The time depends on the weights' shapes, not on their values.
    shapes = trainer.state_shapes.params()
    params = jax.device_put(jax.tree.map(lambda s: np.full(s.shape, 0.01, s.dtype), shapes))
    rows = np.random.default_rng(0).choice(dataset.store.train_rows, CANDIDATES)
    scorer = family_of(config).scorer(trainer.model, params)

    def respond() -> None:
        scorer.logits(batcher.candidates(rows[0], rows))

    respond()
    return 1000 * statistics.median(timeit.repeat(respond, number=1, repeat=CALLS))
