"""Folders that a release wrote, from simulated data. Every later release has to open them.

The run and the sweep of version 1 are from commit 1cab3c3.
Never write these again: a new format adds its own beside them.
"""

import csv
import re
import shutil
from pathlib import Path

import numpy as np
import orbax.checkpoint.experimental.v1 as ocp
import pyarrow.parquet as pq
import pytest

from bst_jax import UserError, default_config, load_config, load_run, train_and_evaluate
from bst_jax.config import recipes
from bst_jax.config.checks import resolve
from bst_jax.config.experiments import load_experiment
from bst_jax.config.overrides import flatten
from bst_jax.core.files import read_json, write_json
from bst_jax.data.layouts.shop import simulate
from bst_jax.runs import folder as run_folder
from bst_jax.runs import migrations
from bst_jax.runs.folder import as_begun, default_folder
from bst_jax.runs.parent import completed
from bst_jax.runs.stored import StoredRun
from bst_jax.sweeps import folder as sweep_folder
from bst_jax.sweeps.folder import Begun
from bst_jax.sweeps.planning import plan
from bst_jax.sweeps.results import write_results
from tests.helpers import TINY, scores_in, stamps

RUN_V1 = TINY | {"data.shop.users": 20, "data.shop.events_per_user": 12, "model.user_dim": 2}
LOSS_V1 = 0.6528645  # The last training loss when release 1cab3c3 trains run_v1 for a second epoch.


def test_a_version_1_run_scores_as_it_did(stored):
    scores = load_run(stored / "run_v1").score(stored / "run_v1_test_rows.csv")
    np.testing.assert_allclose(scores, scores_in(stored / "run_v1"), atol=1e-5)


def test_opening_a_stored_folder_changes_no_file(stored):
    before = stamps(stored)
    for stamp in stored.glob("*_v[12]/**/run.json"):
        run = StoredRun.finished(stamp.parent)
        assert run.store.schema.content == run.stamp.data and run.stamp.kept
    assert Begun.of(stored / "sweep_v1").names
    assert stamps(stored) == before


def test_the_keys_that_version_1_lacked_behave_as_it_did(stored):
    """If one of these defaults changes, `migrations.KEPT_DEFAULTS` needs its value from here."""
    keys = flatten(StoredRun(stored / "run_v1").config)
    lacking = keys.keys() - flatten(read_json(stored / "run_v1/config.json")).keys()
    assert {key: keys[key] for key in lacking if keys[key]} == {
        "data.click_window": 1800.0,
        "data.columns.position": "position",
        "data.features.vector_dim": 128,
        "data.negatives": "uniform",
        "data.same_time": "hidden",
        "data.seen": "auto",
        "data.split.ties": "file_order",
        "model.baseline_position": True,
        "model.encoder_scale": 1.0,
        "model.event_reach": 16,
        "model.hidden_dim": 32,
        "model.logit_scale": 12.0,
        "model.small_table_scale": 1.0,
        "model.trend_dim": 4,
        "train.batch_windows": 16,
        "train.init_rows": "new",
        "train.loss": "cross_entropy",
        "train.ranking_k": (10,),
        "train.schedule": "constant",
        "train.select_by": "auc",
        "train.softmax_items": 4096,
    }


def test_a_stored_adagrad_accumulator_becomes_its_option():
    train = {"optimizer": "adam", "table_optimizer": "adagrad", "adagrad_accumulator": 0.5}
    config = resolve(migrations.config_keys({"train": train}, 2)).train
    assert config.table_optimizer_options.to_dict() == {"initial_accumulator_value": 0.5}
    assert not config.optimizer_options.to_dict()


def test_an_unfinished_version_1_run_reads_its_log_again_and_goes_on(stored, tmp_path):
    folder = shutil.copytree(stored / "run_v1", tmp_path / "run")
    (folder / "metrics.json").unlink()
    shutil.rmtree(folder / "store")
    assert train_and_evaluate(load_config("base.py", RUN_V1), folder)["resumed_from_step"] == 6
    np.testing.assert_allclose(scores_in(folder), scores_in(stored / "run_v1"), atol=1e-5)
    assert StoredRun.finished(folder).store.schema.spelling == "as_written"


def test_a_version_1_run_that_is_stopped_while_it_trains_on_keeps_its_store(stored, tmp_path):
    folder = shutil.copytree(stored / "run_v1", tmp_path / "run")
    (folder / "metrics.json").unlink()
    run = StoredRun(folder)
    run_folder.claim(folder, run.config, run.stamp)
    assert read_json(folder / "run.json")["format_version"] == migrations.FORMAT_VERSION
    assert StoredRun(folder).store.schema == StoredRun(stored / "run_v1").store.schema


def test_a_damaged_trial_does_not_block_an_old_sweep(stored, tmp_path):
    folder = shutil.copytree(stored / "sweep_v2", tmp_path / "sweep")
    (folder / "trials/old-abcdef012345-seed9").mkdir()
    (folder / "trials/old-abcdef012345-seed9/config.json").touch()
    assert Begun.of(folder) == Begun.of(stored / "sweep_v2")


def test_a_version_1_run_trains_on(stored, tmp_path):
    folder = shutil.copytree(stored / "run_v1", tmp_path / "run")
    config, before = load_run(folder).config, read_json(folder / "metrics.json")
    assert train_and_evaluate(config, folder) == before
    config.train.num_epochs += 1
    assert train_and_evaluate(config, folder)["resumed_from_step"] == before["steps"]


@pytest.mark.parametrize("name", ["bst", "updated", "timeline", "next_item"])
def test_a_version_2_run_scores_as_it_did_and_trains_on(stored, tmp_path, monkeypatch, name):
    monkeypatch.chdir(shutil.copytree(stored / "runs_v2", tmp_path / "runs"))
    model, before = load_run(name), read_json(Path(name, "metrics.json"))
    tested = pq.read_table(f"{name}/predictions.parquet").to_pandas()
    keys = ["user_id", "item_id", "timestamp"]
    rows = pq.read_table("events.parquet").to_pandas().drop_duplicates(keys, keep=False)
    rows = rows.merge(tested[[*keys, "score"]]).drop(columns=["tags"] * (name == "next_item"))
    assert len(rows) > 5
    np.testing.assert_allclose(model.score(rows), rows["score"], 1e-4)
    model.config.train.num_epochs += 1
    assert train_and_evaluate(model.config, name)["resumed_from_step"] == before["steps"]


def test_version_2_folders_keep_their_next_item_recipe(stored, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(stored / "runs_v2", tmp_path / "runs"))
    was, today = load_run("next_item").config, load_config("log.py:next_item")
    changed = ("model.candidates", "train.weight_decay", "train.learning_rate", "train.num_epochs")
    repeated = resolve(flatten(was) | {key: today[key] for key in changed})
    assert run_folder.as_begun(StoredRun(Path("next_item")), repeated) == was != repeated
    shutil.copytree("next_item", "sweep/trials/trial-abcdef012345-seed0")
    write_json(Path("sweep/sweep.json"), {"format_version": 2})
    kept = Begun.of(Path("sweep")).kept
    assert [kept[key] for key in changed] == [was[key] for key in changed]


def test_a_version_2_run_keeps_its_defaults(stored, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(stored / "runs_v2", tmp_path / "runs"))
    config, before = load_run("next_item").config, stamps(Path("next_item"))
    config.train.refit, config.data.repeat_negatives = True, True
    config.data.split.ties = "together"
    assert "refit" not in train_and_evaluate(config, "next_item")
    assert stamps(Path("next_item")) == before
    config.train.num_epochs += 1
    assert "refit" not in train_and_evaluate(config, "next_item")
    assert read_json(Path("next_item/run.json"))["format_version"] == migrations.FORMAT_VERSION
    config.train.num_epochs += 1
    assert "refit" not in train_and_evaluate(config, "next_item")


def test_the_old_command_finds_a_version_1_run_and_trains_it_as_that_release_did(
    stored, tmp_path, caplog
):
    folder = shutil.copytree(stored / "run_v1", tmp_path / "run")
    for epochs in (2, 3, 3):
        train_and_evaluate(load_config("base.py", RUN_V1 | {"train.num_epochs": epochs}), folder)
        if epochs == 2:
            losses = ocp.metadata(folder / "checkpoints/12").custom_metadata["losses"]
            assert losses[-1] == [12, pytest.approx(LOSS_V1, abs=1e-5)]
    for kept in ("model.encoder_scale=1.0", "model.qk_norm=False"):
        assert re.search(f"so it keeps .*{kept}", caplog.text)
    assert read_json(folder / "run.json")["format_version"] == migrations.FORMAT_VERSION
    assert StoredRun.finished(folder).store.schema.spelling == "as_written"
    with pytest.raises(UserError, match="even_attention: was False, now True"):
        train_and_evaluate(load_config("base.py", RUN_V1 | {"model.even_attention": True}), folder)


def test_a_new_key_renames_no_run(monkeypatch):
    config, defaults = load_config("base.py:paper"), default_config()
    before = default_folder("x", config)
    config.unlock().model.new_key = defaults.model.new_key = 3
    monkeypatch.setattr(recipes, "default_config", lambda: defaults)
    assert default_folder("x", config) == before


def test_the_shop_is_the_same_data_on_a_processor_that_rounds_otherwise(monkeypatch):
    here, tanh = simulate(50, 20, 0), np.tanh
    monkeypatch.setattr(np, "tanh", lambda x: np.nextafter(tanh(x), 1))
    assert simulate(50, 20, 0) == here


@pytest.mark.parametrize("version", [1, 2])
def test_a_sweep_is_reused_whole(stored, tmp_path, version):
    folder = shutil.copytree(stored / f"sweep_v{version}", tmp_path / "sweep")
    saved = read_json(folder / "sweep.json")["experiment"]
    grid = {f"grid.{key}": values for key, values in saved["grid"].items()}
    experiment = load_experiment("position", saved["fixed"] | grid | {"seeds": saved["seeds"]})
    sweep_folder.claim(folder, experiment)
    settings = plan(experiment, folder)
    assert [trial.finished for setting in settings for trial in setting.trials] == [True] * 4
    summary = write_results(experiment, settings, folder)
    assert version > 1 or "An earlier release began this folder" in summary
    with (
        (folder / "results.csv").open() as new,
        (stored / f"sweep_v{version}" / "results.csv").open() as old,
    ):
        for now, then in zip(csv.DictReader(new), csv.DictReader(old), strict=True):
            assert then.items() <= now.items()
    trial = settings[0].trials[0].folder
    scores = load_run(trial).score(trial / "predictions.parquet")
    np.testing.assert_allclose(scores, scores_in(trial), atol=1e-5)


@pytest.mark.parametrize("update", ["touched", "dense"])
def test_a_sweep_and_a_run_keep_their_way_of_updating_tables(stored, tmp_path, update):
    folder = shutil.copytree(stored / "sweep_v2", tmp_path / "sweep")
    for path in folder.glob("trials/*/config.json"):
        path.write_text(path.read_text().replace('update": "dense"', f'update": "{update}"'))
    saved = read_json(folder / "sweep.json")["experiment"]
    grid = {f"grid.{key}": values for key, values in saved["grid"].items()}
    experiment = load_experiment("position", saved["fixed"] | grid | {"seeds": saved["seeds"]})
    trials = [trial for setting in plan(experiment, folder) for trial in setting.trials]
    assert [(t.finished, t.config.train.table_update) for t in trials] == [(True, update)] * 4
    today = load_config("base.py")
    assert as_begun(StoredRun(trials[0].folder), today).train.table_update == update


def test_a_version_1_baselines_sweep_keeps_its_six_models(stored, tmp_path):
    experiment = load_experiment("baselines", {"seeds": "0", "data.shop.users": 20})
    old, new = (plan(experiment, folder) for folder in (stored / "sweep_v1", tmp_path))
    assert [setting.group for setting in old] == list(experiment.paper_auc)
    assert {"GRU", "DIEN", "BST, even attention"} < {setting.group for setting in new}


def test_todays_timeline_recipe_finds_and_updates_a_version_2_run(stored, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(stored / "runs_v2", tmp_path / "runs"))
    config, today = load_run("timeline").config, load_config("log.py:timeline")
    keys = ("data.history", "data.live_counts", "data.columns.request", "train.request_weight")
    config.update_from_flattened_dict({key: today[key] for key in (*keys, "train.select_by")})
    before = read_json(Path("timeline/metrics.json"))
    assert train_and_evaluate(config, "timeline") == before
    config.train.init_from = "timeline"
    update = completed(config)
    assert (update.data.live_counts, update.data.history) == (False, "all")
