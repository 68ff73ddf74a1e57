"""Merges observed events into the sorted arrays of the known log, for `KnownLog.with_events`.

`conform_events` gives the new events the form and the order of the known ones. `merge_events` then
inserts each, or writes it over the known event that it repeats.

A *list* is all the rows that share a user and a time, such as the items of one request. Within a
list, the examples come before the behaviour.

The *known log* is the run's log plus the events observed so far. An *example* is an event that
training scores. *Behaviour*, such as a page view, only enters histories. A store dates all rows of
a request at the request's start. The array `lag` is the time from there to the row's logged time,
and `label_lag` is the time from there to its click. The array `shown` holds the display positions.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from bst_jax.data.batches.batcher import pad_lists
from bst_jax.data.draws import first_not_below, ranges
from bst_jax.data.store.events import EVENT_ARRAYS, EventArrays, EventStore
from bst_jax.data.store.indexes import changes
from bst_jax.data.store.position_bias import NO_POSITION, is_position
from bst_jax.serving import request_ids


class _Placement(NamedTuple):
    """A `_Placement` says where each new event goes among the known rows."""

    insert_before: np.ndarray  # the row before which it goes, if it repeats none
    repeated_rows: np.ndarray  # the row that it repeats, or −1


def logged_times(events: EventArrays, rows: np.ndarray) -> np.ndarray:
    """Returns the times that the log gave some rows, which may be after their request's start."""
    if events.request_lags is None:
        return events.times[rows]
    return events.times[rows] + events.request_lags[rows]


def with_missing_lags(store: EventStore, log: EventStore) -> EventStore:
    """Returns the store with zeros for each kind of lag that only the new log has."""
    for name in ("lag", "label_lag"):
        if name in log.arrays and name not in store.arrays:
            store = store.replacing(arrays=store.arrays | {name: np.zeros_like(store.times)})
    return store


def conform_events(
    store: EventStore,
    log: EventStore,
    fields: list[str],
    user_numbers: np.ndarray,
    item_numbers: np.ndarray,
) -> EventArrays:
    """Returns a log's events with the arrays, the numbering and the order of the known store.

    Args:
        store: The known events.
        log: The new events.
        fields: The fields that a history's tokens are made of.
        user_numbers: The number in the known log of each of the new log's users.
        item_numbers: The same for its items.
    """
    rows = np.arange(log.event_count)
    arrays = {}
    for name in (*EVENT_ARRAYS, *fields):
        if name not in store.arrays:
            continue
        if name in log.arrays:
            arrays[name] = log.arrays[name]
        else:
            blank = NO_POSITION if name == "shown" else 0
            arrays[name] = np.full(len(rows), blank, store.arrays[name].dtype)
    arrays["user"] = user_numbers[log.users]
    arrays["item"] = item_numbers[log.items]
    for field in store.list_fields.intersection(fields):
        # The value is a row of the field's lists, and `concatenate_lists` puts the new ones last.
        arrays[field] = arrays[field] + len(store.field_lists(field))
    new = EventArrays(arrays)

    if store.request_lags is not None:
        arrays |= _times_of_known_requests(store, new)
    if request_ids.has_requests_and_behaviour(store):
        behaviour_rows = request_ids.behaviour_with_request_id(new, rows)
        behaviour = request_ids.KeyedEvents.at_rows(new, behaviour_rows)
        arrays["time"] = new.times.copy()
        new.times[behaviour_rows] = request_ids.times_after_hiding(store, behaviour)

    order = np.lexsort((log.is_behaviour(rows), new.times, new.users))
    return EventArrays({name: array[order] for name, array in arrays.items()})


def _times_of_known_requests(store: EventStore, new: EventArrays) -> dict[str, np.ndarray]:
    """Returns the new events' times and lags, with each repeated event dated as it is known.

    The store gives all rows of a request the time of its start. Say a row was logged at 12:00:03 in
    a request that began at 12:00:00. If it is sent again alone, it must go back to 12:00:00 too, or
    it would not be recognised.
    """
    assert store.request_lags is not None and new.request_lags is not None
    rows = request_ids.user_rows(store, new.users)
    rows = rows[store.request_lags[rows] > 0]
    known_events = zip(store.users[rows], store.items[rows], logged_times(store, rows), strict=True)
    known_lags = dict(zip(known_events, store.request_lags[rows], strict=True))

    new_logged_times = new.times + new.request_lags
    new_events = zip(new.users, new.items, new_logged_times, strict=True)
    lags = np.array(list(map(known_lags.get, new_events, new.request_lags)), np.int64)
    start_times = new_logged_times - lags
    arrays = {"time": start_times, "lag": lags}
    if new.click_lags is not None:  # A click keeps its time, so its lag counts from the new start.
        click_lags = (new.times + new.click_lags - start_times).clip(0)
        arrays["label_lag"] = np.where(new.click_lags > 0, click_lags, 0)
    return arrays


def concatenate_lists(
    store: EventStore, log: EventStore, fields: list[str]
) -> dict[str, np.ndarray]:
    """Returns the known lists followed by the log's, for each field that holds lists of values."""
    arrays = {}
    for field in store.list_fields.intersection(fields):
        known_lists = store.field_lists(field)
        new_lists = log.field_lists(field)
        width = max(known_lists.shape[1], new_lists.shape[1])
        arrays[f"{field}_lists"] = np.concatenate(
            [pad_lists(known_lists, width), pad_lists(new_lists, width)]
        )
    return arrays


def merge_events(store: EventStore, new: EventArrays) -> dict[str, np.ndarray]:
    """Returns a copy of the store's arrays that holds the result of `conform_events` too."""
    insert_before, repeated_rows = _place_events(store, new)
    is_inserted = repeated_rows < 0
    overwrites = ~is_inserted
    if store.click_lags is not None:
        # Clicks are separate rows here, so an impression that is sent again keeps its click.
        overwrites &= new.labels >= store.labels[repeated_rows]

    new_arrays = dict(new.arrays)
    if store.display_positions is not None and new.display_positions is not None:
        # A row that brings its label later need not repeat its position.
        lacks_position = overwrites & ~is_position(new.display_positions)
        known_positions = store.display_positions[repeated_rows]
        new_arrays["shown"] = np.where(lacks_position, known_positions, new.display_positions)

    insert_before = insert_before[is_inserted]
    overwritten_rows = repeated_rows[overwrites]
    # Each insertion before a row moves that row down by one.
    overwritten_rows = overwritten_rows + insert_before.searchsorted(overwritten_rows, "right")
    merged = {}
    for name, values in new_arrays.items():
        merged[name] = np.insert(store.arrays[name], insert_before, values[is_inserted])
        merged[name][overwritten_rows] = values[overwrites]
    return merged


def _place_events(store: EventStore, new: EventArrays) -> _Placement:
    """Finds where each new event goes, and the known event of its list that it repeats."""
    starts, stops = _list_bounds(store, new.users, new.times)
    is_behaviour = new.is_behaviour(np.arange(new.event_count))
    insert_before = stops
    if store.behaviour_flags is not None:
        first_behaviour = first_not_below(
            store.behaviour_flags, starts, stops, np.ones_like(starts)
        )
        insert_before = np.where(is_behaviour, stops, first_behaviour)

    # An event repeats a known row of the same list, item and kind. Copies are paired in order.
    begins_list = changes(new.users, new.times)
    known_lists, rows = ranges(starts[begins_list], stops[begins_list])
    known_keys = zip(known_lists, store.items[rows], store.is_behaviour(rows), strict=True)
    unpaired_rows = defaultdict(list)
    for key, row in zip(known_keys, rows, strict=True):
        unpaired_rows[key].append(row)

    new_lists = begins_list.cumsum() - 1
    new_items = new.items
    repeated_rows = np.full(new.event_count, -1)
    for index in np.flatnonzero(stops > starts):
        copies = unpaired_rows.get((new_lists[index], new_items[index], is_behaviour[index]))
        if copies:
            repeated_rows[index] = copies.pop(0)
    return _Placement(insert_before, repeated_rows)


def list_rows(events: EventArrays, users: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Returns each row of the lists with these users and times once. The pairs must be sorted."""
    is_distinct = changes(users, times)
    starts, stops = _list_bounds(events, users[is_distinct], times[is_distinct])
    _, rows = ranges(starts, stops)
    return rows


def _list_bounds(
    events: EventArrays, users: np.ndarray, times: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the start and the stop of the rows that have each pair of a user and a time."""
    # A new user's number lies beyond the offsets. Clipping gives an empty range after all rows.
    user_starts = events.user_offsets.take(users, mode="clip")
    user_stops = events.user_offsets.take(users + 1, mode="clip")
    starts = first_not_below(events.times, user_starts, user_stops, times)
    stops = first_not_below(events.times, user_starts, user_stops, times + 1)
    return starts, stops
