"""The store's indexes, built a few million rows at a time.

`<split>_rows`     the events of a split
`all_offsets`      where each user's events start
`positive_rows`    the positive events, with `positive_offsets` by user
`item_rows`        the event that describes each item: its latest; without labels its first, and
                   one in training if there is any
"""

from pathlib import Path

import numpy as np

from bst_jax.data.store.events import ArrayWriter, EventStore, open_array
from bst_jax.data.store.splits import SPLITS

CHUNK_ROWS = 2_000_000
_COLUMNS = ("user", "item", "label", "split", "time")


def build_indexes(folder: Path, users: int, items: int, labelled: bool) -> None:
    user, item, label, split, time = (open_array(folder, name) for name in _COLUMNS)
    np.save(
        folder / "all_offsets.npy", np.searchsorted(user, np.arange(users + 1, dtype=user.dtype))
    )
    writer, positives = ArrayWriter(folder), np.zeros(users + 1, np.int64)
    item_rows = np.full(items, 2 * len(user))
    latest = np.full(items, np.iinfo(np.int64).min)
    for start in range(0, len(user), CHUNK_ROWS):
        chunk = slice(start, min(start + CHUNK_ROWS, len(user)))
        rows = np.arange(start, chunk.stop, dtype=np.int32 if len(user) < 2**31 else np.int64)
        for index, name in enumerate(SPLITS):
            writer.append(f"{name}_rows", rows[split[chunk] == index])
        if labelled:
            positive = rows[label[chunk] == 1]
            writer.append("positive_rows", positive)
            positives[1:] += np.bincount(user[positive], minlength=users)
            np.maximum.at(latest, item[chunk], time[chunk])
            newest = rows[time[chunk] == latest[item[chunk]]]
            item_rows[item[newest]] = newest
        else:
            np.minimum.at(item_rows, item[chunk], rows + np.where(split[chunk] > 0, len(user), 0))
    np.save(folder / "positive_offsets.npy", positives.cumsum())
    # An item that only ready-made histories hold has no event.
    item_rows = np.where(item_rows < 2 * len(user), item_rows % len(user), -1)
    np.save(folder / "item_rows.npy", item_rows)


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
