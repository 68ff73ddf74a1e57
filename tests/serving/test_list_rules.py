"""`rank` follows the rules of `recommend`, and `recommend` takes the time of `rank`."""

import duckdb
import numpy as np
import pyarrow.parquet as pq
import pytest

from bst_jax import UserError, load_config, load_run
from tests.commands import run_command
from tests.helpers import START, TWO_STAGES, purchases, untrained_run, write_csv
from tests.serving.observed_logs import CASES

pytestmark = pytest.mark.filterwarnings("ignore::bst_jax.InputWarning")
ITEMS = [f"i{number}" for number in range(1, 25)]
ROWS = [
    {"item_id": item, "category": category, "shelf": index % 3 or None}
    for index, (item, category) in enumerate(
        zip([*ITEMS, "a", "b", "c"], [None] * 23 + ["c2", "x", "x", None], strict=True)
    )
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rules") / "run"
    config = load_config("log.py:next_item", TWO_STAGES)
    untrained_run(config, folder, events=purchases())
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return load_run(folder)


def items(table):
    return table["item_id"].to_pylist()


def scores(table):
    return dict(zip(items(table), table["score"].to_pylist(), strict=True))


@pytest.mark.parametrize(
    "rules",
    [
        {"exclude": ["i3", "a", "unheard of"]},
        {"exclude": "i3,i4", "cap": 2},
        {"exclude": {"item_id": ITEMS[::2]}, "cap": 1},
        {"exclude": [{"user_id": "u3", "item_id": "i5"}, {"user_id": "u4", "item_id": "i6"}]},
        {"cap": 2, "cap_by": "shelf"},
    ],
)
def test_rank_keeps_what_recommend_lists(model, rules, tmp_path, monkeypatch):
    listed = model.recommend("u3", k=99, seen="include", items=ROWS, details=ROWS, **rules)
    from_file = model.rank(write_csv(tmp_path / "items.csv", ROWS), user="u3", **rules)
    monkeypatch.delattr(duckdb, "connect")
    ranked = model.rank(ROWS, user="u3", **rules)
    assert len(ranked) < len(ROWS)
    assert set(items(ranked)) == set(items(listed))
    assert ranked == from_file
    whole = model.rank(ROWS, user="u3").to_pylist()
    assert ranked.to_pylist() == [row for row in whole if row["item_id"] in items(listed)]


def test_the_rules_cope_with_repeated_blank_and_no_candidates(model):
    ranked = model.rank(["i1", "i2", None, "i1"], user="u3", exclude=["i1", None], cap=1)
    assert set(items(ranked)) == {"i2", None}
    assert len(model.rank(["i1"], user="u3", exclude=["i1"], cap=1)) == 0
    assert len(model.rank([], user="u3", exclude=["i1"], cap=1)) == 0


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        ({"cap": 0}, "cap is 0"),
        ({"cap_by": "shelf"}, "cap_by needs cap"),
        ({"cap": 1, "cap_by": "shelf"}, "Give the candidates as a table"),
        ({"exclude": [{"customer": "u3", "item_id": "i1"}]}, "has no column 'user_id'"),
    ],
)
def test_a_faulty_rule_is_refused(model, rules, cause):
    with pytest.raises(UserError, match=cause):
        model.rank(ITEMS, user="u3", **rules)


def test_a_service_can_count_what_was_unknown_and_unused(model):
    counting = model.copy()
    reports = []
    counting.report_input = reports.append
    counting.rank([row | {"timestamp": 0} for row in ROWS], user="nobody", cap=1)
    (report,) = reports
    assert report.counts() == {"user": (1, 1), "item": (27, 3), "category": (3, 2)}
    (note,) = report.notes()
    assert "'timestamp' was ignored" in note


def test_recommend_scores_as_rank_does_at_a_time(model, tmp_path):
    counting = load_run(CASES["behaviour"].write_run(tmp_path / "counting"))
    for first, second, time in (
        (model, None, START + 30 * 86_400),
        (counting, None, START + 5000),
        (model, counting, START + 5000),
    ):
        options = {"k": 5, "seen": "include", "rerank": second}
        listed = first.recommend("u4", time=time, **options)
        ranked = (second or first).rank(items(listed), user="u4", time=time)
        assert scores(listed) == pytest.approx(scores(ranked), abs=1e-5)
        assert not np.allclose(listed["score"], first.recommend("u4", **options)["score"])


def test_an_item_that_the_user_has_only_after_the_time_is_not_seen(model):
    time = START + 30 * 86_400
    own = [event for event in purchases() if event["user_id"] == "u4"]
    earlier = {event["item_id"] for event in own if event["timestamp"] < time}
    assert set() < earlier < {event["item_id"] for event in own}
    listed = model.recommend("u4", k=99, time=time, seen="exclude")
    assert set(items(listed)) == set(items(model.recommend("u4", k=99, seen="include"))) - earlier


def test_the_command_takes_a_time(folder, model, tmp_path):
    output = tmp_path / "lists.parquet"
    time = START + 30 * 86_400
    run_command("bst_jax.recommend", f"--workdir={folder}", f"--output={output}", f"--time={time}")
    assert items(pq.read_table(output)) == items(model.recommend(time=time))
