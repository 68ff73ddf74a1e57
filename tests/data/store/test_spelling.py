"""A value has one spelling in files, frames and Python arguments, and missing is missing."""

import json

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bst_jax import InputWarning, UserError, load_run, train_and_evaluate
from bst_jax.core.batch import UNKNOWN
from bst_jax.data.reading.spelling import USUAL_MISSING, Spelling
from bst_jax.data.reading.sql import literal
from bst_jax.exporting.writing import write_jax
from bst_jax.serving.saved import open_run
from tests.helpers import (
    START,
    all_batches,
    assert_trees_equal,
    log_config,
    random_events,
    store_of,
    write_csv,
)

pytestmark = pytest.mark.filterwarnings("ignore::bst_jax.InputWarning")
TEXTS = (
    st.text("0129.-eTtruFalsNA", min_size=1, max_size=6)
    | st.sampled_from(
        ["TRUE", "False", "2.0", "-0.0", "1.10", "007", "007.0", "1e3", "a\xa0b", *USUAL_MISSING]
    )
    | st.text("ae1.0\xe9\xa0\u0301\u0323\u212b\u1112\u1161\u11ab", min_size=1, max_size=5).filter(
        lambda t: t == t.strip()
    )
)


def in_sql(make_sql, text):
    return duckdb.sql(f"SELECT {make_sql('x')} FROM (SELECT {literal(text)} AS x)").fetchall()[0][0]


@settings(max_examples=100)
@given(TEXTS)
def test_sql_and_python_spell_a_value_alike(text):
    spelling = Spelling()
    assert in_sql(spelling.value_sql, text) == spelling.value(text)


@pytest.mark.parametrize(
    ("value", "spelled"),
    [
        *[(form, "true") for form in (True, np.True_, "True", "TRUE")],
        *[(form, "2") for form in (2, 2.0, np.float32(2), "2.0", "2.00", b"2", " 2 ")],
        *[(form, None) for form in (None, np.nan, pd.NA, pd.NaT, "", "NULL", "#N/A")],
        *[(text, text) for text in ("007", "007.0", "1.10", "Na")],
    ],
    ids=repr,
)
def test_the_spelling_of_a_value(value, spelled):
    assert Spelling().value(value) == spelled


@given(st.lists(st.integers(0, 99) | st.sampled_from(["a b", "c", "d'e"]), min_size=2, max_size=4))
def test_a_list_is_the_same_however_it_is_written(values):
    spelling, texts = Spelling(), list(map(str, values))
    forms = [values, "|".join(texts), json.dumps(values), str(values), str(np.array(values))]
    assert {spelling.list_text(form) for form in forms} == {"\x1f".join(texts)}
    assert {in_sql(spelling.list_sql, form) for form in forms[1:]} == {"\x1f".join(texts)}


@pytest.mark.parametrize("text", ["[6. 12.]", "[ 6.  12.0]", "[np.int64(6), np.float32(12.0)]"])
def test_numpys_numbers_in_a_list(text):
    assert Spelling().list_text(text) == Spelling().list_text([6, 12])
    assert Spelling().list_text("()") is None


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A run on a file that pandas wrote, with whole numbers as floats."""
    folder, rng = tmp_path_factory.mktemp("spelling"), np.random.default_rng(0)
    rows = [
        {"user_id": float(rng.integers(9)), "item_id": f"{rng.integers(20)}.0", "label": i % 2}
        | {"timestamp": START + i, "member": bool(i % 3), "tier": f"{i % 4}.0", "size": "2.50"}
        for i in range(300)
    ]
    features = {"data.features.context": "member,tier,size"}
    train_and_evaluate(log_config(write_csv(folder / "log.csv", rows), features), folder / "run")
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return load_run(folder / "run")


@settings(max_examples=5)
@given(st.integers(0, 8), st.integers(0, 19), st.booleans(), st.integers(0, 3))
def test_every_path_gives_the_same_score(folder, model, user, item, member, tier):
    context = {"member": member, "tier": float(tier), "size": 2.5}
    row = {"user_id": user, "item_id": item, "timestamp": START + 200} | context
    path = write_csv(folder / "row.csv", [row | {"member": str(member).upper(), "size": "2.50"}])
    (folder / "row.jsonl").write_text(json.dumps(row))
    pd.DataFrame([row]).to_excel(folder / "row.xlsx", index=False)
    tables = [path, folder / "row.jsonl", folder / "row.xlsx", pd.read_csv(path), pl.read_csv(path)]
    request = {"user": float(user), "time": START + 200}
    (ranked,) = model.rank([item], **request, context=context)["score"].to_pylist()
    assert [model.score(table)[0] for table in tables] == pytest.approx([ranked] * 5, abs=1e-6)
    for name in context:  # So each value was found, not unknown on every path.
        without = model.rank([item], **request, context=context | {name: None})
        assert without["score"][0].as_py() != ranked


def test_an_empty_list_is_a_missing_vector(tmp_path):
    def batches(missing):
        events = [e | {"mood": [i, 1] if i % 3 else missing} for i, e in enumerate(random_events())]
        path = write_csv(tmp_path / f"{len(missing)}.csv", events)
        return all_batches(log_config(path, {"data.features.context": "mood:vector"}))

    assert_trees_equal(batches("[]"), batches(""))


def test_an_export_knows_the_usual_spellings(folder, tmp_path):
    write_jax(open_run(folder / "run"), tmp_path / "export")
    inputs = json.loads((tmp_path / "export/inputs.json").read_text())
    codes = {}
    for field in inputs["fields"].values():
        if field.get("column") in ("member", "tier"):
            table = pq.read_table(tmp_path / "export" / field["vocabulary"])
            codes |= dict(zip(*table.to_pydict().values(), strict=True))
    assert codes["True"] == codes["true"] != codes["False"]
    assert codes["2.0"] == codes["2"] != codes["3"]
    assert "NULL" in inputs["missing_values"] and "flatbuffers" in inputs["versions"]


def test_a_request_warns_of_what_is_unknown_and_refuses_two_users(model):
    with pytest.warns(InputWarning, match="2 of 3 item ids are unknown, such as '007'") as caught:
        model.rank(["007", "008", 7], user=1)
    assert caught[0].filename == __file__
    with pytest.warns(InputWarning, match="user ids have no events"):
        model.explain(7, user="01")
    with pytest.warns(InputWarning, match="values of 'tier' are unknown"):
        model.rank([7], user=1, context={"tier": "gold"})
    with pytest.raises(UserError, match="takes one value"):
        model.rank([7], user=[1, 2])


@pytest.mark.filterwarnings("error")
def test_an_ordinary_request_does_not_warn(model):
    assert model.rank([3, 4, "new"], user=3).num_rows == 3


def test_a_part_with_float_ids_holds_the_same_users_and_gets_the_blame(tmp_path, caplog):
    events = [event | {"user_id": event["user_id"][1:]} for event in random_events()]
    expected = all_batches(log_config(write_csv(tmp_path / "whole.csv", events)))
    (tmp_path / "parts").mkdir()
    write_csv(tmp_path / "parts/a.csv", events[:200])
    floats = [event | {"user_id": float(event["user_id"])} for event in events[200:]]
    write_csv(tmp_path / "parts/b.csv", [*floats, events[0] | {"user_id": ""}])
    assert_trees_equal(all_batches(log_config(tmp_path / "parts")), expected)
    assert "b.csv" in caplog.text and "a.csv" not in caplog.text


@pytest.mark.parametrize("word", ["NA", "null", "None", "nan", "#N/A", "<NA>", "?"])
def test_a_missing_word_is_an_empty_field_in_every_role(tmp_path, word):
    options = {
        "data.features.context": "page,price:numeric,tags:multi",
        "data.missing_values": ("?",),
        "data.max_bad_fraction": 0.2,
    }

    def batches(missing):
        events = [
            e | {"page": "a", "price": i, "tags": "x|y"} for i, e in enumerate(random_events())
        ]
        for i, name in enumerate(list(events[0]) * 5):
            events[i][name] = missing
        events[-1]["tags"] = f"x|{missing}"
        return all_batches(log_config(write_csv(tmp_path / f"{len(missing)}.csv", events), options))

    assert_trees_equal(batches(word), batches(""))


def test_a_missing_word_can_be_kept_as_a_value(tmp_path):
    path = write_csv(tmp_path / "log.csv", [e | {"category": "NA"} for e in random_events()])
    assert (store_of(log_config(path)).field_values("category") == UNKNOWN).all()
    kept = store_of(log_config(path, {"data.literal_values": ("NA",)}))
    assert kept.tables["category"]["value"].to_pylist() == ["NA"]


def test_what_a_frame_has_made_of_zeros_and_dates_is_found_or_said(tmp_path):
    rows = [
        e | {"zip": ["01234", "90210", "10001", "60601"][i % 4], "day": f"2024-01-0{1 + i % 3}"}
        for i, e in enumerate(random_events())
    ]
    path = write_csv(tmp_path / "log.csv", rows)
    train_and_evaluate(log_config(path, {"data.features.context": "zip,day"}), tmp_path / "run")
    model = load_run(tmp_path / "run")
    frame = pd.read_csv(path, parse_dates=["day"], dtype={"zip": str})
    np.testing.assert_array_equal(model.score(frame), model.score(path))
    with pytest.warns(InputWarning, match="'1234' is unknown, though the run has '01234'"):
        model.score(pd.read_csv(path))
    context = {"context": {"zip": "90210", "day": "2024-01-01"}}
    with pytest.warns(InputWarning, match="column 'user_id' was ignored"):
        model.rank({"item_id": ["i1"], "user_id": ["u1"]}, **context)
    with pytest.warns(InputWarning, match="1970.*over a year before"):
        model.rank(["i1"], user="u1", time=20240201, **context)
    with pytest.warns(InputWarning, match="history was ignored"):
        model.rank(["i1"], user="u1", time=START - 1, history=rows, **context)
    with pytest.warns(InputWarning, match="user ids have no events"):
        model.score(frame.assign(user_id=None))
