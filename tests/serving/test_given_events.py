"""What an event without a label is, and which request may see behaviour that carries an id."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bst_jax import UserError, load_config, load_run
from bst_jax.serving import plain
from tests.helpers import START, TIMELINE, impressions, untrained_run

pytestmark = pytest.mark.filterwarnings("ignore::bst_jax.InputWarning")
SHOWN, VIEWED = impressions(users=4)
CUT = START + 50 * 220
OLDER = [row for row in SHOWN if row["timestamp"] < CUT]
NEWER = [row for row in SHOWN if row["timestamp"] >= CUT]
UNCLICKED = [row | {"label": 0} for row in NEWER]
OPTIONS = TIMELINE | {"model.small_table_scale": 1.0, "data.columns.category": ""}


def without(rows, *names):
    return [{key: x for key, x in row.items() if key not in names} for row in rows]


def one_table(*logs):
    rows = [row for log in logs for row in log]
    blank = dict.fromkeys(key for row in rows for key in row)
    return [blank | row for row in rows]


def views_of(shown, seconds_before):
    """A view of each clicked item, with its request's id."""
    clicks = without((row for row in shown if row["label"]), "label", "position", "device")
    return [row | {"timestamp": row["timestamp"] - seconds_before} for row in clicks]


def run_in(folder, shown, viewed, options=None):
    options = OPTIONS | (options or {})
    if viewed:
        pq.write_table(pa.Table.from_pylist(viewed), folder / "viewed.parquet")
        options["data.behaviour_path"] = str(folder / "viewed.parquet")
    untrained_run(load_config("log.py:timeline", options), folder / "run", events=shown)
    return folder / "run"


def scores_after(run, *tables, rows=NEWER):
    model = load_run(run)
    for table in tables:
        model.observe(table)
    return model.score(rows).tolist()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return run_in(tmp_path_factory.mktemp("given"), OLDER, VIEWED)


@pytest.fixture(scope="module")
def tagged_run(tmp_path_factory):
    """Its behaviour carries request ids."""
    return run_in(tmp_path_factory.mktemp("tagged"), OLDER, views_of(OLDER, 0))


@pytest.mark.parametrize("lacking", [(), ("position",), ("request_id",)])
@pytest.mark.parametrize("has_column", [False, True])
def test_a_row_with_a_request_id_or_a_position_has_no_click_yet(run, lacking, has_column):
    rows = without(NEWER, "label", *lacking)
    if has_column:
        rows = [row | {"label": None} for row in rows]
    unclicked = without(UNCLICKED, *lacking)
    assert scores_after(run, rows) == scores_after(run, unclicked)
    model = load_run(run)
    expected = model.score(NEWER, one_table(OLDER, unclicked, VIEWED))
    np.testing.assert_array_equal(model.score(NEWER, one_table(OLDER, rows, VIEWED)), expected)


def test_the_mark_overrules_the_other_columns(run):
    bare = without(NEWER, "label", "request_id", "position")
    as_behaviour = scores_after(run, bare)
    as_impressions = scores_after(run, without(UNCLICKED, "position"))
    assert as_behaviour != as_impressions
    marked = [row | {"is_behaviour": True} for row in without(NEWER, "label")]
    assert scores_after(run, marked) == as_behaviour
    assert scores_after(run, [row | {"is_behaviour": False} for row in bare]) == as_impressions


@pytest.mark.parametrize(
    ("options", "labels"),
    [
        ({}, (0, 1)),
        ({"data.label.threshold": 0}, (-1, 0)),
        ({"data.label.positive_values": "buy"}, ("skip", "buy")),
    ],
)
def test_it_has_no_click_under_any_rule_and_in_a_run_without_behaviour(tmp_path, options, labels):
    older, unclicked = (
        [e | {"label": labels[e["label"]]} for e in log] for log in (OLDER, UNCLICKED)
    )
    run = run_in(tmp_path, older, [], options)
    expected = scores_after(run, unclicked)
    assert scores_after(run, without(NEWER, "label")) == expected != scores_after(run)
    with pytest.raises(UserError, match="no column 'label'"):
        scores_after(run, without(NEWER, "label", "request_id", "position"))


def test_with_several_outcomes_a_table_without_labels_is_told_apart_too(tmp_path):
    older = [row | {"bought": row["position"] % 2} for row in OLDER]
    run = run_in(tmp_path, older, VIEWED[:100], {"data.columns.labels": ("label", "bought")})
    together = one_table(without(NEWER, "label"), VIEWED[100:])
    assert scores_after(run, together) == scores_after(run, UNCLICKED, VIEWED[100:])


def test_where_behaviour_has_request_ids_the_position_tells(tagged_run):
    views = views_of(NEWER, -1)
    marked = [row | {"is_behaviour": True} for row in views]
    together = one_table(without(NEWER, "label"), views)
    assert scores_after(tagged_run, together) == scores_after(tagged_run, UNCLICKED, marked)


def test_where_behaviour_has_positions_the_request_id_tells(tmp_path):
    viewed = [row | {"position": 0} for row in VIEWED]
    run = run_in(tmp_path, OLDER, viewed[:100])
    assert scores_after(run, without(NEWER, "label")) == scores_after(run, UNCLICKED)
    assert scores_after(run, viewed[100:]) == scores_after(run, VIEWED[100:])


def test_a_row_that_either_log_could_hold_is_refused_until_it_is_marked(tmp_path):
    def with_action(views):
        return [row | {"action": "view"} for row in views]

    older = without(OLDER, "position")
    run = run_in(
        tmp_path, older, with_action(views_of(OLDER, 0)), {"data.columns.action": "action"}
    )
    rows = without(NEWER, "label", "position")
    with pytest.raises(UserError, match=f"{len(rows)} row.*Add a column 'is_behaviour'"):
        scores_after(run, rows)
    marked = [row | {"is_behaviour": False} for row in rows]
    assert scores_after(run, marked) == scores_after(run, UNCLICKED)
    views = with_action(views_of(NEWER, -1))  # No impression has had an action.
    assert scores_after(run, views) == scores_after(run, without(views, "request_id"))


@pytest.mark.parametrize("max_rows", [plain.MAX_ROWS, 0], ids=["fast", "reader"])
def test_a_scored_request_sees_no_behaviour_with_its_id(tagged_run, monkeypatch, max_rows):
    monkeypatch.setattr(plain, "MAX_ROWS", max_rows)
    early, on_time = views_of(NEWER, 1), views_of(NEWER, 0)
    expected = scores_after(tagged_run, on_time)
    assert scores_after(tagged_run, early) == expected
    assert scores_after(tagged_run, without(early, "request_id")) != expected
    model = load_run(tagged_run)
    np.testing.assert_array_equal(model.score(NEWER, early), model.score(NEWER, on_time))


def test_an_observed_request_hides_its_behaviour_whichever_comes_first(tagged_run):
    rows = without(NEWER, "request_id")
    early = views_of(NEWER, 1)
    expected = scores_after(tagged_run, NEWER, views_of(NEWER, 0), rows=rows)
    assert scores_after(tagged_run, NEWER, early, rows=rows) == expected
    assert scores_after(tagged_run, early, NEWER, rows=rows) == expected
    sent_again = (early, NEWER, early, views_of(OLDER, 1))
    assert scores_after(tagged_run, *sent_again, rows=rows) == expected


def test_an_id_that_is_used_again_hides_only_the_nearest_behaviour(tagged_run):
    first = [row for row in NEWER if row["request_id"] == "r220"]
    again = [row | {"timestamp": row["timestamp"] + 86_400} for row in first]
    views = views_of(first, -1)
    expected = scores_after(tagged_run, first, without(views, "request_id"), rows=again)
    assert scores_after(tagged_run, first, views, rows=again) == expected
