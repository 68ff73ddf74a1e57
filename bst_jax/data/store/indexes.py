"""This module builds the indexes of an event store, whose events are sorted by user and time.

    user_offsets       User u's events are the rows user_offsets[u] to user_offsets[u + 1].
    positive_rows      The rows of the positive examples and of the behaviour, in ascending order.
    positive_offsets   User u's part of `positive_rows` starts at positive_offsets[u].
    <split>_rows       The examples of a split, with the rows of each request next to each other.
    item_rows          For each item, the event whose features describe it, or −1 if it has none.

`_index_users` is the only code that computes the first three. `build_indexes` has it write them to
a store's folder, and `user_indexes` has it return them for a store in memory. Everything works on
chunks of rows, so that a log on disk can be larger than the memory.

An *example* is an event that is trained or scored on, and *behaviour* is an event that only enters
histories. A *request* is one list of items that was shown to a user at once.
"""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from bst_jax.core.chunks import row_chunks, row_numbers
from bst_jax.data.store.events import ArrayWriter, EventArrays, EventStore, open_arrays
from bst_jax.data.store.splits import SPLITS, TRAIN

_INT64 = np.iinfo(np.int64)


def build_indexes(folder: Path, user_count: int, item_count: int, labelled: bool) -> None:
    """Adds all the indexes to a folder that holds the arrays of sorted events.

    Without labels every event is positive, so `positive_rows` is not written.
    """
    events = EventArrays(open_arrays(folder))
    writer = ArrayWriter(folder)

    def write_rows(name: str, rows: np.ndarray) -> None:
        writer.append(name, rows.astype(_row_dtype(events)))

    def write_positive_rows(rows: np.ndarray) -> None:
        write_rows("positive_rows", rows)

    offsets = _index_users(events, user_count, write_positive_rows if labelled else None)
    for name, array in offsets.items():
        np.save(folder / f"{name}.npy", array)

    for chunk in timestamp_chunks(EventArrays(events.arrays | offsets)):
        for split, rows in _examples_by_split(events, chunk).items():
            write_rows(f"{split}_rows", rows)

    np.save(folder / "item_rows.npy", describing_rows(events, item_count, labelled))


def split_indexes(events: EventArrays) -> dict[str, np.ndarray]:
    """Returns each split's rows for sorted events in memory, under their names in a store."""
    parts = [_examples_by_split(events, chunk) for chunk in timestamp_chunks(events)]
    return {
        f"{split}_rows": np.concatenate([part[split] for part in parts], dtype=_row_dtype(events))
        for split in SPLITS
    }


def describing_rows(events: EventArrays, item_count: int, labelled: bool) -> np.ndarray:
    """Returns `item_rows`: for each item, the event whose features describe it."""
    choose_item_rows = _latest_item_rows if labelled else _first_item_rows
    return choose_item_rows(events, item_count)


def _row_dtype(events: EventArrays) -> type:
    return np.int32 if events.event_count < 2**31 else np.int64


def user_indexes(arrays: dict[str, np.ndarray], user_count: int) -> dict[str, np.ndarray]:
    """Returns the indexes by user of sorted events in memory, under their names in a store.

    After adding, moving or relabelling events, renew them with `arrays |= user_indexes(arrays, n)`.
    """
    positive_chunks = [np.zeros(0, np.int64)]
    offsets = _index_users(EventArrays(arrays), user_count, positive_chunks.append)
    return offsets | {"positive_rows": np.concatenate(positive_chunks)}


def _index_users(
    events: EventArrays, user_count: int, add_positive_rows: Callable[[np.ndarray], None] | None
) -> dict[str, np.ndarray]:
    """Computes the indexes by user, and returns the two arrays of offsets by their file names.

    Args:
        events: The events, sorted by user.
        user_count: The number of users. Some of them may have no event.
        add_positive_rows: It is called with each consecutive piece of `positive_rows`, which may
            be too long to hold in memory. With None, no row counts as positive.
    """
    # With another dtype, `searchsorted` would copy the whole column.
    all_users = np.arange(user_count + 1, dtype=events.users.dtype)
    user_offsets = events.users.searchsorted(all_users)
    positive_offsets = np.zeros(user_count + 1, np.int64)
    offsets = {"all_offsets": user_offsets, "positive_offsets": positive_offsets}
    if add_positive_rows is None:
        return offsets

    earlier_positives = 0
    for chunk in row_chunks(events.event_count):
        is_listed = events.labels[chunk] != 0
        if events.behaviour_flags is not None:
            is_listed |= events.behaviour_flags[chunk] != 0
        rows = np.flatnonzero(is_listed)
        rows += chunk.start
        add_positive_rows(rows)
        # A user's offset is the number of positive rows before their first event. This chunk
        # settles it for the users whose first event lies inside the chunk or right after it.
        users = slice(*user_offsets.searchsorted([chunk.start, chunk.stop], "right"))
        positive_offsets[users] = earlier_positives + rows.searchsorted(user_offsets[users])
        earlier_positives += len(rows)
    return offsets


def timestamp_chunks(events: EventArrays) -> Iterator[slice]:
    """Yields chunks of all rows, and never separates a user's events that share a timestamp."""

    def timestamp_end(row: int) -> int:
        user_end = events.user_offsets[events.users[row] + 1]
        return row + int(events.times[row:user_end].searchsorted(events.times[row], "right"))

    return row_chunks(events.event_count, group_end=timestamp_end)


def changes(*columns: np.ndarray) -> np.ndarray:
    """Returns True at the first row, and wherever any column differs from the row before.

    In sorted columns, these rows start the groups of equal values:
    changes([7, 7, 9, 9], [1, 2, 2, 2]) is [True, True, True, False].
    """
    changed = np.zeros(len(columns[0]), bool)
    changed[:1] = True
    for column in columns:
        changed[1:] |= column[1:] != column[:-1]
    return changed


def _examples_by_split(events: EventArrays, chunk: slice) -> dict[str, np.ndarray]:
    """Returns the rows of each split's examples in one of the `timestamp_chunks`."""
    chunk_rows = row_numbers(chunk)
    is_example = ~events.is_behaviour(chunk_rows)
    rows_by_split = {}
    for number, split in enumerate(SPLITS):
        rows = chunk_rows[is_example & (events.split_numbers[chunk] == number)]
        rows_by_split[split] = grouped_by_request(events, rows)
    return rows_by_split


def grouped_by_request(events: EventArrays, rows: np.ndarray) -> np.ndarray:
    """Returns some ascending rows in the order of a split, with each request's rows together."""
    if events.request_keys is None:
        return rows
    requests = events.request_keys[rows]
    return rows[_order_by_request(events.users[rows], events.times[rows], requests)]


def _order_by_request(users: np.ndarray, times: np.ndarray, requests: np.ndarray) -> np.ndarray:
    """Returns the order that puts the rows of each request next to each other.

    Only requests of one user at one timestamp can be interleaved. They keep the order of their
    first rows, so rows of the requests b, a, b, a become b, b, a, a.
    """
    starts_timestamp = changes(users, times)
    timestamp_numbers = starts_timestamp.cumsum()
    # Few timestamps have several requests, and only their rows need sorting.
    has_several = np.zeros(len(users) + 1, bool)
    has_several[timestamp_numbers[changes(requests) & ~starts_timestamp]] = True
    rows = np.flatnonzero(has_several.take(timestamp_numbers))

    by_request = rows[np.lexsort((requests[rows], timestamp_numbers[rows]))]
    starts_request = changes(timestamp_numbers[by_request], requests[by_request])
    first_row_of_request = by_request[starts_request][starts_request.cumsum() - 1]
    order = np.arange(len(users))
    order[rows] = by_request[np.argsort(first_row_of_request, kind="stable")]
    return order


def _latest_item_rows(events: EventArrays, item_count: int) -> np.ndarray:
    """Returns `item_rows` for a log with labels: each item's latest example.

    An item without examples gets a row of behaviour. An item that occurs only in the history lists
    that came with the log's rows has no event at all, and gets −1.
    """
    item_rows = np.full(item_count, -1)
    latest_times = np.full(item_count, _INT64.min)
    for chunk in row_chunks(events.event_count):
        rows = row_numbers(chunk)
        times = np.where(events.is_behaviour(rows), _INT64.min, events.times[chunk])
        _keep_extreme_rows(np.maximum, item_rows, latest_times, events.items[chunk], rows, times)
    return item_rows


def _first_item_rows(events: EventArrays, item_count: int) -> np.ndarray:
    """Returns `item_rows` for a log without labels: each item's first row in the store.

    A training example is preferred to a held-out one, and that to behaviour.
    """
    # A row's rank is preference · count + row, so the lowest rank is the first of the best kind.
    count = events.event_count
    no_row = 3 * count
    best_ranks = np.full(item_count, no_row)
    for chunk in row_chunks(count):
        rows = row_numbers(chunk)
        preference = np.where(events.split_numbers[chunk] == TRAIN, 0, 1)
        preference[events.is_behaviour(rows)] = 2
        np.minimum.at(best_ranks, events.items[chunk], preference * count + rows)
    return np.where(best_ranks < no_row, best_ranks % count, -1)


def training_item_rows(store: EventStore) -> np.ndarray:
    """Returns the event that describes each item in training, which must not look ahead.

    With labels, that is the item's latest training example, or else its earliest example. Without
    labels, `item_rows` has that property already.
    """
    if not store.labelled:
        return store.item_rows
    item_rows = store.item_rows.copy()
    _choose_earliest_examples(store, item_rows)
    _choose_latest_training_examples(store, item_rows)
    return item_rows


def _choose_earliest_examples(store: EventStore, item_rows: np.ndarray) -> None:
    """Sets each item's row to its earliest example. On a tie, the last in the store wins."""
    earliest_times = np.full(len(item_rows), _INT64.max)
    for chunk in row_chunks(store.event_count):
        rows = row_numbers(chunk)
        rows = rows[~store.is_behaviour(rows)]
        _keep_extreme_rows(
            np.minimum, item_rows, earliest_times, store.items[rows], rows, store.times[rows]
        )


def _choose_latest_training_examples(store: EventStore, item_rows: np.ndarray) -> None:
    """Sets each item's row to its latest training example. On a tie, the first in the store wins.

    An item without training examples keeps its row.
    """
    latest_times = np.full(len(item_rows), _INT64.min)
    # The row that is visited last wins a tie, so the rows are visited backwards.
    for chunk in reversed(list(row_chunks(store.event_count))):
        rows = row_numbers(chunk)[::-1]
        rows = rows[~store.is_behaviour(rows) & (store.split_numbers[rows] == TRAIN)]
        _keep_extreme_rows(
            np.maximum, item_rows, latest_times, store.items[rows], rows, store.times[rows]
        )


def _keep_extreme_rows(
    extreme: np.ufunc,
    item_rows: np.ndarray,
    item_times: np.ndarray,
    items: np.ndarray,
    rows: np.ndarray,
    times: np.ndarray,
) -> None:
    """Updates each item's earliest or latest row so far, in place, from some further rows.

    Args:
        extreme: `np.minimum` for the earliest row, or `np.maximum` for the latest.
        item_rows: Each item's row so far.
        item_times: The time of that row.
        items: The item of each further row.
        rows: The further rows. Among an item's rows with the same time, the last one wins.
        times: The time of each further row.
    """
    extreme.at(item_times, items, times)
    is_extreme = times == item_times[items]
    item_rows[items[is_extreme]] = rows[is_extreme]
