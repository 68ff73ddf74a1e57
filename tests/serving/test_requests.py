"""A request's own values, its blanks and its spellings mean the same on every path."""

import json
from unicodedata import normalize

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from bst_jax import InputWarning, UserError, load_config, load_run
from bst_jax.core.files import read_json, write_digests, write_json
from bst_jax.data.reading.spelling import Spelling
from bst_jax.exporting import writing
from bst_jax.serving import plain
from bst_jax.serving.saved import only_usable_advice, open_run
from bst_jax.serving.trained import TrainedModel
from tests.commands import run_command
from tests.helpers import (
    NEXT_ITEM,
    START,
    TINY,
    log_config,
    python_blocks,
    random_events,
    store_of,
    untrained_run,
    write_csv,
)

pytestmark = pytest.mark.filterwarnings("ignore:.* (unknown|no events):bst_jax.InputWarning")
NOW = START + 10**5
COMPOSED, DECOMPOSED = "caf\xe9", "cafe\u0301"
# Each id of the log, and then its other spellings.
SPELLINGS = [
    ["1057", "1057 ", "  1057", "1057.0", "1057.000", "\u30001057.00\xa0", "1.057e3"],
    ["12345678901234567891", "12345678901234567891.00 "],
    ["2.50", "2.5", "2.500", " 0.25e1"],
    ["007", " 007"],
    ["true", "TRUE", "tRue "],
    [COMPOSED, DECOMPOSED, f" {DECOMPOSED}"],
    ["한글", normalize("NFD", "한글")],
    ["a b c", "a\xa0b\xa0c", "a b\xa0c\u2003 "],
    ["2024-01-01", "2024-01-01 00:00:00", "2024-01-01T00:00:00"],
    ["-x", "'-x"],
]
MISSING = ["", " ", "NULL", " nan", "\\N"]
UNKNOWN = ["7", "007.0", "1057.5", "1057\t", "a  b c", "1.0e999", "Null", "new", "new "]
IDS = [forms[0] for forms in SPELLINGS]
TEXTS = st.sampled_from([*(text for forms in SPELLINGS for text in forms), *MISSING, *UNKNOWN])
FEATURES = {
    "data.features.item": "brand,price:numeric,tags:multi,shape:vector",
    "data.features.user": "age:numeric",
}


def described(item):
    n = int(item[1:])
    own = {"category": f"c{n % 5}", "brand": f"b{n % 4}", "price": n, "shape": [n, n % 3]}
    return {"item_id": item, "tags": f"t{n % 3}|t{n % 4}"} | own


def client_of(folder):
    writing.write_onnx(open_run(folder / "run"), folder / "exported")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        exec(python_blocks("export.md")[0], names := {})
    return names["score"]


@pytest.fixture(scope="module", params=["in the log", "in a table", "without labels"])
def shop(request, tmp_path_factory):
    folder, tables = tmp_path_factory.mktemp("shop") / "run", {}
    events = random_events(items=12, labels=request.param != "without labels")
    events = [e | described(e["item_id"]) | {"age": int(e["user_id"][1:])} for e in events]
    if request.param == "in a table":
        tables["items"] = [described(f"i{n}") for n in range(13)]
        tables["users"] = [{"user_id": f"u{n}", "age": n} for n in range(20)]
    untrained_run(log_config("", FEATURES), folder, events=events, **tables)
    return load_run(folder)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("max_rows", [0, 100])
def test_a_cell_wins_and_a_blank_one_falls_back(shop, monkeypatch, max_rows):
    monkeypatch.setattr(plain, "MAX_ROWS", max_rows)
    bare = {"user_id": "u1", "item_id": "i2", "timestamp": NOW}
    own, other = described("i2") | {"age": 1}, described("i9") | {"age": 17}
    names = [name for name in own if name != "item_id"]
    blank = bare | dict.fromkeys(names)
    rows = [blank, bare | own, blank | {"shape": []}]
    rows += [base | {name: other[name]} for name in names for base in (blank, bare | own)]
    scores, (stored,) = shop.score(rows), shop.score([bare])
    np.testing.assert_allclose(scores[:3], stored, 1e-5)
    np.testing.assert_allclose(scores[3::2], scores[4::2], 1e-5)
    assert (abs(scores[3:] / stored - 1) > 1e-4).all()
    words = bare | {"brand": "NA", "price": "-", "tags": "[]", "shape": "[]", "age": ""}
    assert shop.score([words]) == pytest.approx(stored)


def test_a_candidates_blank_cell_takes_the_context_and_then_the_stored_value(shop):
    def ranked(prices, **context):
        table = {"item_id": ["i2", "i3"], "price": prices}
        return shop.rank(table, user="u1", context=context).to_pylist()

    assert ranked([None, 9], price=6) == ranked([6, 9]) != ranked([None, 9]) == ranked([2, 9])


@pytest.fixture(scope="module", params=["", "next_item"])
def spelt(request, tmp_path_factory):
    """A model and its export, whose users, items and features all have the values IDS."""
    folder, rng = tmp_path_factory.mktemp("spelt"), np.random.default_rng(0)
    events = [
        {name: str(rng.choice(IDS)) for name in ("user_id", "item_id", "page")}
        | {"timestamp": START + at, "label": at % 2, "keys": rng.choice(IDS, 2).tolist()}
        for at in range(200)
    ]
    options = {"data.features.context": "page,keys:multi", "data.features.token": "page,keys"}
    options |= {"model.user_dim": 2, "model.encoder_scale": 0.5}
    config = load_config(
        f"log.py:{request.param}", (NEXT_ITEM if request.param else TINY) | options
    )
    untrained_run(config, folder / "run", events=events)
    return load_run(folder / "run"), client_of(folder)


def on_every_path(spelt, request, items, past):
    model, exported = spelt
    rows = [request | {"item_id": item} for item in items]
    past = [{"user_id": request["user_id"]} | event for event in past]
    scores = model.score(rows, past)
    np.testing.assert_allclose(exported(request, items, past)["score"], scores, 2e-4)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plain, "MAX_ROWS", 0)
        np.testing.assert_allclose(model.score(rows, past), scores, 1e-6)
    return scores


@settings(max_examples=8)
@given(st.data())
def test_onnx_and_both_readers_agree_on_any_spelling(spelt, data):
    def context():
        return {"page": data.draw(TEXTS), "keys": data.draw(st.lists(TEXTS, max_size=4))}

    user = data.draw(TEXTS.filter(lambda text: text not in MISSING))
    past = [
        {"item_id": item, "timestamp": NOW - 60 * back, "label": back % 2} | context()
        for back, item in enumerate(data.draw(st.lists(TEXTS, max_size=4)), 1)
    ]
    items = data.draw(st.lists(TEXTS, min_size=1, max_size=8))
    on_every_path(spelt, {"user_id": user, "timestamp": NOW} | context(), items, past)


REQUEST = {"user_id": "1057", "timestamp": NOW, "page": "true", "keys": ["007"]}
CLICK = REQUEST | {"item_id": "2.50", "timestamp": NOW - 600, "label": 1}


def test_every_spelling_finds_its_item(spelt):
    groups = [*SPELLINGS, MISSING + UNKNOWN]
    scores = on_every_path(spelt, REQUEST, [text for forms in groups for text in forms], [CLICK])
    split = np.split(scores, np.cumsum([len(forms) for forms in groups])[:-1])
    for own in split:
        np.testing.assert_allclose(own, own[0], 1e-5)
    assert len({own[0] for own in split}) == len(groups)


@pytest.mark.parametrize("lack", [{"item_id": ""}, {"item_id": "NULL"}, {"label": None}])
def test_an_incomplete_past_event_is_left_out_of_any_history(spelt, lack):
    odd = CLICK | {"timestamp": NOW - 60} | lack
    for past in ([], [CLICK]):
        expected = spelt[0].score([REQUEST | {"item_id": "007"}], past)
        assert on_every_path(spelt, REQUEST, ["007"], [*past, odd]) == pytest.approx(expected)


def test_the_export_takes_lists_of_any_allowed_length(spelt):
    for length in (0, 3, 1000):
        keys = {"keys": (IDS * 100)[:length]}
        on_every_path(spelt, REQUEST | keys, IDS, [CLICK])
        on_every_path(spelt, REQUEST, IDS, [CLICK | keys])
    with pytest.raises(InvalidArgument, match="keys may have up to 1,000 values"):
        spelt[1](REQUEST | {"keys": IDS * 101}, IDS, [])


def accented_events():
    names = {"i1": COMPOSED, "i2": DECOMPOSED, "i3": "the\u0301"}
    return [e | {"item_id": names.get(e["item_id"], "x")} for e in random_events(items=5)]


def test_a_log_with_both_normal_forms_has_one_item(tmp_path):
    store = store_of(log_config(write_csv(tmp_path / "log.csv", accented_events())))
    assert store.tables["item"]["value"].to_pylist() == [COMPOSED, "th\xe9", "x"]


def test_a_run_that_told_the_normal_forms_apart_still_does(tmp_path, monkeypatch):
    rows = [{"user_id": "u1", "timestamp": NOW, "item_id": x} for x in (COMPOSED, DECOMPOSED)]
    rows += [rows[0] | {"item_id": item} for item in ("the\u0301", "th\xe9", "new")]
    with monkeypatch.context() as patch:  # as releases read
        patch.setattr(Spelling, "from_settings", lambda data: Spelling(composes=False))
        config = log_config("", {"data.cache_dir": str(tmp_path / "cache")})
        untrained_run(config, tmp_path / "run", events=accented_events())
        facts = read_json(tmp_path / "run/store/facts.json")
        del facts["spelling"]
        write_json(tmp_path / "run/store/facts.json", facts)
        (tmp_path / "run/store/digests.json").unlink()
        write_digests(tmp_path / "run/store")
        old = load_run(tmp_path / "run").score(rows)
    assert len({*old}) == 4 and old[2] == old[3]
    model, path = load_run(tmp_path / "run"), write_csv(tmp_path / "rows.csv", rows)
    assert model.score(rows).tolist() == model.score(path).tolist() == old.tolist()
    past = [event for event in accented_events() if event["user_id"] == "u1"]
    items = [row["item_id"] for row in rows]
    np.testing.assert_allclose(client_of(tmp_path)(rows[0], items, past)["score"], old, 2e-4)

    writing.write_jax(open_run(tmp_path / "run"), tmp_path / "jax")
    codes = dict(
        zip(*pq.read_table(tmp_path / "jax/item.parquet").to_pydict().values(), strict=True)
    )
    assert codes["th\xe9"] == codes["the\u0301"] and codes[COMPOSED] != codes[DECOMPOSED]


def test_the_limit_of_an_export_counts_its_vocabularies(tmp_path, monkeypatch):
    events = [e | {"item_id": e["item_id"] * 3000} for e in random_events()]
    untrained_run(log_config(""), tmp_path / "run", events=events)
    monkeypatch.setattr(writing, "MAX_BYTES", 400_000)
    with pytest.raises(UserError, match="over 2 GB"):
        writing.write_onnx(open_run(tmp_path / "run"), tmp_path / "exported")
    writing.write_jax(open_run(tmp_path / "run"), tmp_path / "exported")


@pytest.fixture(scope="module")
def priced(tmp_path_factory):
    folder = tmp_path_factory.mktemp("priced") / "run"
    options = {"data.features.context": "price:numeric", "data.missing_values": "price=?"}
    events = [e | {"price": at} for at, e in enumerate(random_events())]
    untrained_run(log_config("", options), folder, events=events)
    return folder


ROW = {"user_id": "u1", "item_id": "i1", "timestamp": NOW, "price": "?", "category": "c2"}
EVENT = ROW | {"timestamp": NOW - 9, "label": 1}


def renamed(row, old, new):
    return {new if name == old else name: value for name, value in row.items()}


@pytest.mark.parametrize(
    ("row", "event", "key", "value"),
    [
        (ROW | {"price": "tbd"}, EVENT, "data.missing_values", "price=tbd"),
        (renamed(ROW, "item_id", "sku"), EVENT, "data.columns.item", "sku"),
        (ROW, renamed(EVENT, "timestamp", "at"), "data.columns.timestamp", "at"),
        (ROW, renamed(EVENT, "label", "hit"), "data.columns.label", "hit"),
        (ROW, EVENT | {"label": 5}, "data.label.threshold", "4"),
        (ROW, EVENT | {"label": "buy"}, "data.label.positive_values", "buy"),
        (ROW | {"user_id": "NA"}, EVENT | {"user_id": "NA"}, "data.literal_values", "NA"),
    ],
)
def test_advice_works_when_it_is_followed(priced, tmp_path, row, event, key, value):
    paths = write_csv(tmp_path / "rows.csv", [row]), write_csv(tmp_path / "past.csv", [event])
    with pytest.raises(UserError, match=key) as refusal, only_usable_advice():
        load_run(priced).score(*paths)
    assert "data.features" not in str(refusal.value)
    advised = TrainedModel(open_run(priced, {key: value}))
    assert advised.score(*paths) == pytest.approx(load_run(priced).score([ROW], [EVENT]))


def test_the_category_may_have_another_name_and_the_model_stays_fixed(priced):
    model = TrainedModel(open_run(priced, {"data.columns.category": "shelf"}))
    assert model.score([renamed(ROW, "category", "shelf")]) == load_run(priced).score([ROW])
    with pytest.raises(UserError, match=r"has fixed data\.max_history"):
        open_run(priced, {"data.max_history": "3"})


def test_a_table_of_users_may_have_no_header(priced, tmp_path):
    (tmp_path / "users.csv").write_text("1,u1\n2,u2\n")
    model = TrainedModel(open_run(priced, {"data.users_column_names": "number,user_id"}))
    assert model.recommend(tmp_path / "users.csv", k=1)["user_id"].to_pylist() == ["u1", "u2"]


def test_the_command_offers_no_key_that_it_would_refuse(priced, tmp_path):
    flags = [f"--input={write_csv(tmp_path / 'in.csv', [ROW | {'price': 'tbd'}])}"]
    flags += [f"--workdir={priced}", f"--output={tmp_path}/out.csv"]
    output = run_command("bst_jax.predict", *flags, status=1)
    assert "data.missing_values" in output and "data.features" not in output


def test_loading_a_run_says_that_its_code_has_changed(tmp_path):
    config = log_config("", {"data.features.derived": "tests.families.test_timeline_runs:Recent"})
    untrained_run(config, tmp_path / "run", events=random_events())
    stamp = tmp_path / "run/run.json"
    record = {"own_code": {"tests.families.test_timeline_runs": "another digest"}}
    stamp.write_text(json.dumps(json.loads(stamp.read_text()) | record))
    with pytest.warns(InputWarning, match="code has changed.*test_timeline_runs"):
        load_run(tmp_path / "run")
