"""Hides from a request the behaviour that carries its id, when the two come in separate tables.

*Behaviour* is the events that only enter histories, and are never scored. If one carries a
request's id, like a page view after a click, that request caused it. If a skewed clock dates it
before the request, it would enter the request's history and give the label away. So it is moved
up to the request's time, where the request no longer sees it. The reader does the same within one
log.

A store does not hold a request's id but its *key*, which is DuckDB's hash of the text.
"""

import threading
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple, Self

import duckdb
import numpy as np

from bst_jax.data.draws import ranges
from bst_jax.data.store.coding import Texts
from bst_jax.data.store.events import EventArrays, EventStore
from bst_jax.data.store.indexes import user_indexes

_cursors = threading.local()


class KeyedEvents(NamedTuple):
    """`KeyedEvents` are the user, the request key and the time of some examples or behaviour."""

    users: np.ndarray
    keys: np.ndarray
    times: np.ndarray

    @classmethod
    def at_rows(cls, events: EventArrays, rows: np.ndarray) -> Self:
        """Takes some rows of events that have request keys."""
        assert events.request_keys is not None
        return cls(events.users[rows], events.request_keys[rows], events.times[rows])

    def as_tuples(self, rows: np.ndarray | slice = slice(None)) -> Iterator[tuple[int, int, int]]:
        """Yields the user, the key and the time of each event, as Python integers."""
        return zip(*(column[rows].tolist() for column in self), strict=True)


def request_keys(ids: Texts) -> np.ndarray:
    """Returns the key of each request id."""
    if not any(ids):
        return np.full(len(ids), missing_request_key())
    return _hash_ids(ids)


@cache
def missing_request_key() -> np.uint64:
    """Returns the key of a row that has no request id."""
    return _hash_ids([None])[0]


def _hash_ids(ids: Texts) -> np.ndarray:
    if not hasattr(_cursors, "cursor"):  # A cursor serves one thread, and is slow to make.
        _cursors.cursor = _hashing_connection().cursor()
        _cursors.cursor.execute("PREPARE key_of AS SELECT hash(decode(unhex($1::VARCHAR)))")
    db = _cursors.cursor
    if ids[0] and len(set(ids)) == 1:
        # This is the usual call, and planning a query would take a fifth of its `observe`. EXECUTE
        # takes no parameters, so the id is written in digits, which cannot be taken for SQL.
        [(key,)] = db.execute(f"EXECUTE key_of('{ids[0].encode().hex()}')").fetchall()
        return np.full(len(ids), key, np.uint64)
    query = "SELECT hash(unnest(?::VARCHAR[])) AS key"
    return db.execute(query, [list(ids)]).fetchnumpy()["key"]


@cache
def _hashing_connection() -> duckdb.DuckDBPyConnection:
    return duckdb.connect(config={"threads": 1})


def has_requests_and_behaviour(store: EventStore) -> bool:
    """Returns whether a run can have any behaviour to hide."""
    return bool(store.schema.has_requests and store.schema.behaviour_events)


def user_rows(store: EventStore, users: np.ndarray) -> np.ndarray:
    """Returns all the rows of some users, in order. Users that the store lacks have none."""
    users = np.unique(users[(users >= 0) & (users < store.user_count)])
    _, rows = ranges(store.user_offsets[users], store.user_offsets[users + 1])
    return rows


def behaviour_with_request_id(events: EventArrays, rows: np.ndarray) -> np.ndarray:
    """Returns which of these rows are behaviour and carry a request id."""
    assert events.request_keys is not None
    has_id = events.request_keys[rows] != missing_request_key()
    return rows[events.is_behaviour(rows) & has_id]


def times_after_hiding(behaviour: KeyedEvents, *all_requests: KeyedEvents) -> np.ndarray:
    """Returns each behaviour event's time, or its request's time if that is later.

    Where a user has several requests with the same id, an event belongs to the nearest in time.
    """
    request_times = defaultdict(set)
    for requests in all_requests:
        has_behaviour = np.isin(requests.keys, behaviour.keys)
        for user, key, time in requests.as_tuples(has_behaviour):
            request_times[user, key].add(time)

    times = behaviour.times.copy()
    for index, (user, key, time) in enumerate(behaviour.as_tuples()):
        distances = [(abs(start - time), start) for start in request_times[user, key]]
        _, nearest_start = min(distances, default=(0, time))
        times[index] = max(time, nearest_start)
    return times


def hide_behaviour(store: EventStore, requests: KeyedEvents, rows: np.ndarray) -> EventStore:
    """Returns histories in which some requests do not see the behaviour that carries their ids.

    Args:
        store: The events. It is returned as it is if none has to move.
        requests: The requests, which need not be in the store.
        rows: All the rows of the requests' users, in order. A changed copy holds only these.
    """
    assert store.request_keys is not None
    behaviour_rows = behaviour_with_request_id(store, rows)
    behaviour_rows = behaviour_rows[np.isin(store.request_keys[behaviour_rows], requests.keys)]
    known_requests = KeyedEvents.at_rows(store, rows[~store.is_behaviour(rows)])
    behaviour = KeyedEvents.at_rows(store, behaviour_rows)
    new_times = times_after_hiding(behaviour, known_requests, requests)
    if np.array_equal(new_times, behaviour.times):
        return store

    times = store.times[rows]
    times[rows.searchsorted(behaviour_rows)] = new_times
    has_moved = times != store.times[rows]  # Such an event goes last among those of its new time.
    order = np.lexsort((has_moved, store.is_behaviour(rows), times, store.users[rows]))
    arrays = store.event_arrays_at(rows[order]) | {"time": times[order]}
    arrays |= user_indexes(arrays, store.user_count)
    return store.replacing(arrays=store.arrays | arrays)
