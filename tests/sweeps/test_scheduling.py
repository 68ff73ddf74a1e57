"""Successive halving, shards and time estimates, with a stand-in for training."""

import math
import threading
import time
from collections import Counter
from types import SimpleNamespace

import pytest

from bst_jax import UserError
from bst_jax.config.experiments import load_experiment
from bst_jax.core.files import write_json
from bst_jax.runs.stored import Stamp
from bst_jax.sweeps import estimate, worker
from bst_jax.sweeps.halving import rounds
from bst_jax.sweeps.planning import plan
from bst_jax.sweeps.runner import run_shard
from bst_jax.sweeps.shards import Shard
from bst_jax.sweeps.trial_tables import status
from bst_jax.sweeps.trials import Task, Trial
from tests.helpers import PLAIN_SHOP

OPTIONS = PLAIN_SHOP | {
    "grid.data.max_history": "5,3",
    "tune.train.learning_rate": "1,2,3,4,5,6,7,8",
    "train.num_epochs": 8,
    "train.evals_per_epoch": 1,
    "seeds": "0,1,2",
}
del OPTIONS["data.max_history"]


@pytest.fixture
def calls(monkeypatch):
    """The rate 5 is best, then 4, 6 and 3. The rate 6 diverges after two epochs.

    In a replay, the lowest rate is best.
    """
    made = []

    def train_until(validations, config, folder, tables, already_locked):
        rate, epochs = config.train.learning_rate, int(min(validations, 8))
        made.append((threading.current_thread().name, folder.name, epochs))
        time.sleep(0.01)
        if rate == 6 and epochs > 2:
            raise UserError("diverged")
        aucs = [0.6 + epoch / 100 - abs(rate - 4.9) / 50 for epoch in range(epochs)]
        curve = [{"auc": auc, "logloss": 1 - auc, "step": n} for n, auc in enumerate(aucs)]
        Stamp(data="", events=0).write(folder)
        write_json(folder / "config.json", config.to_dict())
        write_json(folder / "validations.json", curve)
        metrics = {"valid": curve[-1], "total_seconds": 7, "resumed_from_step": 0}
        if validations < math.inf:
            return {}
        if config.train.replay:
            metrics["valid"] = curve[-1] | {"replay": {"auc": 0.9 - rate / 100}}
        write_json(folder / "metrics.json", metrics)
        return metrics

    monkeypatch.setattr(worker, "train_until", train_until)
    monkeypatch.setattr(worker, "POLL_SECONDS", 0.01)
    return made


@pytest.mark.parametrize("metric", ["auc", "logloss"])
def test_the_better_half_trains_on_and_a_failure_gives_way(tmp_path, calls, metric):
    experiment = load_experiment("history", OPTIONS | {"metric": metric})
    setting, _ = run_shard(experiment, tmp_path, Shard())
    trials = setting.tuning_trials
    assert [len(trial.validations()) for trial in trials] == [2, 2, 4, 8, 8, 2, 4, 2]
    assert Counter(map(status, trials)) == {"stopped early": 5, "finished": 2, "failed": 1}
    assert setting.tuned == {"train.learning_rate": 5} and setting.finished
    calls.clear()
    run_shard(experiment, tmp_path, Shard())
    assert [epochs for *_, epochs in calls] == [4, 4]  # Only the failures are tried again.


def test_under_a_replays_metric_no_candidate_is_dropped_for_its_frozen_one(tmp_path, calls):
    experiment = load_experiment("history", OPTIONS | {"metric": "replay.auc"})
    setting, _ = run_shard(experiment, tmp_path, Shard())
    assert Counter(map(status, setting.tuning_trials)) == {"finished": 7, "failed": 1}
    assert setting.tuned == {"train.learning_rate": 1}
    assert all(trial.config.train.replay and trial.finished for trial in setting.trials)


def test_tuning_can_stop_before_test_and_a_wider_grid_reuses_it(tmp_path, calls):
    narrow = load_experiment("history", OPTIONS | {"tune.train.learning_rate": "1,2,3"})
    setting, _ = run_shard(narrow, tmp_path, Shard(), tune_only=True)
    assert setting.tuned == {"train.learning_rate": 3}
    assert {status(trial) for trial in setting.trials} == {"missing"}
    calls.clear()
    setting, _ = run_shard(load_experiment("history", OPTIONS), tmp_path, Shard(), tune_only=True)
    assert setting.tuned == {"train.learning_rate": 5}
    assert not [name for _, name, _ in calls if "rate=3.0" in name]


def test_every_shard_tries_a_failed_candidate_again_before_it_names_a_winner(tmp_path, calls):
    experiment = load_experiment("history", OPTIONS)
    best = plan(experiment, tmp_path)[0].tuning_trials[4]
    best.folder.mkdir(parents=True)
    best.failure_file.write_text("out of memory")
    assert best not in Shard(1, 2).trials(plan(experiment, tmp_path))
    assert run_shard(experiment, tmp_path, Shard(1, 2))[0].tuned == {"train.learning_rate": 5}


def test_shards_that_start_one_after_another_finish_the_sweep(tmp_path, calls):
    experiment, done = load_experiment("history", OPTIONS), []
    for index in (2, 0, 1):
        settings = run_shard(experiment, tmp_path, Shard(index, 3))
        done.append(sum(trial.finished for setting in settings for trial in setting.trials))
    assert done == [2, 4, 6]


def test_shards_side_by_side_all_tune_and_run_nothing_twice(tmp_path, calls):
    one = OPTIONS | {"grid.data.max_history": "5", "tune.train.learning_rate": "1,2,3,4,5,7,8,9"}
    experiment = load_experiment("history", one)
    plan(experiment, tmp_path)
    ready = threading.Barrier(3)
    train = worker.train_until

    def together(*arguments, **options):
        if threading.current_thread().name not in {name for name, *_ in calls}:
            ready.wait(30)  # It fails unless all three are in a tuning trial at once.
        return train(*arguments, **options)

    worker.train_until = together
    shards = [
        threading.Thread(target=run_shard, args=(experiment, tmp_path, Shard(index, 3)))
        for index in range(3)
    ]
    for step in ("start", "join"):
        for shard in shards:
            getattr(shard, step)()
    assert len(calls) == len({call[1:] for call in calls}) == 8 + 4 + 2 + 3
    assert plan(experiment, tmp_path)[0].finished


@pytest.mark.parametrize(
    ("rates", "epochs", "expected"),
    [
        (12, 8, [(12, 1 / 8), (6, 1 / 4), (3, 1 / 2), (2, 1)]),
        (12, 2, [(12, 1 / 2), (6, 1)]),
        (12, 1, [(12, 1)]),
        (2, 8, [(2, 1)]),
        (1, 8, [(1, 1)]),
    ],
)
def test_each_round_ends_at_a_validation_of_its_own(tmp_path, rates, epochs, expected):
    keys = {"tune.train.learning_rate": range(1, rates + 1), "train.num_epochs": epochs}
    assert (
        rounds(plan(load_experiment("history", OPTIONS | keys), tmp_path)[0].candidates, "auc")
        == expected
    )


def test_the_estimate_counts_what_is_left(tmp_path, calls, monkeypatch):
    monkeypatch.setattr(
        estimate, "_measure_cost", lambda config: estimate.Cost(compiling=1, trial=100)
    )
    experiment = load_experiment("history", OPTIONS)

    def left(shard):
        return estimate.seconds_left(experiment, plan(experiment, tmp_path), shard)

    whole_trials = 8 / 4 + 4 / 4 + 2 / 2 + 3
    assert left(Shard()) == 2 * left(Shard(0, 2)) == 2 * (9 + 100 * whole_trials)
    tuning = estimate.seconds_left(experiment, plan(experiment, tmp_path), Shard(), tune_only=True)
    assert tuning == 2 * (8 + 100 * (whole_trials - 3))
    run_shard(experiment, tmp_path, Shard(0, 3))
    assert (left(Shard(0, 3)), left(Shard())) == (0, 4 * 7)


@pytest.mark.parametrize("workers", [1, 2, 3, 5])
def test_workers_begin_with_different_settings_and_each_would_do_all(tmp_path, workers):
    settings = [
        SimpleNamespace(
            tuning_trials=[], trials=[Trial(None, tmp_path / f"{name}{seed}") for seed in range(3)]
        )
        for name in "abcd"
    ]
    tasks = [Task(trial) for setting in settings for trial in setting.trials]
    orders = [worker.Worker(number, workers).in_order(tasks, settings) for number in range(workers)]
    for order in orders:
        assert sorted(order, key=tasks.index) == tasks
    for order, setting in zip(orders, settings, strict=False):
        assert [task.trial for task in order[:3]] == setting.trials
