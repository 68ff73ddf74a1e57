"""One model predicts several labels, any of which may be missing."""

import csv

import jax
import numpy as np
import optax
import pyarrow.parquet as pq
import pytest

from bst_jax import Supervision, UserError, load_dataset, load_run, train_and_evaluate
from bst_jax.core.batch import UNKNOWN
from bst_jax.core.files import read_json
from bst_jax.evaluation.row_metrics import auc
from bst_jax.evaluation.rows import item_click_rates
from bst_jax.model import Outputs
from bst_jax.reports.log_checks.leaks import leaking_features
from bst_jax.training.losses import batch_loss
from tests.commands import run_command
from tests.helpers import TIMELINE, assert_trees_equal, log_config, random_events, write_csv

# An item's number decides its click, and its category its like.
EVENTS = [
    {key: value for key, value in e.items() if key != "label"}
    | {"click": int(e["item_id"][1:]) % 2 if at % 7 else None}
    | {"like": int(e["category"] == "c1") if at % 3 else "NA"}
    for at, e in enumerate(random_events(600, items=20))
]
LABELS = {"data.columns.labels": "click,like"}


def config_of(folder, overrides=None, events=EVENTS):
    return log_config(write_csv(folder / "log.csv", events), LABELS | (overrides or {}))


@pytest.fixture(scope="module", params=["bst", "timeline"])
def run(tmp_path_factory, request):
    folder = tmp_path_factory.mktemp("outcomes")
    options = {"train.num_epochs": 6, "train.learning_rate": 0.03, "train.patience": 0}
    options |= {"train.evals_per_epoch": 1, "train.average_decay": 0.0}
    train_and_evaluate(
        config_of(folder, (TIMELINE if request.param == "timeline" else {}) | options),
        folder / "run",
    )
    return folder / "run"


def test_each_outcome_has_its_metrics_on_the_rows_that_have_it(run):
    rows, test = pq.read_table(run / "predictions.parquet"), read_json(run / "metrics.json")["test"]
    assert rows["score"] == rows["score_click"] and rows["label"] == rows["label_click"]
    assert test["auc"] == test["outcomes"]["click"]["auc"] > 0.9 and len(rows) == 60
    for name, metrics in test["outcomes"].items():
        known = rows.filter(rows[f"label_{name}"].is_valid())
        assert metrics["rows"] == len(known) < 60
        assert metrics["auc"] == auc(
            *(known[f"{part}_{name}"].to_numpy() for part in ("label", "score"))
        )
    assert test["outcomes"]["like"]["auc"] > 0.7
    assert "test, like" in (run / "report.html").read_text()


def test_scoring_and_ranking_give_each_outcome(run):
    model, rows = load_run(run), pq.read_table(run / "predictions.parquet")
    for history in (None, EVENTS):
        scores = model.score(rows, history, outcome="like")
        np.testing.assert_allclose(scores, rows["score_like"], atol=1e-5)
    items = [f"i{n}" for n in range(20)]
    ranked = model.rank(items, user="u1", weights={"like": 3, "click": -1})
    click, like, score = (
        ranked[name].to_numpy() for name in ("score_click", "score_like", "score")
    )
    assert score == pytest.approx(3 * like - click) and (np.diff(score) <= 0).all()
    with pytest.raises(UserError, match="no outcome 'buy'"):
        model.rank(items, user="u1", weights={"buy": 1})


@pytest.mark.parametrize("run", ["bst"], indirect=True)
def test_predict_writes_a_column_for_each(run, tmp_path):
    flags = [f"--input={run / 'predictions.parquet'}", f"--output={tmp_path / 'out.csv'}"]
    run_command("bst_jax.predict", f"--workdir={run}", *flags)
    for row in csv.DictReader((tmp_path / "out.csv").open()):
        assert float(row["score_like"]) == pytest.approx(float(row["input_score_like"]), abs=1e-5)


def test_the_loss_weighs_the_labels_and_skips_missing_ones():
    labels = {"a": np.array([1, np.nan, 0]), "b": np.array([np.nan, np.nan, 1])}

    def loss(logits):
        cross_entropy, outputs = optax.sigmoid_binary_cross_entropy, Outputs(logits, None, {})
        return batch_loss(cross_entropy, {"a": 1, "b": 6}, 0.0, outputs, Supervision(labels, None))

    value, gradient = jax.value_and_grad(loss)({"a": np.zeros(3), "b": np.zeros(3)})
    assert value == pytest.approx(8 * np.log(2) / 3)
    np.testing.assert_allclose([*gradient["a"], *gradient["b"]], [-1 / 6, 0, 1 / 6, 0, 0, -1], 1e-6)


def test_no_outcome_of_a_row_is_its_input(tmp_path):
    def last_batch(events):
        dataset = load_dataset(config_of(tmp_path, None, events))
        rows = np.array([dataset.store.times.argmax()])
        split = dataset.splits["test"]
        return dataset.batcher.gather(split.take(np.flatnonzero(split.events == rows[0])))

    last = max(EVENTS, key=lambda e: e["timestamp"])
    batches = [
        last_batch([e | {"click": x, "like": x} if e is last else e for e in EVENTS])
        for x in (0, 1)
    ]
    assert_trees_equal(*batches)
    for key in ("data.features.context", "data.columns.category"):
        with pytest.raises(UserError, match=f"{key} has 'like'.*cannot be its input"):
            load_dataset(config_of(tmp_path, {key: "like"}))


def test_a_column_that_gives_any_outcome_away_is_warned_of(tmp_path):
    dataset = load_dataset(config_of(tmp_path, {"data.split.valid_fraction": 0.3}))
    (warning,) = leaking_features(dataset)
    assert "'category' alone predicts 'like'" in warning


def test_a_row_that_differs_in_a_later_outcome_is_no_repeat(tmp_path):
    liked = [e | {"like": 1} for e in EVENTS if e["like"] == 0][:50]
    config = config_of(tmp_path, {"data.drop_repeats": True}, EVENTS + liked + EVENTS[:7])
    assert load_dataset(config).store.schema.dropped == {"an earlier copy": 7}


def test_a_rule_that_leaves_an_outcome_one_class_is_refused(tmp_path):
    rated = [e | {"click": 5 * (e["click"] or 0)} for e in EVENTS]
    with pytest.raises(UserError, match="no training row has the label 1 in 'like'"):
        load_dataset(config_of(tmp_path, {"data.label.threshold": 4}, rated))


def test_a_past_event_without_the_first_label_has_an_unknown_action(tmp_path):
    store = load_dataset(config_of(tmp_path)).store
    assert (store.arrays["action"] == UNKNOWN).sum() == sum(e["click"] is None for e in EVENTS)


def test_a_missing_label_lowers_no_click_rate(tmp_path):
    store = load_dataset(config_of(tmp_path)).store
    rows = store.rows_with_main_label(store.train_rows)
    shown = np.bincount(store.items[rows])
    clicked = np.array([int(item[1:]) % 2 for item in store.tables["item"]["value"].to_pylist()])
    expected = (shown * clicked + 10 * store.labels[rows].mean()) / (shown + 10)
    assert len(rows) < len(store.train_rows) and item_click_rates(store) == pytest.approx(expected)


def test_one_label_in_the_list_is_the_usual_run(tmp_path):
    events = [e for e in EVENTS if e["click"] is not None]
    dataset = load_dataset(config_of(tmp_path, {"data.columns.labels": "click"}, events))
    assert list(next(dataset.batches())[1].labels) == ["label"]


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"data.columns.labels": "click,item_id"}, "column 'item_id', has values such as"),
        ({"data.columns.labels": "click,buy"}, "no column 'buy'"),
        ({"data.columns.labels": "click,click"}, "twice"),
        ({"train.label_weights": "1,2,3"}, "train.label_weights"),
    ],
)
def test_bad_labels_name_their_cause(tmp_path, overrides, cause):
    with pytest.raises(UserError, match=cause):
        load_dataset(config_of(tmp_path, overrides))
