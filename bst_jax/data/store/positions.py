"""What a store's training rows say about display positions."""

from collections.abc import Iterable

import numpy as np

from bst_jax.data.store.events import EventStore
from bst_jax.data.store.indexes import changes
from bst_jax.data.store.list_layout import Impressions, top_position

_MOST_ROWS = 2_000_000
_BLOCK_ROWS = 2000  # A larger log is sampled in blocks, which keep most requests whole.


def sampled_rows(store: EventStore) -> np.ndarray:
    """The training rows that have the main label, or a sample of them."""
    rows = store.train_rows
    if len(rows) > _MOST_ROWS:
        starts = np.linspace(0, len(rows) - _BLOCK_ROWS, _MOST_ROWS // _BLOCK_ROWS).astype(np.int64)
        rows = rows[(starts[:, None] + np.arange(_BLOCK_ROWS)).ravel()]
    return store.with_main_label(rows)


def request_starts(store: EventStore, rows: np.ndarray) -> np.ndarray:
    """True at a request's first row. Without ids, rows of one user and time are one request."""
    keys = (name for name in ("user", "time", "request") if name in store.arrays)
    return changes(*(store[name].take(rows) for name in keys))


def impressions_at(store: EventStore, rows: np.ndarray) -> Impressions:
    return Impressions(
        items=store.items.take(rows),
        times=store.times.take(rows),
        requests=request_starts(store, rows).cumsum() - 1,
        positions=store["shown"].take(rows),
        labels=store.labels.take(rows),
        weights=store["weight"].take(rows) if store.schema.weighted else np.ones(len(rows)),
    )


def labels_after_click(store: EventStore) -> list[str]:
    """The further labels that are mostly missing without a click, such as a review's stars.

    They are outcomes of a row that the user has noticed already, so its position says nothing more.
    """
    rows = sampled_rows(store)
    is_click = store.labels.take(rows) == 1
    if is_click.all():
        return []
    names = []
    for number, name in enumerate(store.outcomes):
        is_known = store[f"outcome_{number}"].take(rows) >= 0
        if is_known[~is_click].mean() < is_known[is_click].mean() / 2:
            names.append(name)
    return names


def top_codes(store: EventStore, fields: Iterable[str]) -> dict[str, int]:
    """The code that each of these features has in a training row at the top position."""
    rows = sampled_rows(store)
    positions = store["shown"].take(rows)
    at_top = rows[positions == top_position(positions)]
    return {field: int(store[field][at_top[0]]) for field in fields if len(at_top)}
