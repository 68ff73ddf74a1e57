"""The users' pasts: each user's events, in the order in which they became known.

What a row may know of its user is then always the start of that user's past, up to a *stop*.
Histories, windows and counts read such starts, and need no rule about time themselves.

- Behaviour is known from its time, and an example from `Schema.history_delay` after its time.
- A click is known from its time too, which is `label_lag` after its row's.
- A click is late if its user made another request while the row was known and the click was not.
  The row then counts as not clicked, like the rest of its list, and the click is a further event.
"""

from collections.abc import Iterator
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from bst_jax.core import chunks
from bst_jax.core.batch import FIRST_CODE, UNKNOWN
from bst_jax.data.store.events import KNOWN_AT, EventStore
from bst_jax.data.store.indexes import changes, user_indexes

_pasts: WeakKeyDictionary[EventStore, EventStore] = WeakKeyDictionary()


def pasts_of(store: EventStore) -> EventStore:
    """A store of the same events in that order. Where nothing has to wait, it is this one."""
    waits = store.schema.history_delay or "label_lag" in store.arrays
    if not waits or KNOWN_AT in store.arrays:
        return store
    if store not in _pasts:
        _pasts[store] = _ordered_store(store)
    return _pasts[store]


def delayed_times(store: EventStore, rows: np.ndarray) -> np.ndarray:
    """The time of each event, plus the delay if it is an example."""
    return store.times.take(rows) + store.schema.history_delay * ~store.is_behaviour(rows)


class _Order(NamedTuple):
    """The events of some pasts, in their order."""

    rows: np.ndarray  # in the log's store; the row of a late click occurs twice
    times: np.ndarray
    known_at: np.ndarray
    awaits_click: np.ndarray  # True at the first of those two


def _ordered_store(store: EventStore) -> EventStore:
    order = _whole_order(store)
    has_late_clicks = len(order.rows) > len(store.users)
    can_overtake = store.schema.history_delay and store.schema.behaviour_events
    if not (has_late_clicks or can_overtake):  # No event has moved.
        return store.replacing(arrays=store.arrays | {KNOWN_AT: order.known_at})

    arrays = {name: x for name, x in store.arrays.items() if name.endswith(("_codes", "_lists"))}
    arrays |= store.at_rows(order.rows) | {"time": order.times, KNOWN_AT: order.known_at}
    awaiting = np.flatnonzero(order.awaits_click)
    arrays["label"][awaiting] = 0
    if len(awaiting) and "action" in arrays:
        arrays["action"][awaiting] = _action_without_click(store)
    arrays |= user_indexes(arrays, len(store.user_offsets) - 1)
    return store.replacing(arrays=arrays)


def _whole_order(store: EventStore) -> _Order:
    """It is worked out for some users at a time, and lies on disk if the log is large."""
    parts = list(_whole_users(store.user_offsets))
    late_clicks = [_late_clicks(store, part) for part in parts]
    count = len(store.users) + sum(map(len, late_clicks))
    dtypes = (np.int64, np.int64, np.int64, bool)
    whole = _Order(*(chunks.scratch_array((count,), dtype) for dtype in dtypes))
    start = 0
    for part, late in zip(parts, late_clicks, strict=True):
        order = _order_of(store, chunks.row_numbers(part), late)
        stop = start + len(order.rows)
        for column, values in zip(whole, order, strict=True):
            column[start:stop] = values
        start = stop
    return whole


def _whole_users(offsets: np.ndarray) -> Iterator[slice]:
    """Slices of about ROWS_AT_ONCE rows, which keep each user's together."""
    start = 0
    while start < offsets[-1]:
        wanted = min(start + chunks.CHUNK_ROWS, offsets[-1])
        stop = int(offsets[offsets.searchsorted(wanted)])
        yield slice(start, stop)
        start = stop


def _late_clicks(store: EventStore, part: slice) -> np.ndarray:
    """The rows among these whose click came only after another request could see the row."""
    if "label_lag" not in store.arrays:
        return np.zeros(0, np.int64)
    delay = store.schema.history_delay
    rows = chunks.row_numbers(part)
    clicks = rows[store["label_lag"][part] > delay]
    users = store.users.take(clicks)
    times = store.times.take(clicks)
    after_row = store.stops_before(users, times + delay + 1)
    after_click = store.stops_before(users, times + store["label_lag"].take(clicks) + 1)
    examples_before = np.r_[0, np.cumsum(~store.is_behaviour(rows))]
    between = examples_before[after_click - part.start] - examples_before[after_row - part.start]
    return clicks[between > 0]


def _order_of(store: EventStore, rows: np.ndarray, late: np.ndarray) -> _Order:
    """`rows` are all those of some users, and `late` are the late clicks among them."""
    delay = store.schema.history_delay
    sources = np.r_[rows, late]
    times = store.times.take(sources)
    awaits_click = np.zeros(len(sources), bool)
    click_times = times
    if "label_lag" in store.arrays:
        awaits_click[rows.searchsorted(late)] = True
        click_times = times + store["label_lag"].take(sources) * ~awaits_click
        # A late click is dated so that it becomes known after the delay, as any example does.
        times[len(rows) :] = click_times[len(rows) :] - delay

    users = store.users.take(sources)
    is_behaviour = store.is_behaviour(sources)
    delayed = times + delay * ~is_behaviour
    order = np.lexsort((is_behaviour, delayed, users))
    known_at = delayed[order]
    if "label_lag" in store.arrays:
        known_at = _after_clicks(users[order], known_at, click_times[order])
    return _Order(sources[order], times[order], known_at, awaits_click[order])


def _after_clicks(users: np.ndarray, delayed: np.ndarray, click_times: np.ndarray) -> np.ndarray:
    """When each event is known, if its list and all that follows wait for the list's clicks.

    The clicks are those that are not late, so this delays no request of the log. It matters to a
    request that is scored later, for a time between a row and its click.
    """
    starts = changes(users, delayed)
    complete = np.maximum.reduceat(np.maximum(delayed, click_times), np.flatnonzero(starts))
    # Ranks are small enough to add the user, so that one running maximum starts anew for each.
    values, ranks = np.unique(complete, return_inverse=True)
    floors = users[starts].astype(np.int64) * len(values)
    latest = np.maximum.accumulate(floors + ranks) - floors
    return values[latest][starts.cumsum() - 1]


def _action_without_click(store: EventStore) -> int:
    """The action that a row shows until its click, which is that of most rows without one."""
    if all(feature.field != "action" for feature in store.features):
        return FIRST_CODE  # The label 0 stands for the action.
    rows = np.arange(0, len(store.users), len(store.users) // chunks.CHUNK_ROWS + 1)
    rows = rows[(store.labels.take(rows) == 0) & ~store.is_behaviour(rows)]
    return int(np.bincount(store["action"].take(rows)).argmax()) if len(rows) else UNKNOWN
