"""No order depends on a display position, and a score is for the row's position or the top."""

import json
import warnings

import numpy as np
import pytest

from bst_jax import InputWarning, load_config, load_run
from bst_jax.exporting.writing import write_jax
from bst_jax.serving.saved import open_run
from tests.biased_logs import LENGTH, biased_log
from tests.commands import finish, start
from tests.exporting.test_onnx_features import exported, ranked
from tests.helpers import START, TIMELINE, TINY, untrained_run

pytestmark = pytest.mark.filterwarnings("ignore::bst_jax.InputWarning")
EVENTS = [
    row | {"item_id": f"i{row['item_id']}", "user_id": f"u{row['user_id'] % 9}", "price": at % 7}
    for at, row in enumerate(biased_log(requests=600).table().to_pylist())
]
NOW = START + 10**6
FEATURES = {"data.features.context": "position,price:numeric"}
CASES = {
    "default": ("", TINY),
    "wdl": ("", TINY | {"model.name": "wdl", "data.features.crosses": "item*position,item*price"}),
    "best": ("best", TINY),
    "timeline": ("timeline", TIMELINE),
    "paper": ("paper", TINY),
    "numeric": ("paper", TINY | {"data.features.context": "position:numeric,price:numeric"}),
}
CANDIDATES = {"item_id": [f"i{number}" for number in range(LENGTH)], "price": [*range(LENGTH)]}
POSITIONS = [3, 1, 8, 2, 5, 4, 7, 6]


@pytest.fixture(scope="module", params=CASES)
def served(request, tmp_path_factory):
    """An untrained model, and the client of its ONNX export."""
    recipe, options = CASES[request.param]
    config = load_config(f"log.py:{recipe}", FEATURES | options)
    return exported(tmp_path_factory.mktemp("served"), config, events=EVENTS)


def rows(**columns):
    return CANDIDATES | {"user_id": ["u1"] * LENGTH, "timestamp": [NOW] * LENGTH} | columns


def test_rank_gives_the_scores_at_the_top_whatever_positions_it_is_passed(served):
    model, _ = served
    at_top = model.score(rows(position=[1] * LENGTH))
    request = {"user": "u1", "time": NOW}
    np.testing.assert_allclose(ranked(model, CANDIDATES, **request), at_top, 1e-4)
    with pytest.warns(InputWarning, match="as if it came first"):
        placed = ranked(model, CANDIDATES | {"position": POSITIONS}, **request)
    np.testing.assert_allclose(placed, at_top, 1e-4)
    with pytest.warns(InputWarning, match="as if it came first"):
        shared = ranked(model, CANDIDATES, context={"position": 5}, **request)
    np.testing.assert_allclose(shared, at_top, 1e-4)


def test_recommend_gives_the_scores_of_rank(served):
    model, _ = served
    with pytest.warns(InputWarning, match="each candidate's 'price'"):
        top = model.recommend(["u1"], k=3).to_pydict()
    np.testing.assert_allclose(top["score"], ranked(model, top["item_id"], user="u1"), 1e-4)


def test_score_reads_a_rows_position_and_puts_a_row_without_one_at_the_top(served, tmp_path):
    model, _ = served
    at_top = model.score(rows(position=[1] * LENGTH))
    np.testing.assert_allclose(model.score(rows()), at_top, 1e-5)
    np.testing.assert_allclose(model.score(rows(position=[None] * LENGTH)), at_top, 1e-5)
    placed = model.score(rows(position=POSITIONS))
    if bias := model._saved.coder.store.schema.position_bias:
        np.testing.assert_allclose(placed / at_top, bias.at(np.array(POSITIONS)), 1e-4)
    assert (np.abs(placed / at_top - 1) > 1e-3).sum() >= LENGTH - 2

    table = rows(position=POSITIONS)
    lines = [",".join(map(str, line)) for line in (table, *zip(*table.values(), strict=True))]
    (tmp_path / "rows.csv").write_text("\n".join(lines))
    np.testing.assert_allclose(model.score(tmp_path / "rows.csv"), placed, 1e-5)


@pytest.mark.parametrize("positions", [{}, {"position": POSITIONS}, {"position": [None, 4] * 4}])
def test_the_onnx_export_scores_as_score_does(served, positions):
    model, score = served
    past = [event for event in EVENTS if event["user_id"] == "u1"]
    now = past[-1]["timestamp"] + 30  # The items of the user's last list belong to this visit.
    candidates = CANDIDATES | {"item_id": [event["item_id"] for event in past[-LENGTH:]]}
    found = score({"user_id": "u1", "timestamp": now}, candidates | positions, past)["score"]
    expected = model.score(rows(**candidates, **positions, timestamp=[now] * LENGTH))
    np.testing.assert_allclose(found, expected, 2e-4)


def test_a_request_that_leaves_out_a_feature_of_each_candidate_is_warned(served):
    model, _ = served
    with pytest.warns(InputWarning, match="each candidate's 'price'"):
        model.rank(CANDIDATES["item_id"], user="u1")
    with warnings.catch_warnings(action="error"):
        model.rank(CANDIDATES, user="u1")


@pytest.mark.parametrize("recipe", ["timeline", "paper"])
def test_a_client_of_the_jax_export_gets_the_models_scores(tmp_path, recipe):
    events = [event | {"user_id": f"u{event['request_id'] % 3}"} for event in EVENTS[: 60 * LENGTH]]
    options = CASES[recipe][1] | {"data.features.context": "position", "data.history": "all"}
    untrained_run(load_config(f"log.py:{recipe}", options), tmp_path / "run", events=events)
    write_jax(open_run(tmp_path / "run"), tmp_path / "jax")
    (tmp_path / "events.json").write_text(json.dumps(events))
    output = finish(start("tests.exported_user", tmp_path / "jax", tmp_path / "events.json"))
    scores = json.loads(output.splitlines()[-1])[:-1]
    np.testing.assert_allclose(scores, load_run(tmp_path / "run").score(events), 2e-4)


def test_a_click_far_down_the_page_counts_for_more_than_one_at_the_top(tmp_path):
    untrained_run(load_config("log.py:timeline", TIMELINE), tmp_path / "run", events=EVENTS)
    run = open_run(tmp_path / "run")
    shown = {"request_id": "new", "user_id": "u1", "timestamp": NOW}
    events = [shown | {"item_id": f"new{at}", "position": at, "label": 0} for at in POSITIONS]
    late_click = shown | {"item_id": "new8", "label": 1}  # It does not repeat its position.
    known = (
        run.with_observed_events(events, "events")
        .with_observed_events([late_click], "events")
        .coder.known
    )
    shares = np.diff(known.store.arrays["by_item_shares_before"])[-LENGTH:] / 2**16
    attention = np.array(known.store.schema.position_bias.attention)
    assert np.sort(shares) == pytest.approx(np.sort(attention / attention.sum()), abs=1e-4)
