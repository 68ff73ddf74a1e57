"""This module puts each user's events in the order in which they became known.

A store sorts events by when they happened. But a model must not see an event before it could have
known of it, and a label takes time to arrive. In the order of becoming known, what a row may know
of its user is always a prefix of that user's events. The first row after that prefix is called the
*stop*. Histories and counts read such prefixes, and need no rule about time themselves.

The rules are these:

- *Behaviour*, which is an event that only enters histories, is known from its time.
- An *example*, which is trained or scored on, is known `Schema.history_delay` after its time.
- A click that was logged as a row of its own is known from the click's time.
- Such a click is *late* if its user made another request while the impression was known and the
  click was not. The impression then counts as not clicked, like the rest of its list, and the click
  becomes a further event.

For example, with no delay, an item is shown at 10:00 and clicked at 10:05. If the user made another
request at 10:02, the click is late: that request's history has the item as not clicked.
"""

from collections.abc import Iterator
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from bst_jax.core import chunks
from bst_jax.core.batch import FIRST_CODE, UNKNOWN
from bst_jax.data.draws import running_maximum
from bst_jax.data.store.events import KNOWN_AT, EventArrays, EventStore
from bst_jax.data.store.indexes import changes, user_indexes

# A store of a few users gets the whole log's `action_without_click`, as an array of this name.
ACTION_WITHOUT_CLICK = "action_without_click"
_reordered_stores: WeakKeyDictionary[EventStore, EventStore] = WeakKeyDictionary()


def in_known_order(store: EventStore) -> EventStore:
    """Returns a store with the same events, in the order in which they became known.

    Its `ordering_times` say when each event became known. If every event is known at once, or the
    store is in that order already, this is the store itself. The result is computed only once.
    """
    has_delays = store.schema.history_delay or store.click_lags is not None
    if not has_delays or store.known_at is not None:
        return store
    if store not in _reordered_stores:
        _reordered_stores[store] = _reorder(store)
    return _reordered_stores[store]


def delayed_times(store: EventStore, rows: np.ndarray) -> np.ndarray:
    """Returns the time of each event, plus the history delay if the event is an example."""
    delays = np.where(store.is_behaviour(rows), 0, store.schema.history_delay)
    return store.times.take(rows) + delays


class _KnownOrder(NamedTuple):
    """These are the events of some users, in the order in which they became known."""

    rows: np.ndarray  # the event's row in the store; a row with a late click occurs twice
    times: np.ndarray
    known_at: np.ndarray
    awaits_click: np.ndarray  # True at the first of those two, which is the impression


def _reorder(store: EventStore) -> EventStore:
    """Builds the store that `in_known_order` returns."""
    order = _order_all_users(store)
    has_late_clicks = len(order.rows) > store.event_count
    behaviour_can_overtake = store.schema.history_delay and store.schema.behaviour_events
    if not (has_late_clicks or behaviour_can_overtake):  # No event has moved.
        return store.replacing(arrays=store.arrays | {KNOWN_AT: order.known_at})

    arrays = store.lookup_arrays() | store.event_arrays_at(order.rows)
    arrays |= {"time": order.times, KNOWN_AT: order.known_at}
    events = EventArrays(arrays)
    awaiting_rows = np.flatnonzero(order.awaits_click)
    events.labels[awaiting_rows] = 0
    if len(awaiting_rows) and events.actions is not None:
        events.actions[awaiting_rows] = action_without_click(store)
    return store.replacing(arrays=arrays | user_indexes(arrays, store.user_count))


def _order_all_users(store: EventStore) -> _KnownOrder:
    """Orders all events, some users at a time. The result lies on disk if the log is large."""
    user_chunks = list(_user_chunks(store))
    late_clicks = [_late_click_rows(store, chunk) for chunk in user_chunks]
    shape = (store.event_count + sum(len(rows) for rows in late_clicks),)
    whole = _KnownOrder(
        rows=chunks.scratch_array(shape, np.int64),
        times=chunks.scratch_array(shape, np.int64),
        known_at=chunks.scratch_array(shape, np.int64),
        awaits_click=chunks.scratch_array(shape, bool),
    )
    start = 0
    for chunk, late_rows in zip(user_chunks, late_clicks, strict=True):
        part = _order_users(store, chunks.row_numbers(chunk), late_rows)
        stop = start + len(part.rows)
        for whole_column, part_column in zip(whole, part, strict=True):
            whole_column[start:stop] = part_column
        start = stop
    return whole


def _user_chunks(store: EventStore) -> Iterator[slice]:
    """Yields chunks of all rows, and never separates a user's events."""

    def user_end(row: int) -> int:
        return store.user_offsets[store.users[row] + 1]

    return chunks.row_chunks(store.event_count, group_end=user_end)


def _late_click_rows(store: EventStore, chunk: slice) -> np.ndarray:
    """Returns the rows of a chunk of whole users whose click is late."""
    if store.click_lags is None:
        return np.zeros(0, np.int64)
    delay = store.schema.history_delay
    rows = chunks.row_numbers(chunk)
    candidates = rows[store.click_lags[chunk] > delay]
    users = store.users.take(candidates)
    times = store.times.take(candidates)
    # The click is late if the user has another example between two times: after the impression
    # became known, and no later than the click.
    first_after_row = store.stops_before(users, times + delay + 1)
    first_after_click = store.stops_before(users, times + store.click_lags.take(candidates) + 1)
    examples_before = np.r_[0, np.cumsum(~store.is_behaviour(rows))]
    examples_between = (
        examples_before[first_after_click - chunk.start]
        - examples_before[first_after_row - chunk.start]
    )
    return candidates[examples_between > 0]


def _order_users(store: EventStore, rows: np.ndarray, late_rows: np.ndarray) -> _KnownOrder:
    """Orders all the `rows` of some users, of which the `late_rows` have a late click."""
    delay = store.schema.history_delay
    # Each late click becomes an event of its own, which starts as a copy of its impression.
    source_rows = np.r_[rows, late_rows]
    late_clicks = slice(len(rows), None)
    times = store.times.take(source_rows)
    awaits_click = np.zeros(len(source_rows), bool)
    click_times = None
    if store.click_lags is not None:
        awaits_click[rows.searchsorted(late_rows)] = True
        click_times = times + np.where(awaits_click, 0, store.click_lags.take(source_rows))
        # A late click is dated so that it becomes known after the delay, as any example does.
        times[late_clicks] = click_times[late_clicks] - delay

    users = store.users.take(source_rows)
    is_behaviour = store.is_behaviour(source_rows)
    known_at = times + np.where(is_behaviour, 0, delay)
    order = np.lexsort((is_behaviour, known_at, users))
    known_at = known_at[order]
    if click_times is not None:
        known_at = _wait_for_clicks(users[order], known_at, click_times[order])
    return _KnownOrder(source_rows[order], times[order], known_at, awaits_click[order])


def _wait_for_clicks(
    users: np.ndarray, known_at: np.ndarray, click_times: np.ndarray
) -> np.ndarray:
    """Returns when each event is known, if a list and all that follows it wait for its clicks.

    A list here is a user's events that share a value in `known_at`.

    These clicks are not late, so the waiting hides nothing from any request in the log. It matters
    to a request that is scored afterwards, for a time between an impression and its click.
    """
    starts_list = changes(users, known_at)
    list_starts = np.flatnonzero(starts_list)
    list_complete_at = np.maximum.reduceat(np.maximum(known_at, click_times), list_starts)
    list_numbers = starts_list.cumsum() - 1
    return running_maximum(users[list_starts], list_complete_at)[list_numbers]


def action_without_click(store: EventStore) -> int:
    """Returns the stored action that an impression has until its late click arrives.

    That is the commonest action in a sample of the examples without a click.
    """
    if all(feature.field != "action" for feature in store.features):
        return FIRST_CODE  # The log has no actions, so the label 0 stands in for one.
    if ACTION_WITHOUT_CLICK in store.arrays:
        return int(store.arrays[ACTION_WITHOUT_CLICK])
    step = store.event_count // chunks.CHUNK_ROWS + 1
    rows = np.arange(0, store.event_count, step)
    rows = rows[(store.labels.take(rows) == 0) & ~store.is_behaviour(rows)]
    if not len(rows):
        return UNKNOWN
    return int(np.bincount(store.field_values("action").take(rows)).argmax())
