"""The *journal* is a SQLite database of all that a service has been told, and has done about it.

A *call* is one accepted `observe`, and calls are numbered from 1. A *snapshot* is a saved model
that holds all calls up to some number. The journal names the newest snapshot, and lists the calls
after which the model has since learned. Together these rebuild the model exactly.

Older calls are kept too, since a newly trained run has to be told of them.

A forgotten user's bytes must leave the file. SQLite's `secure_delete` does not ensure that: a
deletion moves the neighbouring rows between pages, and old copies of those can stay behind. So a
row is *blanked* instead, which overwrites it with as many zeros and moves nothing. Only blank rows
are ever deleted, and only if their neighbours are blank too.
"""

import hashlib
import json
import secrets
import sqlite3
import threading
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

from bst_jax.core.errors import UserError
from bst_jax.serving.plain import MAX_ROWS

TABLES = ("events", "clicks")
_ROWS_PER_TRANSACTION = 10_000  # No reading or pruning keeps the other connections waiting long.
_BUSY_SECONDS = 10
_BLANK_MARGIN = 1000  # A deletion moves rows among three pages, which hold fewer rows than this.
_BLANK_ROWS = (
    "UPDATE rows SET user = zeroblob(length(CAST(user AS BLOB))), json = zeroblob(length(json))"
)
_SCHEMA = """
CREATE TABLE IF NOT EXISTS calls (number INTEGER PRIMARY KEY, events_so_far INTEGER NOT NULL);
CREATE TABLE IF NOT EXISTS rows (
    id INTEGER PRIMARY KEY,
    call INTEGER NOT NULL,
    table_name TEXT NOT NULL,
    user TEXT,
    json TEXT NOT NULL
);
CREATE INDEX IF NOT EXISTS rows_by_call ON rows (call);
CREATE TABLE IF NOT EXISTS rounds (id INTEGER PRIMARY KEY, after_call INTEGER NOT NULL);
CREATE TABLE IF NOT EXISTS forgotten (hash BLOB PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS facts (name TEXT PRIMARY KEY, json TEXT NOT NULL);
"""


class StateError(Exception):
    """A `StateError` says that the state could not be read or written, as when the disk is full."""


class Call(NamedTuple):
    """A `Call` holds the rows of one accepted `observe`."""

    number: int
    events: list[dict]
    clicks: list[dict]


class Row(NamedTuple):
    """A `Row` is one row of a call, as it is stored."""

    table_name: str  # one of `TABLES`
    user: str | None  # in the run's spelling
    json: str


class Snapshot(NamedTuple):
    """A `Snapshot` names a saved model, and the last call that it holds."""

    name: str
    call: int


class Erasure(NamedTuple):
    """An `Erasure` says what the journal keeps of a forgotten user, and what it blanks."""

    user_hash: bytes
    row_ids: list[tuple]


@dataclass(frozen=True)
class Progress:
    """A `Progress` says which run is served, and how far it has learned. Times are in seconds."""

    run: str  # a digest of the run's files
    run_events: int  # the number of events that the run came with
    rounds: int  # those that have learned something since the service took up the run
    round_call: int  # the last call that the latest round had
    round_present: float  # the model's present in that round
    weights_changed_at: float  # by the clock


class JournalReader:
    """A `JournalReader` changes nothing, and may be used while a service writes the journal."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def calls(self, after: int = 0, through: int | None = None) -> Iterator[Call]:
        """Yields some calls in their order. By default they end with the one that is now last."""
        last = self.last_call() if through is None else through
        while after < last:
            stop = min(self._end_of_page(after) or last, last)
            rows = self._query(
                "SELECT call, table_name, json FROM rows WHERE call > ? AND call <= ? "
                "AND typeof(json) = 'text' ORDER BY call, id",
                (after, stop),
            )
            for number, rows_of_call in groupby(rows, itemgetter(0)):
                call = Call(number, [], [])
                for _, table_name, text in rows_of_call:
                    getattr(call, table_name).append(json.loads(text))
                yield call
            after = stop

    def last_call(self) -> int:
        """Returns the number of the latest call, or 0."""
        return self._value("SELECT max(number) FROM calls") or 0

    def rounds(self) -> list[int]:
        """Returns, for each round since the newest snapshot, the last call that it had."""
        return [call for (call,) in self._query("SELECT after_call FROM rounds ORDER BY id")]

    def snapshot(self) -> Snapshot | None:
        """Returns the newest snapshot, or None if the service has never been ready."""
        stored = self._fact("snapshot")
        return stored and Snapshot(**stored)

    def progress(self) -> Progress | None:
        """Returns the progress after the latest round, or None if there is no snapshot yet."""
        stored = self._fact("progress")
        return stored and Progress(**stored)

    def forgotten_among(self, users: Iterable[str]) -> list[str]:
        """Returns those of some ids that have been forgotten."""
        hashes = {hashed for (hashed,) in self._query("SELECT hash FROM forgotten")}
        if not hashes:
            return []
        salt = self._fact("salt")
        return [user for user in users if _salted_hash(salt, user) in hashes]

    def _end_of_page(self, after: int) -> int | None:
        """Returns the call that ends one transaction's worth of rows, or None if fewer are left."""
        query = "SELECT call FROM rows WHERE call > ? ORDER BY call LIMIT 1 OFFSET ?"
        return self._value(query, (after, _ROWS_PER_TRANSACTION))

    def _fact(self, name: str) -> Any:
        text = self._value("SELECT json FROM facts WHERE name = ?", (name,))
        return text and json.loads(text)

    def _value(self, query: str, values: Sequence = ()) -> Any:
        rows = self._query(query, values)
        return rows[0][0] if rows else None

    def _query(self, query: str, values: Sequence = ()) -> list[tuple]:
        """Reads through a connection of its own, so that it holds up no write."""
        address = f"{self._path.absolute().as_uri()}?mode=ro"
        with (
            _as_state_error(f"{self._path} could not be read"),
            closing(sqlite3.connect(address, timeout=_BUSY_SECONDS, uri=True)) as db,
        ):
            return db.execute(query, values).fetchall()


class Journal(JournalReader):
    """A `Journal` is the one writer. Each write is on the disk when it returns, or not at all."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._lock = threading.Lock()
        with _as_state_error(f"{path} could not be opened"):
            self._db = sqlite3.connect(path, timeout=_BUSY_SECONDS, check_same_thread=False)
        try:
            self._set_up()
        except StateError:
            self._db.close()
            raise

    def append(self, rows: Sequence[Row], new_events: int) -> int:
        """Adds a call that gave the model this many further events, and returns its number."""
        with self._transaction() as db:
            latest = db.execute("SELECT * FROM calls ORDER BY number DESC LIMIT 1").fetchone()
            last_number, events_so_far = latest or (0, 0)
            number = last_number + 1
            events_so_far += max(new_events, 0)  # An impression can take up several lone clicks.
            db.execute("INSERT INTO calls VALUES (?, ?)", (number, events_so_far))
            values = [(number, *row) for row in rows]
            db.executemany("INSERT INTO rows VALUES (NULL, ?, ?, ?, ?)", values)
        return number

    def add_round(self, progress: Progress) -> None:
        """Records that the model has learned after the call `progress.round_call`."""
        with self._transaction() as db:
            db.execute("INSERT INTO rounds VALUES (NULL, ?)", (progress.round_call,))
            self._set_fact("progress", asdict(progress))

    def erasure(self, user: str, through: int) -> Erasure:
        """Finds a user's rows up to a call. That reads the whole journal, and holds up no write."""
        query = "SELECT id FROM rows NOT INDEXED WHERE user = ? AND call <= ?"
        return Erasure(_salted_hash(self._fact("salt"), user), self._query(query, (user, through)))

    def set_snapshot(
        self, snapshot: Snapshot, progress: Progress, erasure: Erasure | None = None
    ) -> None:
        """Names a newer snapshot, which holds all rounds so far.

        Args:
            snapshot: The snapshot.
            progress: That of its model.
            erasure: A user whom its model has just forgotten. Their rows go in the same write,
                since an earlier snapshot needs them to repeat its rounds.
        """
        with self._transaction() as db:
            db.execute("DELETE FROM rounds")
            self._set_fact("snapshot", snapshot._asdict())
            self._set_fact("progress", asdict(progress))
            if erasure:
                db.execute("INSERT OR IGNORE INTO forgotten VALUES (?)", (erasure.user_hash,))
                db.executemany(f"{_BLANK_ROWS} WHERE id = ?", erasure.row_ids)

    def prune(self, max_events: int) -> None:
        """Deletes the calls before those that brought the last `max_events` events.

        The calls after the newest snapshot always stay.
        """
        snapshot = self.snapshot()
        total = self._value("SELECT events_so_far FROM calls ORDER BY number DESC LIMIT 1") or 0
        query = "SELECT number FROM calls WHERE events_so_far > ? ORDER BY number LIMIT 1"
        first_kept = self._value(query, (total - max_events,))
        if snapshot is None or first_kept is None:
            return
        last = min(first_kept - 1, snapshot.call)
        stop = self._value("SELECT min(number) - 1 FROM calls")
        while stop < last:
            stop = min(self._end_of_page(stop) or last, last)
            with self._transaction() as db:
                db.execute(f"{_BLANK_ROWS} WHERE call <= ?", (stop,))
                last_blank = "(SELECT max(id) FROM rows WHERE call = ?)"
                db.execute(f"DELETE FROM rows WHERE id < {last_blank} - ?", (stop, _BLANK_MARGIN))
                db.execute("DELETE FROM calls WHERE number <= ?", (stop,))

    def empty_write_ahead_log(self) -> None:
        """Finishes an erasure, since that file still holds the rows as they were."""
        with self._transaction() as db:
            is_busy, *_ = db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
        if is_busy:
            raise StateError(
                f"Another program is reading {self._path}, so forgotten rows could not be "
                "erased from its files. Try again when it has finished."
            )

    def close(self) -> None:
        """Closes the database. Later writes raise a `StateError`."""
        with self._lock:
            self._db.close()

    def _set_up(self) -> None:
        with self._transaction() as db:
            for pragma in ("journal_mode = WAL", "synchronous = FULL", "secure_delete = ON"):
                db.execute(f"PRAGMA {pragma}")
            db.executescript(f"BEGIN; {_SCHEMA}")
            salt = json.dumps(secrets.token_hex(16))
            db.execute("INSERT OR IGNORE INTO facts VALUES ('salt', ?)", (salt,))

    def _set_fact(self, name: str, value: Any) -> None:
        self._db.execute("INSERT OR REPLACE INTO facts VALUES (?, ?)", (name, json.dumps(value)))

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._lock, _as_state_error(f"{self._path} could not be written"), self._db:
            yield self._db


def as_json(rows: Sequence[dict], table_name: str) -> list[str]:
    """Returns the text in which the journal keeps each of a table's rows."""
    if not all(isinstance(row, dict) for row in rows):
        raise UserError(f"`{table_name}` must be a list of rows, each with its cells by name.")
    try:
        return [json.dumps(row, allow_nan=False, separators=(",", ":")) for row in rows]
    except (TypeError, ValueError) as error:
        raise UserError(f"`{table_name}` holds a value that JSON cannot: {error}.") from None


def batches(calls: Iterable[Call]) -> Iterator[tuple[str, list[dict]]]:
    """Joins the calls' tables into fewer and larger ones. It yields each with its name.

    A missing column and a blank one can mean different things, and so can a number and its text.
    So only tables with the same columns and types are joined. No click comes before the events of
    an earlier call.
    """
    for window in windows(calls):
        for table_name in TABLES:
            rows_by_columns: dict[Hashable, list[dict]] = defaultdict(list)
            for call in window:
                if rows := getattr(call, table_name):
                    columns = {(name, type(cell)) for row in rows for name, cell in row.items()}
                    rows_by_columns[frozenset(columns)] += rows
            yield from ((table_name, rows) for rows in rows_by_columns.values())


def windows(calls: Iterable[Call]) -> Iterator[list[Call]]:
    """Yields lists of successive calls, with no more rows than the model reads quickly."""
    window: list[Call] = []
    row_count = 0
    for call in calls:
        size = len(call.events) + len(call.clicks)
        if row_count + size > MAX_ROWS:
            yield window
            window = []
            row_count = 0
        window.append(call)
        row_count += size
    yield window


def _salted_hash(salt: str, user: str) -> bytes:
    return hashlib.sha256(f"{salt}{user}".encode()).digest()


@contextmanager
def _as_state_error(what: str) -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        raise StateError(f"{what}: {error}.") from error
