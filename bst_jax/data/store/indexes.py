"""The store's indexes, built a few million rows at a time.

`<split>_rows`     the examples of a split, with the rows of each request next to each other
`all_offsets`      where each user's events start
`positive_rows`    the positive events and the behaviour, with `positive_offsets` by user
`item_rows`        the example that describes each item: its latest; without labels its first, and
                   one in training if there is any
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from bst_jax.core.chunks import row_chunks, row_numbers
from bst_jax.data.store.events import ArrayWriter, EventStore, open_array, open_optional
from bst_jax.data.store.splits import SPLITS

CHUNK_ROWS = 2_000_000
_COLUMNS = ("user", "item", "label", "split", "time")


def build_indexes(folder: Path, users: int, items: int, labelled: bool) -> None:
    user, item, label, split, time = (open_array(folder, name) for name in _COLUMNS)
    request, behaviour = (open_optional(folder, name) for name in ("request", "behaviour"))
    offsets = np.searchsorted(user, np.arange(users + 1, dtype=user.dtype))
    np.save(folder / "all_offsets.npy", offsets)
    writer, positives = ArrayWriter(folder), np.zeros(users + 1, np.int64)
    item_rows = np.full(items, 3 * len(user))
    latest = np.full(items, np.iinfo(np.int64).min)
    for chunk in whole_instants(user, time, offsets):
        rows = np.arange(chunk.start, chunk.stop, dtype=np.int32 if len(user) < 2**31 else np.int64)
        is_example = np.ones(len(rows), bool) if behaviour is None else ~behaviour[chunk]
        for index, name in enumerate(SPLITS):
            own = rows[(split[chunk] == index) & is_example]
            if request is not None:
                own = own[_by_request(user[own], time[own], request[own])]
            writer.append(f"{name}_rows", own)
        positive = rows[(label[chunk] == 1) | ~is_example]
        if labelled:
            writer.append("positive_rows", positive)
            positives[1:] += np.bincount(user[positive], minlength=users)
            times = np.where(is_example, time[chunk], np.iinfo(np.int64).min)
            np.maximum.at(latest, item[chunk], times)
            newest = rows[times == latest[item[chunk]]]
            item_rows[item[newest]] = newest
        else:
            tier = np.where(is_example, split[chunk] > 0, 2)
            np.minimum.at(item_rows, item[chunk], rows + tier * len(user))
    np.save(folder / "positive_offsets.npy", positives.cumsum())
    # An item that only ready-made histories hold has no event.
    item_rows = np.where(item_rows < 3 * len(user), item_rows % len(user), -1)
    np.save(folder / "item_rows.npy", item_rows)


def user_indexes(arrays: dict[str, np.ndarray], users: int) -> dict[str, np.ndarray]:
    """`all_offsets` and the positive rows, for the sorted events of so many users."""
    offsets = arrays["user"].searchsorted(np.arange(users + 1, dtype=arrays["user"].dtype))
    positive = np.flatnonzero(arrays["label"] | arrays.get("behaviour", False))
    return {
        "all_offsets": offsets,
        "positive_rows": positive,
        "positive_offsets": positive.searchsorted(offsets),
    }


def whole_instants(user: np.ndarray, time: np.ndarray, offsets: np.ndarray) -> Iterator[slice]:
    """Chunks of about CHUNK_ROWS rows, which keep a user's rows of one instant together."""
    start = 0
    while start < len(user):
        last = min(start + CHUNK_ROWS, len(user)) - 1
        stop = last + time[last : offsets[user[last] + 1]].searchsorted(time[last], "right")
        yield slice(start, start := int(stop))


def changes(*columns: np.ndarray) -> np.ndarray:
    """True at the first row, and wherever a column differs from the row before."""
    changed = np.arange(len(columns[0])) == 0
    for column in columns:
        changed[1:] |= column[1:] != column[:-1]
    return changed


def _by_request(users: np.ndarray, times: np.ndarray, requests: np.ndarray) -> np.ndarray:
    """The order that moves each row up to its request's earlier ones."""
    new_instant = changes(users, times)
    if not (changes(requests) & ~new_instant).any():
        return np.arange(len(users))
    instants = new_instant.cumsum()
    order = np.lexsort((requests, instants))
    starts = changes(instants[order], requests[order])
    return order[np.argsort(order[starts][starts.cumsum() - 1], kind="stable")]


def training_item_rows(store: EventStore) -> np.ndarray:
    """The event that describes each item without a look ahead.

    With labels, that is its latest training row, or else its first row.
    """
    if not store.labelled:
        return store.item_rows
    found, count = store.item_rows.copy(), len(store.items)
    # Rows of one time count in the store's order: the last as a first row, the first as a latest.
    for trained, parts in ((False, row_chunks(count)), (True, list(row_chunks(count))[::-1])):
        best = np.full(len(found), np.iinfo(np.int64).max)
        for part in parts:
            rows = row_numbers(part)[:: -1 if trained else 1]
            rows = rows[
                ~store.is_behaviour(rows) & ((store.split_numbers[rows] == 0) | (not trained))
            ]
            items, keys = store.items[rows], store.times[rows] * (-1 if trained else 1)
            np.minimum.at(best, items, keys)
            found[items[keys == best[items]]] = rows[keys == best[items]]
    return found
