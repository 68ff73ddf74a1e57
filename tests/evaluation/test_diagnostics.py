"""The model attends, at the size of its other inputs, and a run says so when it does not."""

from functools import partial

import jax
import numpy as np
import pytest

from bst_jax import load_config, train_and_evaluate
from bst_jax.evaluation.diagnostics import diagnose, distance_from_even
from bst_jax.reports.run_report import model_warnings
from bst_jax.training.trainer import copy_params
from tests.helpers import (
    TINY,
    TINY_SHOP,
    log_config,
    random_events,
    trainer_of,
    write_csv,
)

UNSCALED = {"model.encoder_scale": 1.0, "model.qk_norm": False}


def test_the_distance_is_the_share_of_attention_that_has_to_move():
    mask_BL = np.array([[False, True], [False, False]])
    attention_BHT = np.array([[[0, 0.9, 0.1], [0, 0.5, 0.5]], [[0, 0, 1], [0, 0, 1]]])
    assert distance_from_even(attention_BHT, mask_BL) == pytest.approx(0.4 / 4)


@pytest.mark.parametrize(
    ("recipe", "options"),
    [("", {}), (":paper", {}), (":paper", {"model.num_blocks": 2, "model.readout": "mean"})],
)
def test_a_new_model_attends_and_drowns_no_input(recipe, options):
    config = load_config(f"base.py{recipe}", TINY_SHOP | options)
    trainer = trainer_of(config)
    found = diagnose(
        trainer.dataset, partial(trainer.inspect, copy_params(trainer.initial_state()))
    ).metrics
    assert found["attention_distance"] > 0.03
    sizes = found["mlp_input_sizes"]
    assert sizes["item feature shop"] == pytest.approx(0.01, rel=0.3)
    assert sizes["encoder"] == pytest.approx(config.model.encoder_scale, rel=0.3)


def test_a_run_reports_even_attention(tmp_path, caplog):
    config = log_config(write_csv(tmp_path / "log.csv", random_events()), UNSCALED)
    found = train_and_evaluate(config, tmp_path / "run")["diagnostics"]
    assert found["attention_distance"] < 0.001
    assert found["mlp_input_sizes"] == {"encoder": pytest.approx(1, rel=0.1)}
    report = (tmp_path / "run/report.html").read_text()
    assert "Attention is even" in caplog.text
    assert "Attention is even" in report
    assert f"{found['mlp_input_sizes']['encoder']:.4f}" in report


@pytest.mark.parametrize(
    ("distance", "control", "auc", "expected"),
    [
        (0.2, False, 0.71, []),
        (0.0, True, 0.71, []),
        (None, False, 0.70, ["test AUC 0.7000 against 0.7000"]),
        (0.005, False, 0.5, ["Attention is even", "no better than the item's click rate"]),
    ],
)
def test_warnings_follow_the_metrics(distance, control, auc, expected):
    metrics = {
        "valid": {"auc": 0.8, "item_rate_auc": 0.7},
        "test": {"auc": auc, "item_rate_auc": 0.7},
        "diagnostics": {"attention_distance": distance},
        "labelled": True,
        "predicts_labels": True,
    }
    warnings = model_warnings(metrics, control)
    assert all(part in warning for part, warning in zip(expected, warnings, strict=True))


def rule_log(path):
    """800 rows whose label follows a context column, nine times in ten."""
    rng = np.random.default_rng(1)
    events = [e | {"member": e["label"] ^ (rng.random() < 0.1)} for e in random_events(800)]
    return {"data.path": str(write_csv(path, events)), "data.features.context": "member"}


def test_the_defaults_train_a_small_log(tmp_path):
    metrics = train_and_evaluate(load_config("log.py", rule_log(tmp_path / "log.csv")), tmp_path)
    assert metrics["batch_size"] == 16
    assert metrics["test"]["auc"] > 0.8


@pytest.mark.parametrize(
    ("name", "options"), [("log.py", {"train.batch_size": 256}), ("log.py:paper", {})]
)
def test_a_batch_size_that_was_asked_for_is_kept(tmp_path, name, options):
    config = load_config(name, rule_log(tmp_path / "log.csv") | options)
    assert trainer_of(config).dataset.batch_size == 256


def test_a_run_learns_in_64_bit_mode(tmp_path):
    options = TINY | rule_log(tmp_path / "log.csv") | {"train.num_epochs": 8}
    with jax.enable_x64():
        metrics = train_and_evaluate(load_config("log.py", options), tmp_path)
    assert metrics["test"]["auc"] > 0.8
