"""Hiding from a request the behaviour that carries its id, when the two are given apart.

The request has caused that behaviour, whatever the clocks say. As the reader does within one log,
behaviour that is dated before its request is moved up to the request's time.
"""

from collections import defaultdict
from functools import cache
from typing import NamedTuple, Self

import duckdb
import numpy as np
import pyarrow as pa

from bst_jax.data.draws import ranges
from bst_jax.data.store.coding import Texts
from bst_jax.data.store.events import EventStore
from bst_jax.data.store.indexes import user_indexes


class Tagged(NamedTuple):
    """Requests, or events of behaviour, with the key of the request id that each carries."""

    users: np.ndarray
    keys: np.ndarray
    times: np.ndarray

    @classmethod
    def at(cls, arrays: dict[str, np.ndarray], rows: np.ndarray) -> Self:
        return cls(arrays["user"][rows], arrays["request"][rows], arrays["time"][rows])


def request_keys(ids: Texts) -> np.ndarray:
    """Each id as a store's array `request` holds it, which is DuckDB's hash of the text."""
    if not any(ids):
        return np.full(len(ids), no_request())
    return _hashed(ids)


def _hashed(ids: Texts) -> np.ndarray:
    with _hashing().cursor() as db:
        db.register("ids", pa.table({"id": pa.array(ids, pa.string())}))
        return db.sql("SELECT hash(id) AS key FROM ids").fetchnumpy()["key"]


@cache
def _hashing() -> duckdb.DuckDBPyConnection:
    return duckdb.connect(config={"threads": 1})


@cache
def no_request() -> np.uint64:
    """The key of a row without an id."""
    return _hashed([None])[0]


def reads_request_ids(store: EventStore) -> bool:
    """Whether a run needs the ids of given events, for their behaviour or for later clicks."""
    return can_hide(store) or (store.schema.has_requests and "label_lag" in store.arrays)


def can_hide(store: EventStore) -> bool:
    return bool(store.schema.has_requests and store.schema.behaviour_events)


def rows_of(store: EventStore, users: np.ndarray) -> np.ndarray:
    """All the rows of these users, as far as the store has them."""
    offsets = store.user_offsets
    users = np.unique(users[(users >= 0) & (users < len(offsets) - 1)])
    return ranges(offsets[users], offsets[users + 1])[1]


def tagged_behaviour(arrays: dict[str, np.ndarray], rows: np.ndarray) -> np.ndarray:
    """Those of the rows that are behaviour with a request id."""
    return rows[arrays["behaviour"][rows] & (arrays["request"][rows] != no_request())]


def hidden_times(store: EventStore, behaviour: Tagged, *further: Tagged) -> np.ndarray:
    """The times of some behaviour, once it is hidden from the store's requests and further ones.

    Where an id is used again, an event belongs to the nearest request.
    """
    rows = rows_of(store, behaviour.users)
    known = Tagged.at(store.arrays, rows[~store.is_behaviour(rows)])
    request_times = defaultdict(set)
    for requests in (known, *further):
        wanted = np.isin(requests.keys, behaviour.keys)
        for user, key, time in zip(*(column[wanted].tolist() for column in requests), strict=True):
            request_times[user, key].add(time)
    times = behaviour.times.copy()
    for at, (user, key, time) in enumerate(zip(*(x.tolist() for x in behaviour), strict=True)):
        distances = [(abs(start - time), start) for start in request_times[user, key]]
        _, nearest = min(distances, default=(0, time))
        times[at] = max(time, nearest)
    return times


def hidden_from(store: EventStore, requests: Tagged, kept: np.ndarray | None = None) -> EventStore:
    """The store with the behaviour of these requests hidden from them.

    If any event has to move, the result holds only the rows that are `kept`, by default all.
    """
    rows = tagged_behaviour(store.arrays, rows_of(store, requests.users))
    rows = rows[np.isin(store["request"][rows], requests.keys)]
    moved_times = hidden_times(store, Tagged.at(store.arrays, rows), requests)
    if np.array_equal(moved_times, store.times[rows]):
        return store
    kept = np.arange(len(store.times)) if kept is None else kept
    times = store.times[kept]
    times[kept.searchsorted(rows)] = moved_times
    has_moved = times != store.times[kept]  # Such an event goes last in its new instant.
    order = np.lexsort((has_moved, store["behaviour"][kept], times, store.users[kept]))
    arrays = store.at_rows(kept[order]) | {"time": times[order]}
    arrays |= user_indexes(arrays, len(store.user_offsets) - 1)
    return store.replacing(arrays=store.arrays | arrays)
