"""Training on a log of requests: whole requests in a batch, their softmax, and what a run says."""

import json
import resource

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy.special import log_softmax

from bst_jax import UserError, load_config, load_dataset, load_run, train_and_evaluate
from bst_jax.data.batches import packing
from bst_jax.evaluation.pairing import paired_runs
from bst_jax.evaluation.request_metrics import NAMES, by_request
from bst_jax.training.losses import request_softmax
from tests.commands import finish, start
from tests.helpers import (
    NEXT_ITEM,
    START,
    TIMELINE,
    TINY,
    as_flags,
    impressions,
    scores_in,
    write_csv,
)

pytestmark = pytest.mark.filterwarnings("ignore::bst_jax.InputWarning")
SHOWN, VIEWED = impressions(requests=900)
SMALL = TIMELINE | {
    "model.mlp_dims": (32,),
    "data.columns.action": "action",
    "data.features.context": "device",
    "data.split.test_fraction": 0.3,
    "train.num_epochs": 3,
    "train.learning_rate": 0.01,
}


def config_of(folder, options=None, logs=(SHOWN, VIEWED), recipe="timeline"):
    paths = {
        f"data.{key}": str(write_csv(folder / f"{key}.csv", rows))
        for key, rows in zip(("path", "behaviour_path"), logs, strict=False)
    }
    return load_config(
        f"log.py:{recipe}", (SMALL if recipe == "timeline" else {}) | paths | (options or {})
    )


def test_the_softmax_is_that_of_each_request():
    logits = np.random.default_rng(0).normal(size=9).astype(np.float32) * 30
    labels = np.array([0, 1, 0, 1, 1, np.nan, 0, 0, 1], np.float32)
    starts, weights = np.isin(np.arange(9), [0, 3, 7, 8]), np.r_[[1.0] * 3, [2.0] * 4, 1, 0]
    first, second = log_softmax(logits[:3])[1], log_softmax(logits[[3, 4, 6]])[:2].mean()
    expected = -(3 * first + 2 * 3 * second) / 9
    assert request_softmax(logits, labels, weights, starts) == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize("name", ["timeline", "din"])
def test_each_part_of_a_batch_holds_whole_requests(tmp_path, monkeypatch, name):
    """Two requests share each instant here, and their rows are mixed."""
    monkeypatch.setattr(packing, "_EXAMPLES_PER_CHUNK", 500)
    both = SHOWN + [row | {"request_id": row["request_id"] + "b"} for row in SHOWN[:-1]]
    both = [row | {"device": row["request_id"]} for row in both]
    np.random.default_rng(0).shuffle(both)
    options = {"model.name": name, "train.id_dropout_rate": 0, "train.batch_size": 16}
    dataset = load_dataset(config_of(tmp_path, options, (both, VIEWED)))
    store, stream, sizes = dataset.store, dataset.stream, {}
    for step in range(stream.steps_per_epoch):
        for part in (slice(0, 2), slice(2, 4)):
            batch, (_, weights, starts) = stream.batches(step, 1, part)
            codes, starts = batch.target["feature_0"][weights > 0, 0], starts[weights > 0]
            for request in np.split(codes, np.flatnonzero(starts)[1:]):
                (code,) = set(request)
                assert sizes.setdefault(code, len(request)) == len(request)
    codes, counts = np.unique(store.arrays["feature_0"][store.train_rows], return_counts=True)
    assert sizes == dict(zip(codes, counts, strict=True))


def requests_of(sizes):
    """Returns a table of requests that have these numbers of rows, in this order."""
    rng = np.random.default_rng(0)
    requests = np.repeat(np.arange(len(sizes)), sizes)
    columns = {
        "request_id": requests,
        "user_id": requests % 7,
        "item_id": np.concatenate([rng.choice(6000, size, replace=False) for size in sizes]),
        "timestamp": START + 600 * requests,
        "label": (rng.random(len(requests)) < 0.2).astype(int),
    }
    return pa.table(columns)


@pytest.mark.parametrize("name", ["timeline", "din"])
@pytest.mark.parametrize(
    ("sizes", "batch_size", "part"),
    [
        ([5000] * 6 + [5] * 500, 16, 5),
        ([5000] * 6 + [5] * 500, 1024, 256),
        ([5000] * 6 + [5] * 500, 8192, 2048),
        ([700] * 20, 64, 16),
        # The parts of these logs must stay as they are, or a stored run would resume otherwise.
        ([256] + [5] * 500, 16, 256),
        ([700] + [5] * 500, 1024, 256),
        ([700] * 20, 1024, 700),
    ],
)
def test_long_requests_are_cut_so_that_a_step_follows_the_batch_size(name, sizes, batch_size, part):
    options = {"model.name": name, "train.batch_size": batch_size, "train.min_epoch_steps": 0}
    options |= {"data.split.valid_fraction": 0.01, "data.split.test_fraction": 0.01}
    events = requests_of([*sizes, *[5] * 50])
    dataset = load_dataset(load_config("log.py:timeline", TIMELINE | options), events=events)
    assert dataset.batch_size == 4 * part


def test_long_requests_are_trained_scored_and_measured_in_little_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (10**9, -1))
    events = requests_of(([5] * 20 + [5000]) * 4 + ([5] * 210 + [5000]) * 2)
    options = {"train.batch_size": 256, "train.max_steps": 4}
    options |= {"data.split.valid_fraction": 0.2, "data.split.test_fraction": 0.2}
    config = load_config("log.py:timeline", TIMELINE | options)
    dataset = load_dataset(config, events=events)
    weights = [supervision.weights for _, supervision in dataset.batches("train")]
    assert {len(batch) for batch in weights} == {256}
    repeated = np.count_nonzero(weights) - len(dataset.splits["train"])
    assert 0 <= repeated < 256  # An epoch's last batch is filled up with parts of its first.

    metrics = train_and_evaluate(config, tmp_path, events=events)
    rows = pq.read_table(tmp_path / "predictions.parquet")
    requests = np.unique(rows["request_id"], return_inverse=True)[1]
    assert np.bincount(requests).max() == 5000
    whole = by_request(rows["label"].to_numpy(), rows["score"].to_numpy(), requests)[1]
    assert metrics["test"]["requests"]["auc"] == pytest.approx(whole["auc"].mean())
    rescored = load_run(tmp_path).score(rows.drop_columns("score"))
    np.testing.assert_allclose(rescored, rows["score"], atol=1e-5)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("requests")
    return folder / "run", train_and_evaluate(config_of(folder), folder / "run")


def test_a_run_learns_the_order_and_measures_it_beside_the_rules(run):
    folder, metrics = run
    own, rows = metrics["test"]["requests"], pq.read_table(folder / "predictions.parquet")
    labels, requests = (
        rows["label"].to_numpy(),
        np.unique(rows["request_id"], return_inverse=True)[1],
    )
    found = by_request(labels, rows["score"].to_numpy(), requests)[1]
    assert [own[name] for name in NAMES] == pytest.approx([found[n].mean() for n in NAMES])
    assert own["count"] == requests.max() + 1 and own["auc"] > 0.8
    assert metrics["valid"]["calibration"] == pytest.approx(1, abs=1e-4)
    assert 0.9 < metrics["test"]["calibration"] < 1.1
    assert own["intervals"]["auc"][0] < own["auc"] < own["intervals"]["auc"][1]

    pairs = [*zip(rows["request_id"].to_pylist(), rows["item_id"].to_pylist(), strict=True)]
    places = {(row["request_id"], row["item_id"]): row["position"] for row in SHOWN}
    viewed = {
        (f"r{(e['timestamp'] - START + 5) // 50}", e["item_id"])
        for e in VIEWED
        if e["timestamp"] % 50
    }
    shown = -np.array([places[pair] for pair in pairs])
    latest = np.where([pair in viewed for pair in pairs], 1, shown)
    for name, scores in (("order_shown", shown), ("latest_item", latest)):
        expected = by_request(labels, scores, requests)[1]["auc"].mean()
        assert own["baselines"][name]["auc"] == pytest.approx(expected)
    assert own["baselines"]["order_shown"]["model_gain"]["auc"][0] > 0.1
    for by in ("item", "user", "history length", "device"):
        assert sum(each["count"] for each in own["slices"] if each["by"] == by) == own["count"]
    worth = metrics["diagnostics"]["input_worth"]
    assert max(worth, key=worth.get) in ("the user's counts", "the history")
    assert abs(worth["context features"]) < 0.03
    page = (folder / "report.html").read_text()
    assert "the latest item first" in page and "device: phone" in page


def test_the_requests_pick_the_checkpoint_and_pair_runs(run, tmp_path):
    folder, metrics = run
    validations = json.loads((folder / "validations.json").read_text())
    assert metrics["best_step"] == max(validations, key=lambda v: v["requests"]["auc"])["step"]
    noise = pq.read_table(folder / "predictions.parquet")
    pq.write_table(
        noise.drop("score").append_column("score", pa.repeat(0.5, len(noise))),
        tmp_path / "predictions.parquet",
    )
    difference = paired_runs([[folder]], [[tmp_path]], "requests.auc")
    assert difference.mean == pytest.approx(metrics["test"]["requests"]["auc"] - 0.5)


def test_two_devices_train_like_one(tmp_path):
    options = SMALL | {"model.dropout_rate": 0.0, "train.max_steps": 10}
    config = config_of(tmp_path, options)
    options |= {f"data.{key}": config.data[key] for key in ("path", "behaviour_path")}
    flags = [
        "--config=configs/log.py:timeline",
        f"--workdir={tmp_path / 'two'}",
        *as_flags(options),
    ]
    two = start("bst_jax.main", *flags, JAX_NUM_CPU_DEVICES="2")
    train_and_evaluate(config, tmp_path / "one")
    assert "the model, as served" in finish(two)
    np.testing.assert_allclose(scores_in(tmp_path / "two"), scores_in(tmp_path / "one"), atol=1e-4)


def test_a_log_of_noise_gives_one_half(tmp_path):
    logs = impressions(requests=900, noise=True)
    viewed = [
        event for event in logs[1] if event["timestamp"] % 50 == 0 or event["action"] == "view"
    ]
    own = train_and_evaluate(config_of(tmp_path, logs=(logs[0], viewed)), tmp_path / "run")["test"]
    assert own["requests"]["auc"] == pytest.approx(0.5, abs=0.06)


def test_an_update_and_its_refit_keep_the_earlier_behaviour(run, tmp_path):
    shown, viewed = impressions(requests=1100)
    newer = [[e for e in log if e["timestamp"] > START + 50 * 880 + 1] for log in (shown, viewed)]
    options = {"train.init_from": str(run[0]), "train.refit": True}
    metrics = train_and_evaluate(config_of(tmp_path, options, newer), tmp_path / "run")
    assert min(own["test"]["requests"]["auc"] for own in (metrics, metrics["parent"])) > 0.75
    schema = json.loads((tmp_path / "run/store/facts.json").read_text())
    assert (schema["splits"]["train"]["events"], schema["behaviour_events"]) == (
        len(shown),
        len(viewed),
    )
    rows = shown[-20:]
    model, blank = load_run(tmp_path / "run"), dict.fromkeys([*shown[0], "action"])
    given = model.score(rows, [blank | event for event in shown + viewed])
    np.testing.assert_allclose(model.score(rows), given, atol=1e-5)


@pytest.mark.parametrize(("recipe", "sizes"), [("", TINY), ("next_item", NEXT_ITEM)])
def test_behaviour_is_history_and_no_example_in_a_log_without_labels(tmp_path, recipe, sizes):
    bought = [
        {k: row[k] for k in ("user_id", "item_id", "timestamp")} for row in SHOWN if row["label"]
    ]
    config = config_of(tmp_path, sizes, (bought, VIEWED), recipe)
    dataset = load_dataset(config)
    assert sum(len(split.events) for split in dataset.splits.values()) == len(bought)
    batch, _ = next(dataset.batches("test"))
    assert (batch.history["action"][:, -1] == 4).all() and 3 in batch.history["action"]
    train_and_evaluate(config, tmp_path / "run")
    model, rows = load_run(tmp_path / "run"), bought[-9:]
    marked = [e | {"is_behaviour": log is VIEWED} for log in (bought, VIEWED) for e in log]
    np.testing.assert_allclose(model.score(rows), model.score(rows, marked), atol=1e-6)


@pytest.mark.parametrize(
    ("options", "viewed", "cause"),
    [
        ({"data.columns.request": "impression"}, VIEWED, "no column 'impression'"),
        ({}, [e | {"user_id": "visitor" + e["user_id"][1:]} for e in VIEWED], "shares no user id"),
        ({}, [{"user_id": "u1", "item_id": "i1"}], "behaviour_path.csv has no column 'timestamp'"),
    ],
)
def test_a_log_that_cannot_be_meant_is_refused(tmp_path, options, viewed, cause):
    with pytest.raises(UserError, match=cause):
        load_dataset(config_of(tmp_path, options, (SHOWN, viewed)))


def test_an_id_that_comes_back_after_a_pause_is_a_new_request(tmp_path):
    shown = [row | {"request_id": int(row["request_id"][1:]) % 40} for row in SHOWN]
    splits = load_dataset(config_of(tmp_path, logs=(shown, VIEWED))).splits.values()
    assert sum(len(split.request_edges) - 1 for split in splits) == 900


def test_requests_without_times_stay_whole_in_a_shuffled_file(tmp_path):
    rows = [{k: x for k, x in row.items() if k != "timestamp"} | {"past": "i1|i2"} for row in SHOWN]
    np.random.default_rng(0).shuffle(rows)
    options = {"data.columns.item_history": "past", "data.columns.action": ""}
    dataset = load_dataset(config_of(tmp_path, options, (rows,)))
    assert sum(len(split.request_edges) - 1 for split in dataset.splits.values()) == 900


def test_a_log_to_which_no_rule_applies_says_so(tmp_path):
    keys = {"data.columns.item_history": "past", "data.columns.position": ""}
    config = load_config("log.py", TINY | keys | {"model.position": "index"})
    metrics = train_and_evaluate(config, tmp_path, events=[r | {"past": "i1|i2"} for r in SHOWN])
    assert metrics["test"]["requests"]["baselines"] == {}
    assert "No simple rule applies" in (tmp_path / "report.html").read_text()
