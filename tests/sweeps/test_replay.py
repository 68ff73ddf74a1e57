"""A sweep that is decided by the replay, from its trials to its reports."""

import csv

import pytest

from bst_jax.config.experiments import load_experiment
from bst_jax.core.files import read_json
from bst_jax.sweeps import runner
from bst_jax.sweeps.results import write_results
from bst_jax.sweeps.shards import Shard
from tests.helpers import PLAIN_SHOP

OPTIONS = PLAIN_SHOP | {
    "model.name": "wdl",
    "grid.train.max_steps": "5,20",  # The two groups share their compiled steps.
    "compare": "train.max_steps",
    "seeds": "0",
    "metric": "replay.auto",
}


def test_the_trials_replay_and_are_compared_by_that(tmp_path):
    experiment = load_experiment("history", OPTIONS)
    settings = runner.run_shard(experiment, tmp_path, Shard())
    summary = write_results(experiment, settings, tmp_path)
    with (tmp_path / "results.csv").open() as file:
        rows = list(csv.DictReader(file))

    aucs = [setting.trials[0].metrics()["test"]["replay"]["auc"] for setting in settings]
    assert [float(row["test_replay.auc"]) for row in rows] == aucs
    verdicts = read_json(tmp_path / "verdicts.json")
    assert verdicts["metric"] == "replay.auc"
    assert verdicts["differences"]["max_steps=20"]["mean"] == pytest.approx(aucs[1] - aucs[0])
    assert "Test replay AUC" in summary and "Test AUC" in summary

    report = (settings[0].trials[0].folder / "report.html").read_text()
    assert "What it gains by going on learning" in report
    assert f"{aucs[0]:.4f}" in report
