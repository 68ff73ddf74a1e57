"""Ranking, explaining and the predict command, on the run that is kept in tests/stored."""

import csv
import json
import logging
import shutil

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy.special import softmax

from bst_jax import UserError, load_run
from bst_jax.core.batch import UNKNOWN
from bst_jax.data.layouts.shop import simulate
from bst_jax.exporting.writing import write_jax
from bst_jax.serving.coder import Coder
from bst_jax.serving.destination import check_output
from bst_jax.serving.output import write_scored
from bst_jax.serving.request import open_request
from bst_jax.serving.saved import open_run
from tests import oracle
from tests.commands import run_command
from tests.helpers import batcher_of, log_config, random_events, settings_of, write_csv

EVENTS = simulate(20, 12, 0)[0].drop_columns("true_probability").to_pylist()
OWN = [event for event in EVENTS if event["user_id"] == 3]
NOW = OWN[-1]["timestamp"] + 1
REQUEST = {"user": 3, "context": {"slot": 2}}
# The stored run knows few items.
pytestmark = pytest.mark.filterwarnings("ignore:.* are unknown:bst_jax.InputWarning")


@pytest.fixture(scope="module")
def model(stored):
    return load_run(stored / "run_v1")


def rows_for(items, user=3, time=NOW):
    return [{"user_id": user, "item_id": item, "timestamp": time, "slot": 2} for item in items]


def by_item(ranked):
    return dict(zip(*ranked.to_pydict().values(), strict=True))


def test_ranking_agrees_with_scoring_and_compiles_for_no_new_count(model):
    items = [str(item) for item in range(1500)]
    expected = dict(zip(items, model.score(rows_for(items)), strict=True))
    for count in (1, 100, 600):  # There is a size of call for each.
        model.rank(items[:count], **REQUEST)
    compiled = model._saved.scorer._logits._cache_size()
    for count in (0, 2, 32, 33, 129, 513, 1500):
        ranked = model.rank(items[:count], **REQUEST)
        assert by_item(ranked) == pytest.approx({i: expected[i] for i in items[:count]}, abs=1e-6)
        assert (np.diff(ranked["score"].to_numpy()) <= 0).all()
    assert model._saved.scorer._logits._cache_size() == compiled


@pytest.mark.parametrize("library", [list, pd.DataFrame, pl.DataFrame, pa.Table.from_pylist])
def test_a_given_history_replaces_the_kept_one(model, library):
    expected = by_item(model.rank([5, 6], **REQUEST))
    anonymous = [{k: v for k, v in event.items() if k != "user_id"} for event in OWN[::-1]]
    candidates = library([{"item_id": 5}, {"item_id": 6}])
    for history in (EVENTS, anonymous):
        assert by_item(model.rank(candidates, history=library(history), **REQUEST)) == expected
    assert by_item(model.rank([5, 6], history=library(OWN[:-1]), time=NOW, **REQUEST)) != expected


def test_events_at_or_after_a_rows_time_are_not_seen(model):
    rows = rows_for([5], time=OWN[6]["timestamp"])
    assert model.score(rows) == model.score(rows, OWN[:6]) != model.score(rows, OWN[:5])


def test_a_history_may_go_on_past_the_logs_end(stored, model):
    ended = load_run(stored / "run_v1")
    ended.config.data.end = str(OWN[2]["timestamp"])
    assert ended.score(rows_for([5]), OWN) == model.score(rows_for([5]))


def test_an_empty_row_of_a_table_keeps_its_place(model):
    (row,) = rows_for([5])
    scores = model.score([dict.fromkeys(row), row])
    np.testing.assert_allclose(scores, [np.nan, *model.score([row])], atol=1e-6)


def test_an_id_that_the_side_table_lacks_is_coded_as_in_training(tmp_path):
    items = [{"item_id": f"i{i}", "category": f"c{i % 5}"} for i in range(1, 60)]
    options = {"data.items_path": str(write_csv(tmp_path / "items.csv", items))}
    config = log_config(write_csv(tmp_path / "log.csv", random_events()), options)
    columns = {"user_id": ["u1"] * 4, "item_id": ["i0", "i0", "new", "i5"]}
    columns["category"] = [None, "c0", "c0", None]
    coder = Coder(batcher_of(config), settings_of(config))
    target = coder.targets(columns, np.zeros(4, np.int64))
    missing, given, new, known = target.codes["category"]
    assert missing == UNKNOWN != given == new == known


def test_unseen_ids_and_empty_histories_get_finite_scores(model, caplog):
    caplog.set_level(logging.INFO, "bst_jax")
    rows = rows_for(["new", "newer"], user="nobody") + rows_for([str(OWN[0]["item_id"])] * 2, "3")
    for history in (None, [], pa.Table.from_pylist(OWN).slice(0, 0)):
        scores = model.score(rows, history)
        assert np.isfinite(scores).all() and scores[0] == scores[1]
    assert "user 50.0%, item 50.0%" in caplog.text
    assert model.score([rows[0] | {"category": 1}]) != scores[0]
    assert np.isfinite(model.rank(["new"])["score"].to_numpy()).all()


def test_explanations_hold_the_plain_attention(stored, model, monkeypatch, tmp_path):
    time = OWN[3]["timestamp"]
    explanation = model.explain(5, time=time, **REQUEST)
    table = explanation.table.to_pydict()
    assert explanation.score == pytest.approx(model.score(rows_for([5], time=time))[0], abs=1e-6)
    assert table["item_id"] == [*(str(event["item_id"]) for event in OWN[:3]), "5"]
    assert table["gap_seconds"] == [time - event["timestamp"] for event in OWN[:4]]

    run, seen = open_run(stored / "run_v1"), []
    plain = oracle.multi_head
    monkeypatch.setattr(oracle, "multi_head", lambda *args: seen.append(args) or plain(*args))
    with open_request(run.coder, [5], 3, time, None, {"slot": 2}) as request:
        oracle.logits(
            run.scorer.model, jax.tree.map(np.asarray, run.scorer.params), request.batch()
        )
    encoder, weights, tokens, _ = seen[0]
    heads = encoder.num_heads
    query, key = (np.split(tokens @ weights[name], heads, -1)[1] for name in ("query", "key"))
    assert table["head_1"] == pytest.approx(
        softmax(key @ query[-1] / np.sqrt(key.shape[1])), abs=1e-6
    )
    assert [bar.get_width() for bar in explanation.plot().axes[0].patches] == table["attention"]


def test_the_command_writes_the_same_rows_in_order(stored, model, tmp_path):
    rows = [e | {"note": f'a,"{i}"', "code": "007"} for i, e in enumerate(EVENTS[::-1] * 5)][:1001]
    expected = model.score(rows)
    rows[7]["timestamp"] = "soon"
    flags = [f"--input={write_csv(tmp_path / 'in.csv', rows)}", f"--output={tmp_path / 'out.csv'}"]
    output = run_command("bst_jax.predict", f"--workdir={stored}/run_v1", *flags)
    assert "1 of 1,001 rows have no valid time" in output and "Rows with an unknown id" in output
    with (tmp_path / "out.csv").open() as file:
        written = list(csv.DictReader(file))
    scores = [float(row.pop("score") or "nan") for row in written]
    assert written == [{key: str(value) for key, value in row.items()} for row in rows]
    expected[7] = np.nan
    np.testing.assert_allclose(scores, expected, atol=1e-7)


def test_output_is_whole_or_absent_and_loses_no_column(stored, tmp_path):
    table, path = pa.table({"score": [1], "tags": [["a", "b"]]}), tmp_path / "out.parquet"

    def failing():
        yield table, np.ones((1, 1))
        raise OSError

    write_scored(path, table.schema, [(table, np.zeros((1, 1)))], "|")
    with pytest.raises(OSError):
        write_scored(path, table.schema, failing(), "|")
    assert sorted(tmp_path.iterdir()) == [tmp_path / ".out.parquet.bst_jax", path]
    assert pq.read_table(path).to_pylist() == [{"input_score": 1, "tags": ["a", "b"], "score": 0}]
    with pytest.raises(UserError, match="would overwrite"):
        check_output(path, {"--input": str(path)})
    with pytest.raises(UserError, match="not empty"):
        write_jax(open_run(stored / "run_v1"), tmp_path)


def test_bytes_are_written_as_text(tmp_path):
    table = pa.table({"blob": [b"caf\xe9", None]})
    write_scored(tmp_path / "out.csv", table.schema, [(table, np.ones((2, 1)))], "|")
    assert (tmp_path / "out.csv").read_text().split()[1:] == ['"caf\\xe9",1', ",1"]


def test_bad_requests_name_their_cause(model):
    with pytest.raises(UserError, match="Give a list of ids"):
        model.rank(17)
    with pytest.raises(UserError, match=r"column to leave out.*extra"):
        model.score([rows_for([5])[0] | {"extra": {}, "timestamp": "1 March 2024"}])
    with pytest.raises(UserError, match="`rows` has no column 'slot'"):
        model.score([{"user_id": 1, "item_id": 1, "timestamp": NOW}])
    with pytest.raises(UserError, match="`history` has no column 'label'"):
        model.score(rows_for([1]), rows_for([2]))
    with pytest.raises(UserError, match="context has 'slott'"):
        model.rank([1], context={"slott": 1})
    with pytest.raises(UserError, match="holds 20 users"):
        model.rank([1], history=EVENTS)


def test_newer_unfinished_and_damaged_folders_are_refused(stored, tmp_path):
    folder = shutil.copytree(stored / "run_v1", tmp_path / "run")
    next(folder.glob("weights/*/_METADATA")).write_text("{}")
    with pytest.raises(UserError, match="_METADATA is damaged"):
        load_run(folder)
    (folder / "metrics.json").unlink()
    with pytest.raises(UserError, match="has not finished"):
        load_run(folder)
    (folder / "run.json").write_text(json.dumps({"format_version": 5}))
    with pytest.raises(UserError, match="format version 5"):
        load_run(folder)
