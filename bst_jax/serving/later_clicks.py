"""Finding the known impression of a click that is observed in a later call."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from bst_jax.core.batch import FIRST_CODE
from bst_jax.core.errors import UserError
from bst_jax.data.reading.behaviour import BEHAVIOUR, STAND_INS
from bst_jax.data.reading.sql import Connection
from bst_jax.data.reading.tables import Table
from bst_jax.data.store.events import EventStore
from bst_jax.serving.coder import Coder
from bst_jax.serving.known_log import KnownLog
from bst_jax.serving.request_ids import no_request, rows_of

LONE_CLICK = "lone_click"  # This array marks a given log's clicks that match none of its rows.


class _Event(NamedTuple):
    row: int
    time: int  # its own, which may be after its request's start
    request: int | None


def known_request_sql(db: Connection, table: Table, request: str, coder: Coder) -> str:
    """SQL for whether the model knows a row's request, whose id is in the cell `request`.

    The reader leaves the clicks of such a request alone, unless the table has their impressions.
    """
    query = f"SELECT DISTINCT hash({request}) AS key FROM {table.relation}"
    keys = db.sql(f"{query} WHERE {request} IS NOT NULL").fetchnumpy()["key"]
    known = keys[np.isin(keys, coder.known.store["request"])]
    db.register("known_requests", pa.table({"key": known}))
    return f"(hash({request}) IN (SELECT key FROM known_requests))"


def with_later_clicks(coder: Coder, log: EventStore) -> tuple[KnownLog, EventStore]:
    """Applies a log's clicks to the known impressions. Returns those, and the rest of the log."""
    if "label_lag" not in coder.store.arrays:  # The run's clicks were no rows of their own.
        return coder.known, log
    _refuse_unlabelled_clicks(coder, log)
    (candidates,) = np.nonzero(log.arrays.get(LONE_CLICK, log["label"]))
    clicks, impressions = _matches(coder, log, candidates, LONE_CLICK in log.arrays)
    if not len(clicks):
        return coder.known, log
    times = _own_times(log, clicks)
    known = coder.known.with_clicks(impressions, times, _actions(coder, log, clicks, impressions))
    others = np.setdiff1d(np.arange(len(log["user"])), clicks)
    return known, log.replacing(arrays=log.arrays | log.at_rows(others))


def _refuse_unlabelled_clicks(coder: Coder, log: EventStore) -> None:
    """A file of clicks has the columns of one of impressions, and would count as such."""
    rows = np.arange(len(log["user"]))
    rows = rows[(log["label"] == 0) & ~log.is_behaviour(rows)]
    if not (coder.store.schema.conventions.click_file and len(rows)):
        return
    repeating, _ = _matches(coder, log, rows, are_clicks=False)
    if 2 * len(repeating) > len(rows):
        raise UserError(
            f"{len(repeating):,} observed row(s) have no click, and come after a known impression "
            "of their request and item. If they are clicks, give them as observe(clicks=TABLE). "
            "If the items were shown again, give them a new request id."
        )


def _matches(
    coder: Coder, log: EventStore, clicks: np.ndarray, are_clicks: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Those of these rows of the log that match known impressions, and the rows of those."""
    known = coder.known
    store = known.store
    users = known.users.places(log.own_ids("user", clicks).to_pylist())
    items = known.items.places(log.own_ids("item", clicks).to_pylist())
    rows = rows_of(store, users)
    rows = rows[np.isin(store.items[rows], items) & ~store.is_behaviour(rows)]
    shown = defaultdict(list)
    for event in _events(store, rows):
        shown[store.users[event.row], store.items[event.row]].append(event)
    pairs = []
    for user, item, click in zip(users, items, _events(log, clicks), strict=True):
        if impression := _impression_of(click, shown[user, item], coder, are_clicks):
            pairs.append((click.row, impression.row))
    matched = np.array(pairs, np.int64).reshape(-1, 2)
    return matched[:, 0], matched[:, 1]


def _impression_of(
    click: _Event, shown: list[_Event], coder: Coder, is_click: bool
) -> _Event | None:
    """Among the impressions of a click's user and item, it is the one that the reader would take.

    Unless the row certainly `is_click`, it may also be a whole example. It is then a click only if
    it has an earlier impression's request.
    """
    of_request = [e for e in shown if click.request is not None and e.request == click.request]
    nearest = min(
        of_request, key=lambda e: (e.time > click.time, abs(click.time - e.time)), default=None
    )
    if not is_click:
        return nearest if nearest and nearest.time < click.time else None
    if nearest:
        return nearest
    window = round(coder.data.click_window * 10**6)
    recent = [event for event in shown if 0 <= click.time - event.time <= window]
    return max(recent, key=lambda event: event.time, default=None)


def _events(store: EventStore, rows: np.ndarray) -> list[_Event]:
    keys = store["request"][rows].tolist() if "request" in store.arrays else [None] * len(rows)
    requests = [None if key == no_request() else key for key in keys]
    return list(map(_Event, rows.tolist(), _own_times(store, rows).tolist(), requests))


def _own_times(store: EventStore, rows: np.ndarray) -> np.ndarray:
    return store.times[rows] + (store["lag"][rows] if "lag" in store.arrays else 0)


def _actions(
    coder: Coder, log: EventStore, clicks: np.ndarray, impressions: np.ndarray
) -> np.ndarray | None:
    """The action of each impression once it is clicked: its click's, if that states one."""
    if "action" not in coder.batcher.histories.fields:
        return None
    if coder.label_is_action:
        return np.full(len(clicks), FIRST_CODE + 1)
    actions = log["action"][clicks]
    if not coder.store.schema.behaviour_events:
        return actions
    stand_ins = coder.vocabularies["action"].codes([*STAND_INS])
    earlier = coder.known.store["action"][impressions]
    unstated = np.where(earlier == stand_ins[0], stand_ins[1], earlier)
    return np.where(actions == stand_ins[BEHAVIOUR], unstated, actions)
