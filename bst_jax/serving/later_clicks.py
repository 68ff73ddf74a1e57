"""Matches an observed click to an impression that the model knows from earlier.

This concerns runs whose log had a separate row for each click. Within one table, the reader joins
clicks to their impressions. A click that finds none there is a *lone click*, and its impression may
have come in an earlier call of `observe`, or in the run's log.

The *known log* is the run's log plus the events observed so far. A request's *key* is the hash of
its id. *Behaviour* is the events, such as page views, that only enter histories and are never
scored.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from bst_jax.core.batch import FIRST_CODE
from bst_jax.core.errors import UserError
from bst_jax.data.reading.behaviour import BEHAVIOUR, DEFAULT_ACTIONS
from bst_jax.data.reading.sql import Connection
from bst_jax.data.reading.tables import Table
from bst_jax.data.store.events import EventStore
from bst_jax.serving.coder import Coder
from bst_jax.serving.known_log import KnownLog
from bst_jax.serving.request_ids import missing_request_key, user_rows
from bst_jax.serving.stored_arrays import LONE_CLICK, events_at


class _Event(NamedTuple):
    """An `_Event` is an impression or a click of a certain user and item."""

    row: int
    time: int  # as it was logged, which may be after its request's start
    request_key: int | None


class _Matches(NamedTuple):
    """`_Matches` pair rows of the observed log with rows of the known log."""

    click_rows: np.ndarray
    impression_rows: np.ndarray


def apply_later_clicks(coder: Coder, log: EventStore) -> tuple[KnownLog, EventStore]:
    """Labels known impressions with an observed log's clicks.

    Returns:
        The known log with those labels, and the observed log without the clicks that were used.
    """
    if coder.store.click_lags is None:  # The run's log had no separate rows for clicks.
        return coder.known, log
    _refuse_unlabelled_clicks(coder, log)

    # If the reader has not marked the lone clicks, any positive row may be a click or an example.
    lone_clicks = log.arrays.get(LONE_CLICK)
    possible_clicks = np.flatnonzero(log.labels if lone_clicks is None else lone_clicks)
    matches = _match_impressions(coder, log, possible_clicks, are_clicks=lone_clicks is not None)
    if not len(matches.click_rows):
        return coder.known, log

    click_times = log.logged_times(matches.click_rows)
    actions = _actions_after_click(coder, log, matches)
    known = coder.known.with_clicks(matches.impression_rows, click_times, actions)
    other_rows = np.setdiff1d(np.arange(log.event_count), matches.click_rows)
    return known, log.replacing(arrays=log.arrays | events_at(log, other_rows))


def known_request_sql(db: Connection, table: Table, request: str, coder: Coder) -> str:
    """Returns SQL for whether the model knows a row's request, whose id is the SQL `request`.

    The reader leaves the clicks of such a request alone, unless the table has their impressions.
    """
    known_keys = coder.known.store.request_keys
    assert known_keys is not None
    query = f"SELECT DISTINCT hash({request}) AS key FROM {table.relation}"
    keys = db.sql(f"{query} WHERE {request} IS NOT NULL").fetchnumpy()["key"]
    db.register("known_requests", pa.table({"key": keys[np.isin(keys, known_keys)]}))
    return f"(hash({request}) IN (SELECT key FROM known_requests))"


def _refuse_unlabelled_clicks(coder: Coder, log: EventStore) -> None:
    """Refuses a table of clicks that was observed as `events`.

    It has the same columns as a table of impressions, so its rows would count as not clicked. It is
    recognised by most of its rows following a known impression of their request and item.
    """
    if not coder.store.schema.conventions.click_file:
        return
    rows = np.arange(log.event_count)
    unclicked_rows = rows[(log.labels == 0) & ~log.is_behaviour(rows)]
    if not len(unclicked_rows):
        return
    matched_count = len(_match_impressions(coder, log, unclicked_rows, are_clicks=False).click_rows)
    if 2 * matched_count > len(unclicked_rows):
        raise UserError(
            f"{matched_count:,} observed row(s) have no click, and come after a known impression "
            "of their request and item. If they are clicks, give them as observe(clicks=TABLE). "
            "If the items were shown again, give them a new request id."
        )


def _match_impressions(
    coder: Coder, log: EventStore, rows: np.ndarray, are_clicks: bool
) -> _Matches:
    """Finds the known impression of some rows of a log. Rows without one are left out."""
    known = coder.known
    store = known.store
    users = known.users.lookup(log.raw_ids("user", rows).to_pylist())
    items = known.items.lookup(log.raw_ids("item", rows).to_pylist())
    known_rows = user_rows(store, users)
    has_clicked_item = np.isin(store.items[known_rows], items)
    known_rows = known_rows[has_clicked_item & ~store.is_behaviour(known_rows)]
    impressions = defaultdict(list)
    for event in _events_at(store, known_rows):
        impressions[store.users[event.row], store.items[event.row]].append(event)

    window = round(coder.data.click_window * 10**6)
    click_rows = []
    impression_rows = []
    for user, item, click in zip(users, items, _events_at(log, rows), strict=True):
        impression = _choose_impression(click, impressions[user, item], window, are_clicks)
        if impression is not None:
            click_rows.append(click.row)
            impression_rows.append(impression.row)
    return _Matches(np.array(click_rows, np.int64), np.array(impression_rows, np.int64))


def _choose_impression(
    click: _Event, impressions: list[_Event], window: int, is_click: bool
) -> _Event | None:
    """Returns the impression that the reader would give a click to.

    That is the nearest one of the click's request, and an earlier one before a later one. Failing
    that, it is the latest one within `window` microseconds before the click.

    Unless `is_click` is true, the row may instead be a new impression that brings its own label. It
    then counts as a click only if an earlier impression has the same request id.
    """
    same_request = []
    if click.request_key is not None:
        same_request = [event for event in impressions if event.request_key == click.request_key]
    nearest = min(
        same_request,
        key=lambda event: (event.time > click.time, abs(click.time - event.time)),
        default=None,
    )
    if not is_click:
        return nearest if nearest and nearest.time < click.time else None
    if nearest:
        return nearest
    recent = [event for event in impressions if 0 <= click.time - event.time <= window]
    return max(recent, key=lambda event: event.time, default=None)


def _events_at(store: EventStore, rows: np.ndarray) -> list[_Event]:
    keys: list[int | None] = [None] * len(rows)
    if store.request_keys is not None:
        missing = missing_request_key()
        keys = [None if key == missing else key for key in store.request_keys[rows].tolist()]
    return list(map(_Event, rows.tolist(), store.logged_times(rows).tolist(), keys))


def _actions_after_click(coder: Coder, log: EventStore, matches: _Matches) -> np.ndarray | None:
    """Returns each clicked impression's stored action, or None if the run has no actions.

    It is the click's action if that states one. Otherwise the impression keeps its own.
    """
    if "action" not in coder.batcher.histories.fields:
        return None
    if coder.label_is_action:
        return np.full(len(matches.click_rows), FIRST_CODE + 1)  # the code of the label 1
    click_actions = log.field_values("action")[matches.click_rows]
    if not coder.store.schema.behaviour_events:
        return click_actions

    # In a run with behaviour, an event that states no action has a stand-in: "(label 0)",
    # "(label 1)" or "(behaviour)". A click turns an impression's "(label 0)" into "(label 1)".
    stand_ins = coder.known.vocabularies["action"].numbering().codes(list(DEFAULT_ACTIONS))
    shown_actions = coder.known.store.field_values("action")[matches.impression_rows]
    shown_actions = np.where(shown_actions == stand_ins[0], stand_ins[1], shown_actions)
    return np.where(click_actions == stand_ins[BEHAVIOUR], shown_actions, click_actions)
