"""Two hundred rounds on simulated logs, and the guard that watches them."""

import itertools
import warnings

import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy.special import expit
from scipy.stats import rankdata

from bst_jax import InputWarning, load_config, load_run, train_and_evaluate
from bst_jax.learning import learner
from tests.helpers import TINY, assert_trees_equal
from tests.learning.logs import PERIOD, START, twin, weights

ROWS = 32  # in a period
VALID, TEST, CHANGE, END = 150, 170, 270, 370  # These count periods.
OPTIONS = TINY | {
    "model.name": "wdl",
    "data.split.valid_start": str(START + VALID * PERIOD),
    "data.split.test_start": str(START + TEST * PERIOD),
    "train.num_epochs": 4,
    "train.learning_rate": 0.01,
    "train.learn_every": float(PERIOD),
    "train.refit": True,
    "train.ranking_k": (),
}


def log(kind, start=0, stop=END):
    """Each item has its own click rate. If the log is "changing", those are reversed at CHANGE."""
    rng = np.random.default_rng(0)
    periods = np.arange(END * ROWS) // ROWS
    users, items = rng.integers(40, size=(2, len(periods)))
    appeal = np.linspace(-2, 2, 40)[items] * (kind != "noise")
    appeal[(periods >= CHANGE) & (kind == "changing")] *= -1
    columns = {"user_id": users, "item_id": items, "category": items % 5}
    columns["timestamp"] = START + np.arange(len(periods)) * PERIOD // ROWS
    columns["label"] = (rng.random(len(periods)) < expit(appeal - 0.5)).astype(int)
    return pa.table(columns).slice(start * ROWS, (stop - start) * ROWS)


def train(folder, events):
    metrics = train_and_evaluate(load_config("log.py", OPTIONS), folder, events=events)
    return metrics, pq.read_table(folder / "predictions.parquet").sort_by("timestamp")


def auc(rows, column):
    is_positive = rows["label"].to_numpy() == 1
    mean_rank = rankdata(rows[column])[is_positive].mean()
    return (mean_rank - (is_positive.sum() + 1) / 2) / (~is_positive).sum()


def calibration(rows, column):
    return np.sum(rows[column].to_numpy()) / np.sum(rows["label"].to_numpy())


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    """A model that has learned the steady log's first test periods."""
    folder = tmp_path_factory.mktemp("steady")
    train(folder, log("steady", stop=TEST + 10))
    return load_run(folder)


def test_on_a_steady_log_learning_does_no_harm(tmp_path):
    metrics, rows = train(tmp_path, log("steady"))
    assert metrics["learning"]["rounds"] > 200
    assert metrics["learning"]["examples"] == (END - VALID) * ROWS
    assert len(metrics["learning"]["setbacks"]) <= 1
    assert metrics["test"]["auc"] > 0.73
    assert metrics["test"]["replay"]["auc"] == pytest.approx(auc(rows, "replay_score"), abs=1e-4)
    for some in (rows, rows.slice(150 * ROWS)):
        assert auc(some, "replay_score") > auc(some, "score") - 0.01
        assert calibration(some, "replay_score") == pytest.approx(1, abs=0.05)


def test_when_tastes_change_the_model_that_learns_recovers(tmp_path):
    _, rows = train(tmp_path, log("changing"))
    before, last = rows.slice(0, 100 * ROWS), rows.slice(170 * ROWS)
    assert auc(last, "score") < 0.3
    assert auc(last, "replay_score") > auc(before, "score") - 0.05
    assert calibration(last, "replay_score") == pytest.approx(1, abs=0.1)
    assert auc(last.append_column("now", [load_run(tmp_path).score(last)]), "now") > 0.73


def test_a_log_of_noise_gives_an_auc_of_a_half(tmp_path):
    metrics, _ = train(tmp_path, log("noise", stop=CHANGE))
    assert metrics["test"]["replay"]["auc"] == pytest.approx(0.5, abs=0.03)  # 3 standard errors


def spoil_steps(monkeypatch, factor, numbers):
    """Multiplies the learning rate of some steps, which are numbered from 0."""
    step_size, counter = learner.StepSize, itertools.count()

    def spoiled(rate, *rest):
        return step_size(rate * (factor if next(counter) in numbers else 1), *rest)

    monkeypatch.setattr(learner, "StepSize", spoiled)


SPOILERS = pytest.mark.parametrize(
    ("factor", "cause", "words"), [(1e3, "harm", "worse"), (np.nan, "nan", "not a number")]
)


@SPOILERS
def test_a_loaded_model_goes_back_to_its_good_weights(loaded, monkeypatch, factor, cause, words):
    model, rows = twin(loaded), log("steady", TEST + 10, TEST + 20)
    for period in range(9):
        model.observe(rows.slice(period * ROWS, ROWS))
        model.learn()
    good = jax.device_get(model._saved.learner.state.good.params())

    model.observe(rows.slice(9 * ROWS))
    with monkeypatch.context() as patch, pytest.warns(InputWarning, match=words) as caught:
        spoil_steps(patch, factor, [0])
        assert model.learn() > 0
    assert [warning.filename for warning in caught] == [__file__]
    assert_trees_equal(weights(model), jax.tree.map(lambda x: x[0], good))
    assert np.isfinite(model.score(rows)).all()

    later = log("steady", TEST + 20, TEST + 50)
    model.observe(later)
    model.learn()
    assert auc(later.append_column("now", [model.score(later)]), "now") > 0.72


@SPOILERS
def test_a_run_records_a_setback_and_warns(tmp_path, monkeypatch, caplog, factor, cause, words):
    monkeypatch.setattr(
        "bst_jax.learning.split_replays.choose_rate", lambda trial, _: trial(0.3)[1]
    )
    spoil_steps(monkeypatch, factor, [30])
    metrics, rows = train(tmp_path, log("steady", stop=TEST + 40))
    (setback,) = metrics["learning"]["setbacks"]
    assert setback["cause"] == cause
    assert "last good weights" in caplog.text
    assert auc(rows, "replay_score") > auc(rows, "score") - 0.01
    assert np.isfinite(load_run(tmp_path).score(rows)).all()


def test_a_rate_that_is_always_absurd_leaves_a_good_model(loaded, monkeypatch):
    model, rows = twin(loaded), log("steady", TEST + 10, TEST + 70)
    spoil_steps(monkeypatch, 300, range(1000))
    model.observe(rows)
    with pytest.warns(InputWarning, match="worse"):
        model.learn()
    later = log("steady", TEST + 70)
    aucs = [auc(later.append_column("now", [m.score(later)]), "now") for m in (loaded, model)]
    assert aucs[1] > aucs[0] - 0.05


def test_labels_that_make_no_sense_are_warned_of_and_ordinary_ones_are_not(loaded):
    events = log("steady", TEST + 10, TEST + 40)
    model = twin(loaded)
    model.observe(events)
    with warnings.catch_warnings(action="error"):
        assert model.learn() > 0

    model = twin(loaded)
    model.observe(events.set_column(4, "label", [1 - events["label"].to_numpy()]))
    with pytest.warns(InputWarning, match="lies far from its usual level"):
        model.learn()
