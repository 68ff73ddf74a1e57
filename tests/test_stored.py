"""Folders that a release wrote, from simulated data. Every later release has to open them.

Never write these again: a new format adds its own beside them.
"""

import csv
import shutil

import numpy as np

from bst_jax import load_run, train_and_evaluate
from bst_jax.config.experiments import load_experiment
from bst_jax.data.layouts.shop import simulate
from bst_jax.files import read_json
from bst_jax.sweeps import runner
from bst_jax.sweeps.results import write_results
from bst_jax.sweeps.trials import plan
from tests.helpers import ROOT, scores_in

STORED = ROOT / "tests" / "stored"


def test_a_version_1_run_scores_as_it_did():
    scores = load_run(STORED / "run_v1").score(STORED / "run_v1_test_rows.csv")
    np.testing.assert_allclose(scores, scores_in(STORED / "run_v1"), atol=1e-5)


def test_a_version_1_run_trains_on(tmp_path):
    folder = shutil.copytree(STORED / "run_v1", tmp_path / "run")
    config, before = load_run(folder).config, read_json(folder / "metrics.json")
    assert train_and_evaluate(config, folder) == before
    config.train.num_epochs += 1
    assert train_and_evaluate(config, folder)["resumed_from_step"] == before["steps"]


def test_the_shop_is_the_same_data_on_a_processor_that_rounds_otherwise(monkeypatch):
    here, tanh = simulate(50, 20, 0), np.tanh
    monkeypatch.setattr(np, "tanh", lambda x: np.nextafter(tanh(x), 1))
    assert simulate(50, 20, 0) == here


def test_a_version_1_sweep_is_reused_whole(tmp_path):
    folder = shutil.copytree(STORED / "sweep_v1", tmp_path / "sweep")
    saved = read_json(folder / "sweep.json")["experiment"]
    grid = {f"grid.{key}": values for key, values in saved["grid"].items()}
    experiment = load_experiment("position", saved["fixed"] | grid | {"seeds": saved["seeds"]})
    runner.claim(folder, experiment)
    settings = plan(experiment, folder)
    assert [trial.finished for setting in settings for trial in setting.trials] == [True] * 4
    write_results(experiment, settings, folder)
    with (
        (folder / "results.csv").open() as new,
        (STORED / "sweep_v1" / "results.csv").open() as old,
    ):
        for now, then in zip(csv.DictReader(new), csv.DictReader(old), strict=True):
            assert then.items() <= now.items()
    trial = settings[0].trials[0].folder
    scores = load_run(trial).score(trial / "predictions.parquet")
    np.testing.assert_allclose(scores, scores_in(trial), atol=1e-5)
