"""Hides from a request the behaviour that carries its id, when the two come in separate tables.

*Behaviour* is the events that only enter histories, and are never scored. If one carries a
request's id, like a page view after a click, that request caused it. If a skewed clock dates it
before the request, it would enter the request's history and give the label away. So it is moved
up to the request's time, where the request no longer sees it. The reader does the same within one
log.

A store does not hold a request's id but its *key*, which is DuckDB's hash of the text.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple, Self

import duckdb
import numpy as np
import pyarrow as pa

from bst_jax.data.draws import ranges
from bst_jax.data.store.coding import Texts
from bst_jax.data.store.events import EventArrays, EventStore
from bst_jax.data.store.indexes import user_indexes
from bst_jax.serving.stored_arrays import events_at, moved_indexes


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
    with _hashing_connection().cursor() as db:
        db.register("ids", pa.table({"id": pa.array(ids, pa.string())}))
        return db.sql("SELECT hash(id) AS key FROM ids").fetchnumpy()["key"]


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


def times_after_hiding(
    store: EventStore, behaviour: KeyedEvents, *further_requests: KeyedEvents
) -> np.ndarray:
    """Returns each behaviour event's time, or its request's time if that is later.

    The requests are those in the store, and any further ones. Where a user has several requests
    with the same id, an event belongs to the nearest in time.
    """
    rows = user_rows(store, behaviour.users)
    known_requests = KeyedEvents.at_rows(store, rows[~store.is_behaviour(rows)])
    request_times = defaultdict(set)
    for requests in (known_requests, *further_requests):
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
        rows: The rows that a changed copy must hold, which include all rows of the requests' users.
    """
    moves = _moves(store, requests)
    if moves is None:
        return store
    rows, times = _sorted_after(store, rows, moves)
    arrays = store.event_arrays_at(rows) | {"time": times}
    arrays |= user_indexes(arrays, store.user_count)
    return store.replacing(arrays=store.arrays | arrays)


def hide_known_behaviour(store: EventStore, requests: KeyedEvents) -> EventStore:
    """Does what `hide_behaviour` does, for the known log with all its arrays and indexes."""
    moves = _moves(store, requests)
    if moves is None:
        return store
    rows, times = _sorted_after(store, np.arange(store.event_count), moves)
    new_rows = np.empty_like(rows)
    new_rows[rows] = np.arange(len(rows))
    arrays = events_at(store, rows) | {"time": times}
    arrays |= user_indexes(arrays, store.user_count) | moved_indexes(store, new_rows)
    return store.replacing(arrays=store.arrays | arrays)


class _Moves(NamedTuple):
    """These rows of behaviour get these times."""

    rows: np.ndarray
    times: np.ndarray


def _moves(store: EventStore, requests: KeyedEvents) -> _Moves | None:
    """Returns how the behaviour with some requests' ids has to move, or None if none has to."""
    assert store.request_keys is not None
    rows = behaviour_with_request_id(store, user_rows(store, requests.users))
    rows = rows[np.isin(store.request_keys[rows], requests.keys)]
    times = times_after_hiding(store, KeyedEvents.at_rows(store, rows), requests)
    return None if np.array_equal(times, store.times[rows]) else _Moves(rows, times)


def _sorted_after(
    store: EventStore, rows: np.ndarray, moves: _Moves
) -> tuple[np.ndarray, np.ndarray]:
    """Returns some ascending rows in the order that they have after the moves, and their times."""
    times = store.times[rows]
    times[rows.searchsorted(moves.rows)] = moves.times
    has_moved = times != store.times[rows]  # Such an event goes last among those of its new time.
    order = np.lexsort((has_moved, store.is_behaviour(rows), times, store.users[rows]))
    return rows[order], times[order]
