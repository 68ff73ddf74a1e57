"""A timeline run resumes, spreads over devices and hosts, serves and exports like any other."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest

from bst_jax import DerivedFeature, Field, load_config, load_dataset, load_run, train_and_evaluate
from bst_jax.core.batch import FIRST_CODE, WINDOW_STOP
from bst_jax.data.layouts.shop import simulate
from bst_jax.exporting.writing import write_jax
from bst_jax.serving.saved import open_run
from tests.commands import finish, start
from tests.helpers import TIMELINE, ready_made_folder, scores_in, shop_config
from tests.training.test_devices import OPTIONS, on_one_device, on_two_hosts

pytestmark = pytest.mark.filterwarnings("ignore::bst_jax.InputWarning")
DEEP = TIMELINE | {
    "model.num_blocks": 2,
    "model.summary_dim": 0,
    "data.features.token": "tags",
    "train.table_update": "touched",
}
EVENTS, USERS, ITEMS = (table.to_pylist() for table in simulate(60, 15, 0))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("timeline") / "run"
    on_one_device(folder, DEEP)
    return folder


def test_a_resumed_run_ends_with_the_same_scores(run, tmp_path):
    on_one_device(tmp_path, DEEP | {"train.max_steps": 7})
    metrics, scores = on_one_device(tmp_path, DEEP)
    assert metrics["resumed_from_step"] == 7 and (scores == scores_in(run)).all()


def test_two_hosts_with_split_tables_score_like_one(run, tmp_path):
    for host in on_two_hosts(tmp_path, DEEP):
        finish(host)
    np.testing.assert_allclose(scores_in(tmp_path), scores_in(run), atol=1e-4)


def test_evaluation_scoring_ranking_and_explaining_agree(run):
    model, rows = load_run(run), pq.read_table(run / "predictions.parquet").to_pylist()
    expected = scores_in(run)
    np.testing.assert_allclose(model.score(rows[::-1]), expected[::-1], atol=1e-6)
    np.testing.assert_allclose(model.score(rows[::7], EVENTS), expected[::7], atol=1e-6)
    row = rows[-1]
    request = {"user": row["user_id"], "time": row["timestamp"]}
    ranked = model.rank(range(300), **request).to_pydict()
    scores = model.score([row | {"item_id": item} for item in ranked["item_id"]])
    np.testing.assert_allclose(ranked["score"], scores, atol=1e-6)
    explanation = model.explain(row["item_id"], **request)
    assert explanation.score == pytest.approx(expected[-1], abs=1e-6)
    weights = explanation.table["attention"].to_numpy()
    assert len(weights) == 1 + TIMELINE["data.max_history"] and weights.sum() == pytest.approx(1)
    strangers = model.score([row | {"user_id": name} for name in ("new", "newer")])
    assert strangers == pytest.approx(
        [model.rank([row["item_id"]], time=row["timestamp"])["score"][0].as_py()] * 2
    )


def test_ranking_reads_the_history_from_its_cache(run):
    saved = open_run(run)
    rows = saved.coder.store.test_rows
    batch = saved.coder.batcher.candidates(rows[-1], rows)
    model, variables = saved.scorer.model, {"params": saved.scorer.params}
    whole, cache = model.apply(variables, batch, mutable=["cache"])
    other = batch._replace(history=batch.history | {"action": batch.history["action"] * 0})
    cached, fresh = (
        model.apply(v, other).encoded.features_BF for v in (variables | cache, variables)
    )
    np.testing.assert_array_equal(cached, whole.encoded.features_BF)
    assert not np.allclose(fresh, cached)


def test_an_export_scores_raw_events(tmp_path):
    options = DEEP | {"data.features.token": "", "data.features.context": "slot"}
    on_one_device(tmp_path / "run", options)
    write_jax(open_run(tmp_path / "run"), tmp_path / "export")
    joined = [e | USERS[e["user_id"]] | ITEMS[e["item_id"]] for e in EVENTS[:60]]
    (tmp_path / "events.json").write_text(json.dumps(joined))
    output = finish(start("tests.exported_user", tmp_path / "export", tmp_path / "events.json"))
    expected = load_run(tmp_path / "run").score(EVENTS[:60])
    assert json.loads(output.splitlines()[-1])[:60] == pytest.approx(expected, abs=1e-5)


def test_ready_made_histories_train_and_score(tmp_path):
    ready_made_folder(tmp_path)
    options = TIMELINE | {"data.path": str(tmp_path), "model.num_blocks": 2}
    train_and_evaluate(load_config("bars.py:timeline", options), tmp_path / "run")
    scores = load_run(tmp_path / "run").score(tmp_path / "test.csv")
    np.testing.assert_allclose(np.sort(scores), np.sort(scores_in(tmp_path / "run")), atol=1e-6)


class Recent(DerivedFeature):
    def fields(self):
        return [Field("recent", rows=FIRST_CODE + 2)]

    def target_codes(self, targets, past):
        return {"recent": FIRST_CODE + ((past.gaps < 3600e6) & past.mask).any(1)}


def test_a_feature_that_reads_the_past_gets_a_history_for_each_row():
    def first_batch(overrides):
        return next(load_dataset(shop_config(OPTIONS | DEEP | overrides)).batches())[0]

    own = first_batch({"data.features.derived": "tests.families.test_timeline_runs:Recent"})
    assert WINDOW_STOP not in own.target and len(own.mask) == len(own.target["recent"])
    assert len(first_batch({}).mask) == TIMELINE["train.batch_windows"]
