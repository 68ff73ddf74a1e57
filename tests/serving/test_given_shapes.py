"""Given and observed events may have any shape that the run's log had."""

from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bst_jax import UserError, load_config, load_run
from tests.helpers import START, TIMELINE, impressions, untrained_run

pytestmark = pytest.mark.filterwarnings("ignore::bst_jax.InputWarning")
SHOWN, VIEWED = impressions(users=4)
CUT = START + 50 * 220
NEWER = [row for row in SHOWN if row["timestamp"] >= CUT]
OPTIONS = TIMELINE | {
    "model.small_table_scale": 1.0,
    "data.columns.category": "",
    "data.split.valid_start": str(START + 50 * 160),
    "data.split.test_start": str(START + 50 * 180),
}
CLICK_ROWS = {"data.label.positive_values": "click", "data.label.impression_values": "impression"}


def before(events, time=CUT):
    return [event for event in events if event["timestamp"] < time]


def written(path, rows):
    pq.write_table(pa.Table.from_pylist(rows), path)
    return str(path)


def models(folder, events, options, **second_logs):
    """One model on the whole logs, and the folder of the same one on their start."""
    for name, end in (("whole", 2 * START), ("early", CUT)):
        paths = {
            f"data.{role}_path": written(folder / f"{role}_{name}.parquet", before(rows, end))
            for role, rows in second_logs.items()
        }
        config = load_config("log.py:timeline", OPTIONS | options | paths)
        untrained_run(config, folder / name, events=before(events, end))
    return load_run(folder / "whole"), folder / "early"


def clicks():
    """Those from shortly before the cut on take up to five minutes, and so often come late."""
    rng = np.random.default_rng(0)
    return [
        row | {"timestamp": row["timestamp"] + int(rng.integers(300 if is_late else 40))}
        for row in SHOWN
        if row["label"]
        for is_late in [row["timestamp"] >= CUT - 200]
    ]


def assert_same_scores(model, whole, history=None):
    np.testing.assert_allclose(model.score(NEWER, history), whole.score(NEWER), atol=1e-6)


@pytest.mark.parametrize("click_ids", [True, False])
@pytest.mark.parametrize(
    "options",
    [{}, {"data.history": "all", "data.columns.action": "label", "data.outcome_delay": 100}],
    ids=["default", "actions"],
)
def test_a_click_row_labels_its_impression_in_any_call(tmp_path, options, click_ids):
    blank = {"position": None} if click_ids else {"position": None, "request_id": None}
    events = [row | {"label": "impression"} for row in SHOWN]
    events += [row | blank | {"label": "click"} for row in clicks()]
    unmatched = [row | {"item_id": "i0", "request_id": None} for row in events[-80::10]]
    events = sorted(events + unmatched, key=lambda event: event["timestamp"])
    whole, early = models(tmp_path, events, CLICK_ROWS | options)
    assert_same_scores(whole, whole, events)
    model = load_run(early)
    for start in range(CUT, CUT + 1500, 300):
        model.observe([e for e in events if start <= e["timestamp"] < start + 300])
    assert_same_scores(model, whole)
    model.observe([event for event in events if event["label"] == "click"])
    assert_same_scores(model, whole)


def test_a_click_of_a_second_file_is_observed_by_its_request(tmp_path):
    shown = [{key: x for key, x in row.items() if key != "label"} for row in SHOWN]
    names = ("request_id", "user_id", "item_id", "timestamp")
    logged = [{name: row[name] for name in names} for row in clicks()]
    whole, early = models(tmp_path, shown, {}, clicks=logged)
    model = load_run(early)
    model.observe([row for row in shown if row["timestamp"] >= CUT])
    model.observe([row for row in clicks() if row["timestamp"] >= CUT])
    assert_same_scores(model, whole)

    newer = [row for row in shown if row["timestamp"] >= CUT]
    new_clicks = [row for row in logged if row["timestamp"] >= CUT]
    model = load_run(early)
    model.observe(newer)
    with pytest.raises(UserError, match=r"observe\(clicks=TABLE\)"):
        model.observe(new_clicks)
    model.observe(clicks=new_clicks)
    model.observe(newer)
    assert_same_scores(model, whole)
    in_one_table = [row | {"label": 0} for row in shown] + clicks()
    assert_same_scores(whole, whole, in_one_table)


@pytest.mark.parametrize("has_request_ids", [True, False])
def test_observed_clicks_with_coarse_times_count_from_their_end(tmp_path, has_request_ids):
    shown = [{key: x for key, x in row.items() if key != "label"} for row in SHOWN]
    names = ["user_id", "item_id", *["request_id"] * has_request_ids]
    logged = [
        {name: row[name] for name in names} | {"timestamp": row["timestamp"] // 60 * 60}
        for row in clicks()
        if not CUT - 60 <= row["timestamp"] < CUT + 60  # The cut parts no click from its row.
    ]
    whole, early = models(tmp_path, shown, {}, clicks=logged)
    model = load_run(early)
    model.observe([row for row in shown if row["timestamp"] >= CUT])
    new_clicks = [row for row in logged if row["timestamp"] >= CUT]
    model.observe(clicks=new_clicks[:1])  # One row alone cannot show that times are coarse.
    model.observe(clicks=new_clicks[1:])

    def click_times(trained):
        store = trained._saved.coder.known.store
        return sorted((store.times + store.click_lags)[store.labels == 1])

    assert click_times(model) == click_times(whole)
    assert (click_times(model)[-1] + 1) % (60 * 10**6) == 0
    assert_same_scores(model, whole)


def test_behaviour_is_observed_with_its_own_names_time_format_and_unit(tmp_path):
    def by_minute(views):
        times = (datetime.fromtimestamp(view["timestamp"], UTC) for view in views)
        return [
            {"visitor": view["user_id"], "item_id": view["item_id"]}
            | {"timestamp": time.strftime("%y%m%d%H%M")}
            for view, time in zip(views, times, strict=True)
        ]

    options = {"data.behaviour.user": "visitor", "data.behaviour.time_format": "%y%m%d%H%M"}
    config = load_config("log.py:timeline", OPTIONS | options)
    untrained_run(config, tmp_path / "whole", events=SHOWN, behaviour=by_minute(VIEWED))
    untrained_run(config, tmp_path / "early", events=SHOWN, behaviour=by_minute(before(VIEWED)))
    model = load_run(tmp_path / "early")
    # Some views of one minute are identical rows, which only an id tells from a repeat.
    model.observe([view | {"event_id": index} for index, view in enumerate(by_minute(VIEWED))])
    assert_same_scores(model, load_run(tmp_path / "whole"))


@pytest.mark.parametrize("labels", ["clicked", "parallel"])
def test_a_row_may_list_a_request(tmp_path, labels):
    lists = []
    for number in range(240):
        rows = [row for row in SHOWN if row["request_id"] == f"r{number}"]
        values = {
            "clicked": [row["item_id"] for row in rows if row["label"]],
            "parallel": [row["label"] for row in rows],
        }
        shared = {name: rows[0][name] for name in ("request_id", "user_id", "timestamp")}
        lists.append(shared | {"shown": [row["item_id"] for row in rows], "y": values[labels]})
    options = {"data.columns.shown_items": "shown", "data.columns.label": "y"}
    whole, early = models(tmp_path, lists, options, behaviour=VIEWED)
    model = load_run(early)
    model.observe(VIEWED)
    model.observe([{key: x for key, x in row.items() if key != "y"} for row in lists[220:]])
    model.observe([row | {"y": 1, "position": None} for row in NEWER if row["label"]])
    assert_same_scores(model, whole)
    model = load_run(early)
    model.observe(VIEWED)
    model.observe(lists[220:])
    assert_same_scores(model, whole)
    from_one = [row | {"position": row["position"] + 1} for row in NEWER]
    np.testing.assert_allclose(whole.score(lists[220:]), whole.score(from_one), atol=1e-6)


def test_joined_lists_get_a_score_for_each_item_with_its_position(tmp_path):
    lists = []
    for number in range(240):
        rows = [row for row in SHOWN if row["request_id"] == f"r{number}"]
        joined = {name: "|".join(str(row[name]) for row in rows) for name in ("item_id", "label")}
        lists.append({name: rows[0][name] for name in ("user_id", "timestamp")} | joined)
    model, _ = models(tmp_path, lists, {"data.features.context": ("position",)})
    expected = model.score([row | {"position": row["position"] + 1} for row in NEWER])
    np.testing.assert_allclose(model.score(lists[220:]), expected, atol=1e-6)
    alone = lists[220] | {"item_id": NEWER[0]["item_id"], "label": "0"}
    np.testing.assert_allclose(model.score([alone, lists[221]])[0], expected[0], atol=1e-6)
    assert np.abs(model.score(NEWER) - expected).max() > 1e-3


def test_a_blank_label_is_no_click_where_it_was_none_in_training(tmp_path):
    names = ("user_id", "item_id", "timestamp")
    rows = [{name: row[name] for name in names} | {"label": row["label"] or None} for row in SHOWN]
    whole, early = models(tmp_path, rows, {}, behaviour=VIEWED)
    model = load_run(early)
    model.observe(rows)
    model.observe(VIEWED)
    assert_same_scores(model, whole)
