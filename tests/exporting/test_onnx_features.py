"""In an ONNX export, a feature takes one value or one for each candidate, as in `rank`."""

import shutil
from dataclasses import replace
from functools import cache

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

from bst_jax import load_config, load_run, train_and_evaluate
from bst_jax.exporting.writing import write_jax, write_onnx
from bst_jax.serving.saved import open_run
from tests.helpers import (
    NEXT_ITEM,
    ROOT,
    START,
    TIMELINE,
    TINY,
    impressions,
    python_blocks,
    random_events,
    ready_made_folder,
    untrained_run,
    write_csv,
)

pytestmark = pytest.mark.filterwarnings("ignore::bst_jax.InputWarning")
CLIENT = python_blocks("export.md")[0]
RELEASED_CLIENT = (ROOT / "tests/stored/onnx_client_v3.txt").read_text()
NOW = START + 10**5


@cache  # Opening a session takes longer than most tests.
def client(code, folder):
    """The `score` of a client's code, for the export in this folder."""
    names = {}
    exec(code.replace("exported/model.onnx", str(folder / "model.onnx")), names)
    return names["score"]


def exported(folder, config, **tables):
    """An untrained model, and the documented client of its export."""
    untrained_run(config, folder / "run", **tables)
    write_onnx(open_run(folder / "run"), folder / "exported")
    return load_run(folder / "run"), client(CLIENT, folder / "exported")


def ranked(model, candidates, **request):
    """The scores of `rank`, in the candidates' order."""
    table = model.rank(candidates, **request).to_pydict()
    scores = dict(zip(table["item_id"], table["score"], strict=True))
    ids = candidates["item_id"] if isinstance(candidates, dict) else candidates
    return np.array([scores[item] for item in ids])


def test_a_search_with_prices_is_ranked_in_one_call(tmp_path):
    shown, viewed = impressions()
    shown = [row | {"price": 60 + at % 37} for at, row in enumerate(shown)]
    options = TIMELINE | {
        "data.behaviour_path": str(write_csv(tmp_path / "actions.csv", viewed)),
        "data.columns.action": "action",
        "data.features.context": "position,price:numeric,device",
    }
    shown = [row | {"action": None} for row in shown]
    model, score = exported(tmp_path, load_config("log.py:timeline", options), events=shown)
    look = {"user_id": "new", "item_id": "i30", "action": "view", "timestamp": NOW - 20}
    model.observe([look])
    request = {"user_id": "new", "timestamp": NOW, "device": "desk"}
    for count in (1, 3, 70):  # The graph takes 64 candidates at a time.
        hotels = {
            "item_id": [f"i{(28 + n) % 70}" for n in range(count)],
            "price": [95 - 11 * n % 40 for n in range(count)],
        }
        expected = ranked(model, hotels, user="new", time=NOW, context={"device": "desk"})
        for table in (hotels, pd.DataFrame(hotels), pd.DataFrame(hotels).to_dict("records")):
            np.testing.assert_allclose(
                score(request, table, [look])["score"], expected, 2e-4, 1e-30
            )


def values(prefix, number):
    """A feature of each kind."""
    return {
        f"{prefix}_word": f"w{number % 4}",
        f"{prefix}_number": float(number % 11),
        f"{prefix}_list": [f"t{number % 3}", f"t{3 + number % 2}"],
        f"{prefix}_vector": [float(number % 5), float(number % 3)],
    }


def declared(prefix):
    return f"{prefix}_word,{prefix}_number:numeric,{prefix}_list:multi,{prefix}_vector:vector"


# The items' and the users' features change from row to row, as a price does.
EVENTS = [
    event | values("item", at) | values("context", 3 * at) | values("user", at // 7)
    for at, event in enumerate(random_events(items=12))
]
PAST = [event for event in EVENTS if event["user_id"] == "u1"]
ITEMS = ["i1", "i2", "i3", "new"]
REQUEST = {"user_id": "u1", "timestamp": NOW}
CONTEXT = values("context", 1)
FEATURES = {
    **{f"data.features.{scope}": declared(scope) for scope in ("user", "item", "context")},
    "data.features.token": ",".join([*values("item", 0), "user_word", "context_number"]),
    "data.features.crosses": "item_word*context_word,user_word*item_number",
    "model.encoder_scale": 0.5,
}


@pytest.fixture(scope="module", params=["", "next_item"])
def shop(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    options = (NEXT_ITEM if request.param else TINY) | FEATURES
    model, score = exported(folder, load_config(f"log.py:{request.param}", options), events=EVENTS)
    return model, score, folder / "exported"


def assert_ranks_alike(shop, candidates, context):
    model, score, _ = shop
    expected = ranked(model, candidates, user="u1", time=NOW, context=context)
    np.testing.assert_allclose(
        score(REQUEST | context, candidates, PAST)["score"], expected, 2e-4, 1e-30
    )
    return expected


@pytest.mark.parametrize("column", [*values("item", 0), *values("context", 0), "category"])
def test_a_feature_takes_one_value_or_one_for_each_candidate(shop, column):
    cells = [event[column] for event in EVENTS[1:5]]
    stored = assert_ranks_alike(shop, ITEMS, CONTEXT)
    for_all = assert_ranks_alike(shop, ITEMS, CONTEXT | {column: cells[0]})
    for_each = assert_ranks_alike(shop, {"item_id": ITEMS, column: cells}, CONTEXT)
    if not column.startswith("context") or shop[0].config.model.name != "next_item":
        assert not np.allclose(for_each, stored, 1e-3, 0)
        assert not np.allclose(for_each, for_all, 1e-3, 0)


@pytest.mark.parametrize("column", values("item", 0))
def test_a_blank_cell_takes_the_requests_value_and_then_the_stored_one(shop, column):
    table = {"item_id": ITEMS, column: [None, EVENTS[2][column], None, None]}
    assert_ranks_alike(shop, table, CONTEXT)
    assert_ranks_alike(shop, table, CONTEXT | {column: EVENTS[7][column]})


def test_an_unknown_value_wins_and_a_word_for_a_missing_one_does_not(shop):
    table = {"item_id": ITEMS, "item_word": ["other", "NULL", "", "w1"]}
    assert_ranks_alike(shop, table | {"item_list": [["other"], ["NULL"], [], ["t1"]]}, CONTEXT)


def test_an_items_list_may_be_longer_than_any_of_the_log_or_be_text(shop):
    for lists in ([["t1"], ["t0", "t1", "t2", "t3"] * 9, [], ["t2"]], ["t1|t4", "t2", "", "t0"]):
        assert_ranks_alike(shop, {"item_id": ITEMS, "item_list": lists}, CONTEXT)


def test_a_users_given_features_win(shop):
    stored = assert_ranks_alike(shop, ITEMS, CONTEXT)
    given = assert_ranks_alike(shop, ITEMS, CONTEXT | values("user", 2))
    assert not np.allclose(given, stored, 1e-3, 0)


def test_a_row_of_the_log_does_not_describe_other_items(shop):
    _, score, _ = shop
    row = REQUEST | CONTEXT | {"item_id": "i7"} | values("item", 3)
    assert all(score(row, ITEMS, PAST)["score"] == score(REQUEST | CONTEXT, ITEMS, PAST)["score"])


def test_the_released_client_gets_the_stored_values(shop):
    model, _, folder = shop
    read = ["user_id", "item_id", "timestamp", "label", *CONTEXT]
    past = [{column: event[column] for column in read} for event in PAST]
    expected = ranked(model, ITEMS, user="u1", time=NOW, context=CONTEXT, history=past)
    scores = client(RELEASED_CLIENT, folder)(REQUEST | CONTEXT, ITEMS, PAST)["score"]
    np.testing.assert_allclose(scores, expected, 2e-4, 1e-30)


@pytest.mark.parametrize(("candidates", "given"), [(4, 2), (4, 5), (1, 3)])
def test_another_number_of_values_is_refused_by_name(shop, candidates, given):
    session = onnxruntime.InferenceSession(shop[2] / "model.onnx")
    feed = {}
    for spec in session.get_inputs():
        rows = {"candidates": candidates, "events": 0}.get(spec.shape[0], 1)
        shape = [rows, *(size if isinstance(size, int) else 1 for size in spec.shape[1:])]
        feed[spec.name] = np.ones(shape, str if spec.type == "tensor(string)" else float)
    session.run(None, feed)
    for name in ["item_number", *feed.keys() & {"context_number"}]:
        with pytest.raises((Fail, InvalidArgument, RuntimeException), match=f"{name} takes one"):
            session.run(None, feed | {name: np.ones(given)})


@pytest.mark.parametrize("name", ["timeline", "updated", "next_item"])
def test_either_client_serves_either_export_of_a_stored_run(stored, tmp_path, name):
    folder = stored / "runs_v3"
    run = open_run(folder / name)
    # That release exported only the network. test_export_second_stage.py covers the whole model.
    write_onnx(replace(run, scorer=run.network), tmp_path / "today")
    request = {"user_id": "u1", "timestamp": NOW, "position": 1, "price": 20.0, "device": "desk"}
    items = [f"i{number}" for number in range(12, 24)]
    past = [{"item_id": item, "timestamp": NOW - 50, "action": "view"} for item in items[:2]]
    expected = client(RELEASED_CLIENT, folder / f"{name}_onnx")(request, items, past)["score"]
    for code in (CLIENT, RELEASED_CLIENT):
        for export in (folder / f"{name}_onnx", tmp_path / "today"):
            scores = client(code, export)(request, items, past)["score"]
            np.testing.assert_allclose(scores, expected, 1e-5)


def test_an_older_export_refuses_a_value_for_each_candidate(stored):
    score = client(CLIENT, stored / "runs_v3/timeline_onnx")
    with pytest.raises(InvalidArgument, match="price"):
        score(REQUEST, {"item_id": ["i1", "i2"], "price": [1, 2]}, [])


def test_a_run_of_the_first_format_passes_the_comparison(stored, tmp_path):
    run = open_run(shutil.copytree(stored / "run_v1", tmp_path / "run"))
    write_onnx(run, tmp_path / "onnx")
    write_jax(run, tmp_path / "jax")


def test_an_item_feature_whose_name_is_taken_keeps_its_stored_value(tmp_path):
    items = [{"item_id": f"i{n}", "score": n % 5, "genre": f"g{n % 4}"} for n in range(60)]
    options = {"data.features.item": "score,genre:multi", "data.columns.category": "genre"}
    config = load_config("log.py", TINY | options)
    model, score = exported(tmp_path, config, events=EVENTS, items=items)
    expected = ranked(model, ITEMS, user="u1", time=NOW)
    np.testing.assert_allclose(score(REQUEST, ITEMS, PAST)["score"], expected, 2e-4, 1e-30)


def test_a_side_table_may_have_longer_lists_than_the_log(tmp_path):
    items = [{"item_id": f"i{n}", "tags": f"t{n % 3}"} for n in range(60)]
    items.append({"item_id": "new", "tags": "t0|t1|t2"})
    config = load_config("log.py", TINY | {"data.features.item": "tags:multi"})
    model, score = exported(tmp_path, config, events=EVENTS, items=items)
    expected = ranked(model, ITEMS, user="u1", time=NOW)
    np.testing.assert_allclose(score(REQUEST, ITEMS, PAST)["score"], expected, 2e-4, 1e-30)


def test_behaviour_brings_its_items_features_and_may_lack_the_rating(tmp_path):
    events = [e | {"stars": 1 + at % 5} for at, e in enumerate(random_events())]
    views = [
        {"user_id": e["user_id"], "item_id": e["item_id"], "timestamp": e["timestamp"] + 7}
        | {"category": [None, "c1", "c2"][at % 3]}
        for at, e in enumerate(events)
    ]
    options = {"data.columns.label": "stars", "data.columns.action": "stars"}
    options |= {"data.label.threshold": 4, "model.encoder_scale": 0.5}
    options |= {"data.behaviour_path": str(write_csv(tmp_path / "views.csv", views))}
    model, score = exported(tmp_path, load_config("log.py", TINY | options), events=events)
    past = [event for event in events + views if event["user_id"] == "u1"]
    expected = ranked(model, ITEMS, user="u1", time=NOW)
    np.testing.assert_allclose(score(REQUEST, ITEMS, past)["score"], expected, 2e-4, 1e-30)


def test_ready_made_histories_with_a_list_in_the_token(tmp_path):
    rows = ready_made_folder(tmp_path)
    rows = [row | {"keys": f"k{at % 3}^k{3 + at % 2}"} for at, row in enumerate(rows)]
    write_csv(tmp_path / "train.csv", rows[:200])
    write_csv(tmp_path / "test.csv", rows[200:])
    options = {"data.features.context": "keys:multi", "data.features.token": "keys"}
    config = load_config("bars.py", TINY | options | {"data.path": str(tmp_path)})
    train_and_evaluate(config, tmp_path / "run")
    write_onnx(open_run(tmp_path / "run"), tmp_path / "exported")
    row = max(rows, key=lambda row: len(row["item_history"]))
    lists = zip(row["item_history"].split("^"), row["cate_history"].split("^"), strict=True)
    events = [{"item_history": item, "cate_history": category} for item, category in lists]
    candidate = row | {"keys": row["keys"].split("^")}
    scores = client(CLIENT, tmp_path / "exported")({}, [candidate], events)["score"]
    np.testing.assert_allclose(scores, load_run(tmp_path / "run").score([row]), 2e-4)
