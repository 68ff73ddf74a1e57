"""The journal gives back what it was given, and erases what it is asked to."""

import sqlite3
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bst_jax.core.errors import UserError
from bst_jax.service import journal as journal_module
from bst_jax.service.journal import (
    Call,
    Journal,
    JournalReader,
    Progress,
    Row,
    Snapshot,
    StateError,
    as_json,
    batches,
)
from tests.service.states import files_with, full_disk

PROGRESS = Progress("run", 10, 0, 0, 0.0, 0.0)
CELLS = st.none() | st.booleans() | st.integers() | st.floats(-1e300, 1e300) | st.text(max_size=5)
TABLES = st.lists(st.dictionaries(st.sampled_from(["a", "b", "'; --"]), CELLS), max_size=4)
CALLS = st.lists(st.tuples(TABLES, TABLES).filter(any), max_size=8).map(
    lambda calls: [Call(number, *tables) for number, tables in enumerate(calls, 1)]
)


@pytest.fixture
def journal(tmp_path):
    with closing(Journal(tmp_path / "journal.sqlite")) as journal:
        yield journal


def append(journal, events=(), clicks=(), new_events=1):
    rows = [
        Row(name, row.get("user"), text)
        for name, table in {"events": events, "clicks": clicks}.items()
        for row, text in zip(table, as_json(table, name), strict=True)
    ]
    return journal.append(rows, new_events)


def forget(journal, user, call):
    journal.set_snapshot(Snapshot("name", call), PROGRESS, journal.erasure(user, call))
    journal.empty_write_ahead_log()


@given(calls=CALLS, after=st.integers(0, 8), page=st.integers(1, 6))
def test_calls_come_back_as_they_were_given(tmp_path_factory, calls, after, page):
    path = tmp_path_factory.mktemp("a ?#% b") / "journal.sqlite"
    with closing(Journal(path)) as journal, pytest.MonkeyPatch.context() as patch:
        patch.setattr(journal_module, "_ROWS_PER_TRANSACTION", page)
        for call in calls:
            assert append(journal, call.events, call.clicks) == call.number
        assert repr(list(JournalReader(path).calls(after))) == repr(calls[after:])
        assert list(journal.calls(through=after)) == calls[:after]


@given(calls=CALLS, max_rows=st.integers(1, 20))
def test_batches_hold_each_row_once_among_rows_of_like_tables(calls, max_rows):
    def columns(rows):
        return {(name, type(cell)) for row in rows for name, cell in row.items()}

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(journal_module, "MAX_ROWS", max_rows)
        joined = list(batches(calls))
    place = {id(row): (index, name) for index, (name, rows) in enumerate(joined) for row in rows}
    assert sum(len(rows) for _, rows in joined) == sum(len(c.events + c.clicks) for c in calls)
    last_events = -1
    for call in calls:
        for name in ("events", "clicks"):
            if rows := getattr(call, name):
                [(index, batch_name)] = {place[id(row)] for row in rows}
                assert (batch_name, columns(joined[index][1])) == (name, columns(rows))
                if name == "events":
                    last_events = max(last_events, index)
                assert name == "events" or index > last_events


def test_like_calls_become_one_batch():
    calls = [Call(number, [{"a": number}], []) for number in range(5)]
    assert list(batches(calls)) == [("events", [{"a": number} for number in range(5)])]


@pytest.mark.parametrize("rows", [[{"a": float("nan")}], [{"a": b"bytes"}], [[1]], "log.csv"])
def test_what_is_not_rows_of_json_is_refused(rows):
    with pytest.raises(UserError, match="`events`"):
        as_json(rows, "events")


def test_a_full_disk_refuses_a_call_whole_and_the_next_is_taken(journal, tmp_path):
    append(journal, [{"n": 0}])
    room = (tmp_path / "journal.sqlite-wal").stat().st_size + 20_000
    with full_disk(room), pytest.raises(StateError, match="could not be written"):
        append(journal, [{"n": n} for n in range(5000)])
    assert append(journal, [{"n": 1}]) == 2
    assert [call.events for call in journal.calls()] == [[{"n": 0}], [{"n": 1}]]


def test_pruning_keeps_the_latest_events_and_all_after_the_snapshot(journal, monkeypatch):
    monkeypatch.setattr(journal_module, "_ROWS_PER_TRANSACTION", 2)
    for number, new_events in enumerate([5, 5, 5, 5, 0, 5], 1):
        append(journal, [{"n": number}], new_events=new_events)

    def kept(snapshot_call, max_events):
        journal.set_snapshot(Snapshot("name", snapshot_call), PROGRESS)
        journal.prune(max_events)
        return [call.number for call in journal.calls()]

    assert kept(6, max_events=22) == [1, 2, 3, 4, 5, 6]
    assert kept(1, max_events=1) == [2, 3, 4, 5, 6]
    assert kept(6, max_events=11) == [3, 4, 5, 6]
    assert kept(6, max_events=10) == [4, 5, 6]  # A call that brings only labels takes no room.
    assert kept(6, max_events=1) == [6]
    assert append(journal, [{"n": 7}]) == 7


def test_no_byte_of_a_forgotten_user_is_left(journal, tmp_path):
    # With plain deletions this fails, since SQLite leaves copies of the rows that it has moved.
    rng = np.random.default_rng(0)
    users = [f"USER{number}X" for number in range(60)]
    for _ in range(30):
        rows = [
            {
                "user": users[user],
                "text": "a" * rng.choice([5, 60, 200, 5000], p=[0.4, 0.4, 0.19, 0.01]),
            }
            for user in rng.integers(len(users), size=200)
        ]
        append(journal, rows)
    for index, user in enumerate(users):
        assert files_with(user, tmp_path)
        forget(journal, user, call=30)
        assert not files_with(user, tmp_path)
        assert journal.forgotten_among(users) == users[: index + 1]
        journal.prune(30 - index // 3)
    with closing(sqlite3.connect(tmp_path / "journal.sqlite")) as db:
        assert db.execute("SELECT count(*) FROM rows").fetchone() == (11 * 200 + 1001,)


def test_a_users_rows_after_the_forgetting_stay(journal):
    for _ in range(2):
        append(journal, [{"user": "a"}, {"user": "b"}], [{"user": "a"}])
    forget(journal, "a", call=1)
    assert list(journal.calls()) == [
        Call(1, [{"user": "b"}], []),
        Call(2, [{"user": "a"}, {"user": "b"}], [{"user": "a"}]),
    ]


def test_erasing_says_when_another_program_keeps_it_from_finishing(tmp_path, monkeypatch):
    monkeypatch.setattr(journal_module, "_BUSY_SECONDS", 0)
    path = tmp_path / "journal.sqlite"
    with closing(Journal(path)) as journal:
        append(journal, [{"user": "someone"}])
        with closing(sqlite3.connect(path)) as other:
            other.execute("BEGIN").execute("SELECT * FROM rows").fetchall()
            with pytest.raises(StateError, match="Another program is reading"):
                forget(journal, "someone", call=1)
        forget(journal, "someone", call=1)
        assert not files_with("someone", tmp_path)


def test_a_damaged_journal_is_named(tmp_path):
    path = tmp_path / "journal.sqlite"
    path.write_bytes(b"no database" * 1000)
    with pytest.raises(StateError, match=r"journal\.sqlite.*not a database"):
        Journal(path)
