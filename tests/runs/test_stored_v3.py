"""The runs and the exports that commit 6f5a20e wrote, from simulated logs.

Beside each run lie the scores that this commit gave to all the rows of its log. Never write these
again: a new format adds its own beside them.
"""

import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pyarrow.parquet as pq
import pytest
from jax import export

from bst_jax import InputWarning, load_config, load_run, train_and_evaluate
from bst_jax.core.files import read_json
from bst_jax.exporting.writing import write_jax, write_vectors
from bst_jax.serving.saved import open_run
from tests.helpers import START, assert_delivers_what_it_learned

LOGS = {
    "timeline": "all_impressions.parquet",  # with requests, positions, behaviour and a refit
    "delayed": "all_impressions.parquet",  # with data.outcome_delay=600, and no refit
    "updated": "all_impressions.parquet",
    "next_item": "purchases.parquet",  # with its second stage
}


@pytest.fixture(autouse=True)
def in_a_copy(stored, tmp_path, monkeypatch):
    """The runs' configs name their logs by relative paths."""
    monkeypatch.chdir(shutil.copytree(stored / "runs_v3", tmp_path / "runs"))


@pytest.mark.parametrize("name", LOGS)
def test_a_run_scores_as_it_did(name):
    scores = load_run(name).score(LOGS[name])
    np.testing.assert_allclose(scores, np.load(f"{name}_scores.npy"), 1e-4)


def test_both_stages_recommend_as_they_did():
    top = load_run("next_item").recommend(k=5)
    expected = pq.read_table("next_item_top.parquet")
    assert top.drop_columns("score") == expected.drop_columns("score")
    np.testing.assert_allclose(top["score"], expected["score"], 1e-4)


@pytest.mark.parametrize(
    ("name", "refit"), [("timeline", True), ("delayed", False), ("next_item", False)]
)
def test_a_run_can_be_updated(name, refit):
    config = load_run(name).config
    config.train.init_from = name
    config.train.refit = refit
    if name != "next_item":
        config.data.path = "all_impressions.parquet"
        config.data.behaviour_path = "all_views.parquet"
        events = None
    else:
        events = pq.read_table("purchases.parquet").to_pandas()
        events["timestamp"] += 100 * 86_400
    metrics = train_and_evaluate(config, "update", events=events)
    assert metrics["parent"]["folder"].endswith(name) and metrics["steps"] > 0
    assert_delivers_what_it_learned(Path("update"), refit)


def test_todays_recipe_updates_a_run_that_reads_the_position():
    config = load_run("timeline").config
    today = load_config("log.py:timeline")
    keys = ("data.position_bias", "model.quantile_scale")
    assert not any(config[key] == today[key] for key in keys)
    config.update_from_flattened_dict({key: today[key] for key in keys})

    config.train.init_from = "timeline"
    config.data.path = "all_impressions.parquet"
    config.data.behaviour_path = "all_views.parquet"
    train_and_evaluate(config, "update")
    assert not any(load_run("update").config[key] for key in keys)


def test_a_run_that_reads_the_position_warns_of_a_request_without_it():
    with pytest.warns(InputWarning, match="each candidate's 'position'"):
        load_run("timeline").rank({"item_id": ["i12", "i13"], "price": [20, 30]}, user="u1")


@pytest.mark.parametrize("name", ["timeline", "updated"])
def test_a_run_ranks_as_its_onnx_export_does(name):
    now = START + 5000
    items = [f"i{number}" for number in range(12, 24)]
    views = [{"item_id": item, "timestamp": now - 50, "action": "view"} for item in items[:2]]
    context = {"position": "1", "price": 20.0, "device": "desk"}
    inputs = {column: [value] for column, value in context.items()}
    inputs |= {"item_id": items, "timestamp": [float(now)], "past_timestamp": [now - 50.0] * 2}
    inputs |= {"past_item_id": items[:2], "past_action": ["view"] * 2}
    inputs |= {"past_position": [""] * 2, "past_device": [""] * 2}
    inputs |= {"past_price": [np.nan] * 2, "past_label": [np.nan] * 2}
    session = onnxruntime.InferenceSession(f"{name}_onnx/model.onnx")
    (exported,) = session.run(None, {key: np.array(values) for key, values in inputs.items()})

    ranked = load_run(name).rank(items, user="new", time=now, history=views, context=context)
    np.testing.assert_allclose(ranked.sort_by("item_id")["score"], exported, 1e-4)


def test_a_run_is_exported_as_the_same_jax_function():
    run = open_run(Path("timeline"))
    write_jax(run, Path("today"))
    batch = run.scorer.model.tables.select_fields(run.coder.batcher.sample())
    scores = [
        export.deserialize(bytearray(Path(folder, "model.jax").read_bytes())).call(*batch)
        for folder in ("timeline_jax", "today")
    ]
    np.testing.assert_allclose(*scores, 1e-4)
    fields = [read_json(Path(f, "inputs.json"))["fields"] for f in ("timeline_jax", "today")]
    assert fields[0] == fields[1]


@pytest.mark.parametrize("table", ["items.parquet", "users.parquet"])
def test_a_run_has_the_vectors_that_it_exported(table):
    write_vectors(open_run(Path("next_item")), Path("today"))
    then = pq.read_table(Path("next_item_vectors", table))
    now = pq.read_table(Path("today", table))
    assert now.column(0) == then.column(0)
    np.testing.assert_allclose(now["vector"].to_pylist(), then["vector"].to_pylist(), atol=1e-5)
