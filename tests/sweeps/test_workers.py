"""Workers and pauses change no score."""

import csv
import os
import signal
import time

import jax
import psutil
import pyarrow.parquet as pq
import pytest

from bst_jax import UserError, train_and_evaluate
from bst_jax.config.experiments import load_experiment
from bst_jax.core.files import read_json
from bst_jax.evaluation.row_metrics import auc
from bst_jax.runs.train import train_until
from bst_jax.sweeps import runner
from bst_jax.sweeps.shards import Shard
from bst_jax.training import compilation
from tests.commands import finish, start
from tests.helpers import PLAIN_SHOP, as_flags, scores_in, shop_config

OPTIONS = PLAIN_SHOP | {
    "model.name": "wdl",
    "train.num_epochs": 2,
    "train.select_by": "logloss",
    "tune.train.learning_rate": "1e-5,1e-2,1",
    "seeds": "0,1",
}


def sweep(workdir, *flags):
    experiment = "--config=experiments/seeds.py"
    return start("bst_jax.sweep", experiment, f"--workdir={workdir}", *as_flags(OPTIONS), *flags)


def untimed(workdir):
    rows = []
    for name in ("tuning.csv", "results.csv"):
        with (workdir / name).open() as file:
            rows += [row | {"train_seconds": 0, "response_ms": 0} for row in csv.DictReader(file)]
    return rows


def test_two_workers_stop_with_their_parent_and_give_the_results_of_one(tmp_path):
    output = finish(sweep(tmp_path / "one", "--dry_run"))
    assert "3 trials." in output and "Estimated time: " in output
    assert not (tmp_path / "one").exists()
    finish(sweep(tmp_path / "one"))

    parent = sweep(tmp_path / "two", "--workers=2")
    while len(list(tmp_path.glob("two/trials/*/run.json"))) < 2 and parent.poll() is None:
        time.sleep(0.02)
    # Python's resource tracker is a child too, and ends only after its parent.
    workers = [w for w in psutil.Process(parent.pid).children() if "spawn_main" in str(w.cmdline())]
    assert len(workers) == 2
    parent.terminate()
    assert "Traceback" not in finish(parent, status=128 + signal.SIGTERM)
    assert not [w for w in workers if w.is_running() and w.status() != psutil.STATUS_ZOMBIE]
    finish(sweep(tmp_path / "two", "--workers=2"))

    rows = untimed(tmp_path / "two")
    assert rows == untimed(tmp_path / "one")
    assert [row["status"] for row in rows].count("stopped early") == 1
    best = min(rows[:3], key=lambda row: float(row["valid_logloss"]))
    assert {row["train.learning_rate"] for row in rows[3:]} == {best["train.learning_rate"]}


def test_several_workers_on_a_tpu_are_refused_before_any_trial(tmp_path, monkeypatch):
    started = []
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    monkeypatch.setattr(runner, "run_in_processes", lambda work, count: started.append(count))
    experiment = load_experiment("seeds", PLAIN_SHOP)
    with pytest.raises(UserError, match=r"--workers is 2, but a TPU .* Use --workers=1"):
        runner.run_shard(experiment, tmp_path / "sweep", Shard.of("0/1"), workers=2)
    assert not (tmp_path / "sweep").exists()
    runner.run_shard(experiment, tmp_path / "sweep", Shard.of("0/1"), workers=1)
    assert started == [1]


def test_a_shard_that_finds_the_tpu_taken_fails_no_trial(tmp_path, monkeypatch):
    def taken():
        raise RuntimeError("Unable to initialize backend 'tpu': The TPU is already in use")

    monkeypatch.setattr(jax, "default_backend", taken)
    with pytest.raises(UserError, match=r"another process holds its TPU.*already in use"):
        runner.run_shard(load_experiment("seeds", PLAIN_SHOP), tmp_path / "sweep", Shard.of("1/2"))
    assert not (tmp_path / "sweep").exists()


def test_a_paused_run_ends_as_a_whole_one_and_keeps_its_validation(tmp_path):
    keys = {"train.num_epochs": 3, "train.schedule": "cosine", "train.select_by": "logloss"}
    config = shop_config(PLAIN_SHOP | keys | {"model.name": "wdl", "train.learning_rate": 0.05})
    whole = train_and_evaluate(config, tmp_path / "whole")
    assert train_until(3, config, tmp_path / "paused", {}) == {}
    curve = read_json(tmp_path / "whole/validations.json")
    assert read_json(tmp_path / "paused/validations.json") == curve[:3]
    assert train_and_evaluate(config, tmp_path / "paused")["resumed_from_step"] == curve[2]["step"]
    assert list(scores_in(tmp_path / "paused")) == list(scores_in(tmp_path / "whole"))

    assert whole["best_step"] == min(curve, key=lambda own: own["logloss"])["step"]
    rows = pq.read_table(tmp_path / "whole/valid_predictions.parquet")
    found = auc(rows["label"].to_numpy(), rows["score"].to_numpy())
    assert found == pytest.approx(whole["valid"]["auc"])


def test_a_long_sweep_unloads_the_programs_of_earlier_settings():
    traced = []
    step = jax.jit(lambda x: traced.append(x) or x + 1)
    step(0), step(0)
    assert len(traced) == 1
    for setting in range(compilation.BUILDS_BETWEEN_CLEARS):
        assert compilation.build_or_reuse(setting, object) is compilation.build_or_reuse(
            setting, object
        )
    step(0)
    assert len(traced) == 2
