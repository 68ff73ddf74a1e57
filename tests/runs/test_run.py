"""Whole runs, and what they leave in their folder."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest

from bst_jax import train_and_evaluate
from bst_jax.core.errors import UserError
from bst_jax.evaluation.row_metrics import auc
from bst_jax.runs.staging import locked
from bst_jax.training.progress import Progress
from tests.helpers import START, log_config, random_events, scores_in, shop_config, write_csv

pytestmark = pytest.mark.figures
OPTIONS = {"data.split.test_start": START + 60 * 1000, "train.batch_size": 256, "model.user_dim": 2}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A run with 1,001 test rows. The last two differ only in an item that training never saw."""
    folder = tmp_path_factory.mktemp("run")
    events = sorted(random_events(2001), key=lambda event: event["timestamp"])
    events[-2:] = [events[-1] | {"item_id": name} for name in ("new 1", "new 2")]
    config = log_config(write_csv(folder / "<b>log.csv", events), OPTIONS)
    return config, folder / "out", events[1000:], train_and_evaluate(config, folder / "out")


def changed(config, overrides):
    return log_config(config.data.path, OPTIONS | overrides)


def test_predictions_hold_every_test_row_in_order(run):
    _, workdir, events, metrics = run
    table = pq.read_table(workdir / "predictions.parquet")
    columns = ["user_id", "item_id", "timestamp", "label"]
    expected = [{k: e[k] for k in columns} for e in sorted(events, key=lambda e: e["user_id"])]
    assert table.column_names == [*columns, "score"]
    assert table.select(columns).to_pylist() == expected
    assert metrics["test"]["rows"] == 1001
    assert metrics["test"]["auc"] == auc(table["label"].to_numpy(), scores_in(workdir))


def test_items_seen_only_in_test_score_alike(run):
    rows = pq.read_table(run[1] / "predictions.parquet").to_pylist()
    first, second = (row["score"] for row in rows if row["item_id"].startswith("new"))
    assert first == pytest.approx(second, abs=1e-7)


def test_the_folder_holds_its_files(run):
    config, workdir, _, metrics = run
    assert json.loads((workdir / "metrics.json").read_text()) == metrics
    assert (metrics["steps"], metrics["devices"], metrics["resumed_from_step"]) == (4, 1, 0)
    assert json.loads((workdir / "config.json").read_text())["data"]["path"] == config.data.path
    assert b"valid/auc" in next((workdir / "tensorboard").iterdir()).read_bytes()
    report = (workdir / "report.html").read_text()
    assert f"{metrics['test']['auc']:.4f}" in report
    assert report.count("<img") == report.count('src="data:') >= 5
    assert "&lt;b&gt;log.csv" in report
    assert "<b>" not in report


def test_scores_follow_the_seed(run, tmp_path):
    config, workdir, *_ = run
    train_and_evaluate(config, tmp_path / "same")
    train_and_evaluate(changed(config, {"seed": 1}), tmp_path / "other")
    assert (scores_in(tmp_path / "same") == scores_in(workdir)).all()
    assert not np.allclose(scores_in(tmp_path / "other"), scores_in(workdir))


def test_test_rows_can_stay_unscored_until_asked_for(run, tmp_path):
    config, workdir, *_ = run
    assert "test" not in train_and_evaluate(
        changed(config, {"train.evaluate_test": False}), tmp_path
    )
    assert not (tmp_path / "predictions.parquet").exists()
    assert train_and_evaluate(config, tmp_path)["resumed_from_step"] == 4
    assert (scores_in(tmp_path) == scores_in(workdir)).all()


def test_training_longer_equals_training_long(run, tmp_path):
    longer = changed(run[0], {"train.num_epochs": 3, "train.patience": 0})
    train_and_evaluate(changed(run[0], {"train.max_steps": 3, "train.patience": 0}), tmp_path / "a")
    resumed, whole = (train_and_evaluate(longer, tmp_path / name) for name in "ab")
    assert (resumed["resumed_from_step"], resumed["steps"]) == (3, 12)
    assert resumed["valid"] == whole["valid"]
    assert (scores_in(tmp_path / "a") == scores_in(tmp_path / "b")).all()


def test_validation_stops_the_run_and_picks_the_weights(run, tmp_path):
    metrics = train_and_evaluate(
        changed(run[0], {"train.num_epochs": 50, "train.patience": 2}), tmp_path / "a"
    )
    assert metrics["steps"] == metrics["best_step"] + 4
    cut = {"train.num_epochs": 50, "train.max_steps": metrics["best_step"]}
    train_and_evaluate(changed(run[0], cut), tmp_path / "b")
    assert (scores_in(tmp_path / "a") == scores_in(tmp_path / "b")).all()


def test_patience_counts_evaluations_since_the_best():
    history = Progress(
        evaluations=[{"auc": a, "step": s} for s, a in enumerate([0.6, 0.7, 0.7, 0.6])]
    )
    assert [history.stalled(patience) for patience in (0, 2, 3)] == [False, True, False]


def test_a_finished_run_is_kept(run, tmp_path):
    config, workdir, _, metrics = run
    assert train_and_evaluate(config, workdir) == metrics
    with pytest.raises(UserError, match="seed: was 0, now 1"):
        train_and_evaluate(changed(config, {"seed": 1}), workdir)
    with pytest.raises(UserError, match="data that has changed"):
        train_and_evaluate(log_config(write_csv(tmp_path / "log.csv", random_events())), workdir)
    with locked(workdir), pytest.raises(UserError, match="in use"):
        train_and_evaluate(changed(config, {"train.num_epochs": 99}), workdir)


@pytest.mark.parametrize(
    ("name", "text"),
    [("report.html", "mine"), ("run.json", "mine"), ("run.json", "{}"), ("run.json", "[1]")],
)
def test_a_users_files_are_not_overwritten(run, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=r"not a run's folder|not written by bst_jax"):
        train_and_evaluate(run[0], tmp_path)
    assert (tmp_path / name).read_text() == text


def test_a_diverging_run_says_so(run, tmp_path):
    with pytest.raises(UserError, match=r"NaN.*train.learning_rate"):
        train_and_evaluate(changed(run[0], {"train.learning_rate": 1e30}), tmp_path)
    assert not (tmp_path / "metrics.json").exists()


def test_weights_that_undo_down_sampling_give_a_calibration_of_their_own(tmp_path):
    events = [e | {"weight": 1 if e["label"] else 4} for e in random_events()]
    config = log_config("", {"data.columns.weight": "weight"})
    metrics = train_and_evaluate(config, tmp_path, events=events)["test"]
    labels = pq.read_table(tmp_path / "predictions.parquet")["label"].to_numpy()
    expected = np.where(labels, 1, 4) @ scores_in(tmp_path) / labels.sum()
    assert metrics["weighted_calibration"] == pytest.approx(expected)
    assert "Weighted calibration" in (tmp_path / "report.html").read_text()


def test_a_seed_keeps_its_scores(tmp_path):
    """The figures are those of commit a6c3635. They hold the whole of training's arithmetic."""
    metrics = train_and_evaluate(shop_config(), tmp_path)
    assert metrics["valid"]["logloss"] == pytest.approx(0.6845601, abs=1e-5)
    assert metrics["test"]["logloss"] == pytest.approx(0.6896872, abs=1e-5)
