"""Serving waits for a label as long as training does."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bst_jax import load_config, load_dataset, load_run
from bst_jax.evaluation.row_metrics import probabilities
from bst_jax.serving.saved import open_run
from tests.helpers import NEXT_ITEM, START, TIMELINE, TINY, impressions, untrained_run

pytestmark = pytest.mark.filterwarnings("ignore::bst_jax.InputWarning")
DELAY = 900
SHOWN, VIEWED = impressions(users=4)
CUT = START + 50 * 200
NEWER = [row for row in SHOWN if row["timestamp"] >= CUT]
LAST = [row for row in SHOWN if row["request_id"] == "r239"]
USER = LAST[0]["user_id"]
COMMON = {
    "data.split.valid_start": str(START + 50 * 160),
    "data.split.test_start": str(START + 50 * 180),
    "data.outcome_delay": DELAY,
    "data.columns.category": "",
}
RECIPES = {
    "": TINY | {"data.history": "all", "model.encoder_scale": 0.5, "model.match_scale": 1.0},
    "timeline": TIMELINE | {"model.num_blocks": 2, "model.small_table_scale": 1.0},
    "next_item": NEXT_ITEM,
}


def before(events, time):
    return [event for event in events if event["timestamp"] < time]


def one_table(shown, viewed):
    names = ("user_id", "item_id", "timestamp", "position", "label")
    return [{name: event.get(name) for name in names} for event in shown + viewed]


@pytest.fixture(scope="module", params=RECIPES)
def runs(request, tmp_path_factory):
    """One model on the whole logs and on their start, and training's scores of NEWER."""
    folder = tmp_path_factory.mktemp("delay")
    for name, end in (("early", CUT), ("whole", 2 * START)):
        path = folder / f"{name}.parquet"
        pq.write_table(pa.Table.from_pylist(before(VIEWED, end)), path)
        options = RECIPES[request.param] | COMMON | {"data.behaviour_path": str(path)}
        config = load_config(f"log.py:{request.param}", options)
        untrained_run(config, folder / name, events=before(SHOWN, end))
    dataset = load_dataset(config, events=SHOWN)
    examples = dataset.splits["test"].all()
    logits = open_run(folder / "whole").scorer.logits(dataset.batcher.gather(examples))
    requests = dataset.store.request_ids(examples.rows).to_pylist()
    items = dataset.store.raw_ids("item", examples.rows).to_pylist()
    scores = dict(zip(zip(requests, items, strict=True), probabilities(logits[:, 0]), strict=True))
    return folder, np.array([scores[row["request_id"], row["item_id"]] for row in NEWER])


def test_scores_are_those_of_training_from_any_source_of_events(runs):
    folder, trained = runs
    early = load_run(folder / "early")
    history = one_table(SHOWN, VIEWED)
    pq.write_table(pa.Table.from_pylist(history), folder / "history.parquet")
    np.testing.assert_allclose(load_run(folder / "whole").score(NEWER), trained, atol=1e-5)
    np.testing.assert_allclose(early.score(NEWER, history), trained, atol=1e-5)
    np.testing.assert_allclose(early.score(NEWER, folder / "history.parquet"), trained, atol=1e-5)
    early.observe(history)
    np.testing.assert_allclose(early.score(NEWER), trained, atol=1e-5)


def test_a_label_moves_no_rank_until_the_delay_is_over(runs):
    known_at = LAST[0]["timestamp"] + DELAY
    items = [row["item_id"] for row in LAST]
    times = (None, known_at, known_at + 1)
    model = load_run(runs[0] / "whole")
    first = [model.rank(items, user=USER, time=time) for time in times]
    model.observe([row | {"label": 1} for row in LAST])
    second = [model.rank(items, user=USER, time=time) for time in times]
    assert first[:2] == second[:2]
    assert first[2] != second[2]


def test_explain_shows_the_known_events_with_their_own_gaps(runs):
    event = {"user_id": "u1", "timestamp": START}
    history = one_table(
        [
            event | {"item_id": "i1", "label": 1},
            event | {"item_id": "i2", "label": 1, "timestamp": START + 500},
        ],
        [event | {"item_id": "i3", "timestamp": START + 600}],
    )
    model = load_run(runs[0] / "whole")
    table = model.explain("i4", history=history, time=START + 1000).table.to_pydict()
    assert table["item_id"] == ["i3", "i1", "i4"]
    assert table["gap_seconds"] == [400, 1000, 0]


def test_recommend_scores_as_rank_does_and_leaves_out_what_is_still_waiting(runs):
    model = load_run(runs[0] / "whole")
    listed = model.recommend(USER, k=5, seen="include").to_pydict()
    again = model.rank(listed["item_id"], user=USER)["score"]
    np.testing.assert_allclose(again, listed["score"], atol=1e-5)
    unseen = model.recommend(USER, k=100, seen="exclude")["item_id"].to_pylist()
    assert not {*unseen} & {row["item_id"] for row in SHOWN if row["user_id"] == USER}


def test_a_user_who_left_long_ago_is_ranked_for_with_the_last_click(runs):
    model = load_run(runs[0] / "whole")
    model.observe([{"user_id": "gone", "item_id": "i1", "timestamp": START, "label": 1}])
    assert model.explain("i2", user="gone").table["item_id"].to_pylist() == ["i1", "i2"]
