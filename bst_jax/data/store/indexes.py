"""The store's indexes, built a few million rows at a time.

`<split>_rows`     the events of a split
`all_offsets`      where each user's events start
`positive_rows`    the positive events, with `positive_offsets` by user
`item_rows`        the event that describes each item: its latest; without labels its first, and
                   one in training if there is any
`<pool>_skips`     each user's own items as `item − rank`, with `<pool>_skip_offsets` by user
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from bst_jax.data.store.events import ArrayWriter, EventStore, open_array
from bst_jax.data.store.splits import SPLITS

CHUNK_ROWS = 2_000_000
_COLUMNS = ("user", "item", "label", "split", "time")


def build_indexes(folder: Path, users: int, items: int, labelled: bool) -> None:
    user, item, label, split, time = (open_array(folder, name) for name in _COLUMNS)
    offsets = np.searchsorted(user, np.arange(users + 1, dtype=user.dtype))
    np.save(folder / "all_offsets.npy", offsets)
    writer = ArrayWriter(folder)
    names = ["positive"] if labelled else ["train_skip", "all_skip"]
    counts = {name: np.zeros(users, np.int64) for name in names}
    item_rows = np.full(items, 2 * len(user))
    latest = np.full(items, np.iinfo(np.int64).min)
    for chunk in _whole_users(offsets):
        rows = np.arange(chunk.start, chunk.stop, dtype=np.int32 if len(user) < 2**31 else np.int64)
        for index, name in enumerate(SPLITS):
            writer.append(f"{name}_rows", rows[split[chunk] == index])
        if labelled:
            positive = rows[label[chunk] == 1]
            writer.append("positive_rows", positive)
            counts["positive"] += np.bincount(user[positive], minlength=users)
            np.maximum.at(latest, item[chunk], time[chunk])
            newest = rows[time[chunk] == latest[item[chunk]]]
            item_rows[item[newest]] = newest
            continue
        np.minimum.at(item_rows, item[chunk], rows + (split[chunk] > 0) * len(user))
        for pool, own in (("train", rows[split[chunk] == 0]), ("all", rows)):
            owner, skips = _skips(user[own], item[own], items)
            writer.append(f"{pool}_skips", skips)
            counts[f"{pool}_skip"] += np.bincount(owner, minlength=users)
    for name, count in counts.items():
        np.save(folder / f"{name}_offsets.npy", np.concatenate([[0], np.cumsum(count)]))
    # An item that only ready-made histories hold has no event.
    np.save(
        folder / "item_rows.npy", np.where(item_rows < 2 * len(user), item_rows % len(user), -1)
    )


def _whole_users(offsets: np.ndarray) -> Iterator[slice]:
    cuts = offsets[np.searchsorted(offsets, np.arange(0, offsets[-1], CHUNK_ROWS))]
    cuts = np.unique([*cuts, offsets[-1]])
    return map(slice, cuts[:-1], cuts[1:])


def _skips(user: np.ndarray, item: np.ndarray, items: int) -> tuple[np.ndarray, np.ndarray]:
    """For each distinct item of each user, in order: how many other items come before it."""
    pairs = np.sort(user.astype(np.int64) * items + item)
    owner, own_item = np.divmod(pairs[np.diff(pairs, prepend=-1) > 0], items)
    rank = np.arange(len(owner)) - np.searchsorted(owner, owner)
    return owner, (own_item - rank).astype(np.int32)


def training_item_rows(store: EventStore) -> np.ndarray:
    """The event that describes each item without a look ahead.

    With labels, that is its latest training row, or else its first row.
    """
    if not store.labelled:
        return store["item_rows"]
    found, rows = store["item_rows"].copy(), np.lexsort((-store["time"], store["item"]))
    trained = rows[store["split"].take(rows) == 0]
    for own in (rows[::-1], trained):
        items, first = np.unique(store["item"].take(own), return_index=True)
        found[items] = own[first]
    return found
