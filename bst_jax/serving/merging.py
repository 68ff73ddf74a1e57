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
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bst_jax.core.batch import FIRST_CODE
from bst_jax.data.draws import first_not_below, ranges
from bst_jax.data.reading.log import TIMINGS
from bst_jax.data.reading.requests import LONGEST_PAUSE
from bst_jax.data.store.events import EventArrays, EventStore
from bst_jax.data.store.indexes import changes
from bst_jax.data.store.learned import UNLEARNED
from bst_jax.data.store.position_bias import NO_POSITION, is_position
from bst_jax.data.store.splits import OBSERVED, TRAIN
from bst_jax.serving import request_ids
from bst_jax.serving.stored_arrays import (
    BLANK_PREFIX,
    LONE_CLICK,
    UNLABELLED,
    event_array_names,
    events_at,
    moved_indexes,
)

# A new event has these values in the arrays that its log lacks, and 0 in any other.
_MISSING_VALUES = {"shown": NO_POSITION, "truth": np.nan}
_WEIGHT_SAMPLE_ROWS = 10_000
# With at least this many known rows to each insertion, copying the stretches between them is
# quicker than `np.insert`.
_MIN_STRETCH = 200


class _Placement(NamedTuple):
    """A `_Placement` says where each new event goes among the known rows."""

    insert_before: np.ndarray  # the row before which it goes, if it repeats none
    repeated_rows: np.ndarray  # the row that it repeats, or −1


def conform_events(
    store: EventStore, log: EventStore, user_numbers: np.ndarray, item_numbers: np.ndarray
) -> tuple[EventStore, EventArrays]:
    """Gives a log's events the arrays, the numbering and the order of the known store.

    Args:
        store: The known events.
        log: The new events.
        user_numbers: The number in the known log of each of the new log's users.
        item_numbers: The same for its items.

    Returns:
        The store, with zeros in the arrays that only the new events need, and those events.
    """
    rows = np.arange(log.event_count)
    arrays = events_at(log, rows)
    arrays["user"] = user_numbers[log.users]
    arrays["item"] = item_numbers[log.items]
    arrays["split"] = np.full(len(rows), OBSERVED, np.int8)
    arrays[UNLEARNED] = _can_be_learned(log)
    arrays.setdefault("action", log.labels.astype(np.int32) + FIRST_CODE)  # The label stands in.
    if store.request_keys is not None:
        arrays |= _times_of_continued_requests(store, EventArrays(arrays))

    added = [name for name in (*TIMINGS, UNLEARNED) if name in arrays and name not in store.arrays]
    zeros = {name: np.zeros(store.event_count, arrays[name].dtype) for name in added}
    store = store.replacing(arrays=store.arrays | zeros)
    for name in event_array_names(store):
        if name not in arrays:
            missing = _MISSING_VALUES.get(name, 0)
            arrays[name] = np.full(len(rows), missing, store.arrays[name].dtype)
    new = EventArrays(arrays)

    if store.request_lags is not None:
        arrays |= _times_of_known_requests(store, new)
    if request_ids.has_requests_and_behaviour(store):
        behaviour_rows = request_ids.behaviour_with_request_id(new, rows)
        behaviour = request_ids.KeyedEvents.at_rows(new, behaviour_rows)
        new.times[behaviour_rows] = request_ids.times_after_hiding(store, behaviour)

    order = np.lexsort((log.is_behaviour(rows), new.times, new.users))
    return store, EventArrays({name: array[order] for name, array in arrays.items()})


def _can_be_learned(log: EventStore) -> np.ndarray:
    """Returns True for each example with a label. A click without its impression is none."""
    can_be_learned = ~log.is_behaviour(np.arange(log.event_count))
    for name in (UNLABELLED, LONE_CLICK):
        if name in log.arrays:
            can_be_learned &= ~log.arrays[name]
    return can_be_learned


def _times_of_continued_requests(store: EventStore, new: EventArrays) -> dict[str, np.ndarray]:
    """Returns the new events' times and lags, if any example goes on with a known request.

    Such an example is dated at that request's start, as it would be had both come in one table.
    """
    assert store.request_keys is not None and new.request_keys is not None
    known_rows = request_ids.user_rows(store, new.users)
    keys = store.request_keys[known_rows]
    is_repeated = np.isin(keys, new.request_keys) & (keys != request_ids.missing_request_key())
    known_rows = known_rows[is_repeated & ~store.is_behaviour(known_rows)]
    if not len(known_rows):
        return {}
    known_requests = request_ids.KeyedEvents.at_rows(store, known_rows).as_tuples()
    # For each user and key, this has the start and the end of the latest request.
    spans: dict[tuple[int, int], tuple[int, int]] = {}
    known_times = store.logged_times(known_rows).tolist()
    for (user, key, start), time in zip(known_requests, known_times, strict=True):
        spans[user, key] = max(spans.get((user, key), (start, time)), (start, time))

    rows = np.arange(new.event_count)
    rows = rows[~new.is_behaviour(rows)]
    times = new.times.copy()
    new_requests = request_ids.KeyedEvents.at_rows(new, rows).as_tuples()
    for row, (user, key, time) in zip(rows, new_requests, strict=True):
        start, end = spans.get((user, key), (time, time))
        if start < time <= end + LONGEST_PAUSE:
            times[row] = start
    return {} if np.array_equal(times, new.times) else _dated_at(new, times)


def _dated_at(new: EventArrays, start_times: np.ndarray) -> dict[str, np.ndarray]:
    """Returns the events' times and lags if their requests start at these times."""
    all_rows = np.arange(new.event_count)
    arrays = {"time": start_times, "lag": new.logged_times(all_rows) - start_times}
    if new.click_lags is not None:  # A click keeps its time, so its lag counts from the new start.
        click_lags = (new.times + new.click_lags - start_times).clip(0)
        arrays["label_lag"] = np.where(new.click_lags > 0, click_lags, 0)
    return arrays


def _times_of_known_requests(store: EventStore, new: EventArrays) -> dict[str, np.ndarray]:
    """Returns the new events' times and lags, with each repeated event dated as it is known.

    The store gives all rows of a request the time of its start. Say a row was logged at 12:00:03 in
    a request that began at 12:00:00. If it is sent again alone, it must go back to 12:00:00 too, or
    it would not be recognised.
    """
    assert store.request_lags is not None and new.request_lags is not None
    rows = request_ids.user_rows(store, new.users)
    rows = rows[store.request_lags[rows] > 0]
    known_events = zip(store.users[rows], store.items[rows], store.logged_times(rows), strict=True)
    known_lags = dict(zip(known_events, store.request_lags[rows], strict=True))

    new_logged_times = new.times + new.request_lags
    new_events = zip(new.users, new.items, new_logged_times, strict=True)
    lags = np.array(list(map(known_lags.get, new_events, new.request_lags)), np.int64)
    return _dated_at(new, new_logged_times - lags)


def merge_events(store: EventStore, new: EventArrays) -> dict[str, np.ndarray]:
    """Returns a copy of the store's event arrays that holds the result of `conform_events` too.

    The rows of the splits and of the items come with it, since the insertions shift them.
    """
    insert_before, repeated_rows = _place_events(store, new)
    is_repeat = repeated_rows >= 0
    insert_before = insert_before[~is_repeat]
    new_rows = _rows_after_insertions(store.event_count, insert_before)
    overwritten_rows = new_rows[repeated_rows[is_repeat]]

    merged = {}
    for name, values in _values_to_store(store, new, repeated_rows).items():
        merged[name] = _inserted(store.arrays[name], insert_before, values[~is_repeat])
        merged[name][overwritten_rows] = values[is_repeat]
    return merged | moved_indexes(store, new_rows)


def _values_to_store(
    store: EventStore, new: EventArrays, repeated_rows: np.ndarray
) -> dict[str, np.ndarray]:
    """Returns the new events' values, with those that a repeat takes from its known row."""
    is_repeat = repeated_rows >= 0
    known = EventArrays(events_at(store, repeated_rows))
    stays_known = np.zeros(new.event_count, bool)
    if store.click_lags is not None:
        # Clicks are separate rows here, so an impression that is sent again keeps its click.
        stays_known = new.labels < known.labels

    values = {}
    for name, known_values in known.arrays.items():
        is_blank = _is_blank(new, name)
        new_values = new.arrays[name]
        if name == "weight" and is_blank.any():
            new_values = np.where(is_blank, _default_weights(store, new), new_values)
        values[name] = np.where(is_repeat & (stays_known | is_blank), known_values, new_values)

    is_unlearned = new.arrays[UNLEARNED] | (is_repeat & known.arrays[UNLEARNED])
    values[UNLEARNED] = is_unlearned & (values["split"] != TRAIN)
    return values


def _is_blank(new: EventArrays, name: str) -> np.ndarray:
    """Returns which new events say nothing about one array.

    So a row that brings its label later need not repeat its position, its weight or its context.
    """
    values = new.arrays[name]
    if name in ("split", "trained", "truth"):
        return np.ones(len(values), bool)
    if name == "shown":
        return ~is_position(values)
    if name == "weight":
        return ~(np.isfinite(values) & (values >= 0))
    if name == "request":
        return values == request_ids.missing_request_key()
    if name.startswith("outcome_") and name != "outcome_0":
        return values < 0
    mask_name = UNLABELLED if name == "label" else BLANK_PREFIX + name
    return new.arrays.get(mask_name, np.zeros(len(values), bool))


def _default_weights(store: EventStore, new: EventArrays) -> np.ndarray:
    """Returns the training rows' mean weight for each new example, and 0 for behaviour."""
    assert store.weights is not None
    sample = store.train_rows[:: len(store.train_rows) // _WEIGHT_SAMPLE_ROWS + 1]
    return np.where(new.is_behaviour(np.arange(new.event_count)), 0, store.weights[sample].mean())


def _rows_after_insertions(count: int, insert_before: np.ndarray) -> np.ndarray:
    """Returns where each of `count` rows goes. Each insertion before it moves it down by one."""
    dtype = np.int32 if count + len(insert_before) < 2**31 else np.int64
    stretches = np.diff(insert_before, prepend=0, append=count)
    new_rows: np.ndarray = np.repeat(np.arange(len(stretches), dtype=dtype), stretches)
    new_rows += np.arange(count, dtype=dtype)
    return new_rows


def _inserted(array: np.ndarray, insert_before: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Returns what `np.insert` does, for rows in ascending order."""
    firsts = np.flatnonzero(changes(insert_before))
    if len(firsts) * _MIN_STRETCH > len(array):
        return np.insert(array, insert_before, values)
    pieces = [array] * (2 * len(firsts) + 1)
    pieces[::2] = np.split(array, insert_before[firsts])
    pieces[1::2] = np.split(values.astype(array.dtype), firsts)[1:]
    return np.concatenate(pieces)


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

    # An event repeats a known row of the same list, item, kind and logged time. Copies are paired
    # in order.
    begins_list = changes(new.users, new.times)
    known_lists, rows = ranges(starts[begins_list], stops[begins_list])
    unpaired_rows = defaultdict(list)
    for key, row in zip(_pairing_keys(store, rows, known_lists), rows, strict=True):
        unpaired_rows[key].append(row)

    indexes = np.flatnonzero(stops > starts)
    new_lists = begins_list.cumsum()[indexes] - 1
    repeated_rows = np.full(new.event_count, -1)
    for key, index in zip(_pairing_keys(new, indexes, new_lists), indexes, strict=True):
        if copies := unpaired_rows.get(key):
            repeated_rows[index] = copies.pop(0)
    return _Placement(insert_before, repeated_rows)


def _pairing_keys(events: EventArrays, rows: np.ndarray, lists: np.ndarray) -> Iterator[tuple]:
    columns = (lists, events.items[rows], events.is_behaviour(rows), events.logged_times(rows))
    return zip(*(column.tolist() for column in columns), strict=True)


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
