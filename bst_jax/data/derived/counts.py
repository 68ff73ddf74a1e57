"""Live counts: what was known of an item and a user just before a row, from whichever split."""

from typing import Any

import numpy as np

from bst_jax.core.batch import (
    FIRST_CODE,
    IDENTITY,
    ITEM_COUNTS,
    LATEST_CLICK_POSITION,
    LATEST_CLICKS,
    USER_COUNTS,
    WINDOWS,
)
from bst_jax.data.derived.interface import Pairs
from bst_jax.data.derived.repeats import Repeats, ages
from bst_jax.data.store.events import EventStore
from bst_jax.data.store.item_events import ItemEvents
from bst_jax.data.store.pasts import pasts_of
from bst_jax.data.store.position_bias import NO_POSITION, PositionBias

EXPORT_FILE = "item_events.parquet"
_HOUR = 3600 * 10**6


class ItemCounts:
    """Of the item's rows that lie more than `delay` seconds back, and of the latest of them.

    A window is a number of rows, so it spans minutes for a headline and weeks for a rare product.
    The columns are the number of rows; for all of them and then for each of WINDOWS, the clicks,
    the mean share and the first row's age; and the ages of LATEST_CLICKS. Ages are as in
    `Repeats.by_kind`. Where there are too few rows or clicks, the first one stands in.
    """

    field = ITEM_COUNTS

    def __init__(self, delay: float) -> None:
        self.delay = round(delay * 10**6)

    def values(self, pairs: Pairs) -> np.ndarray:
        store, items = pairs.everyone
        events, now = ItemEvents.of(store), np.minimum(pairs.times, clock_stop(store))
        start, stop = events.before(items, pairs.times - self.delay)
        firsts = np.maximum(stop - np.array([2**62, *WINDOWS])[:, None], start)
        before, last = events.clicks_before.take(firsts), events.clicks_before.take(stop)
        latest = np.maximum(last - np.array(LATEST_CLICKS)[:, None], before[0])
        columns = (
            [stop - start],
            last - before,
            (events.shares_before.take(stop) - events.shares_before.take(firsts))
            // np.maximum(stop - firsts, 1),
            _ages(now, events.times.take(firsts, mode="clip")) * (stop > start),
            _ages(now, events.click_times.take(latest, mode="clip")) * (last > before[0]),
        )
        return np.concatenate(columns, dtype=np.int32).T

    def describe(self, everyone: EventStore) -> dict[str, Any]:
        return {
            "kind": self.field,
            "events": EXPORT_FILE,
            "delay": self.delay,
            "windows": WINDOWS,
            "latest_clicks": LATEST_CLICKS,
            "clock_stop": clock_stop(everyone),
        }


class UserCounts:
    """`Repeats.by_kind`, as one row."""

    field = USER_COUNTS

    def values(self, pairs: Pairs) -> np.ndarray:
        (store, items), users = pairs.own, pairs.users
        found = Repeats(store, users).by_kind(users, items, pairs.stops, pairs.times)
        return found.reshape(len(items), -1)

    def describe(self, everyone: EventStore) -> dict[str, Any]:
        return {"kind": self.field}


class LatestClickPosition:
    """Where the user's latest click was shown, coded as a target's display position is."""

    field = LATEST_CLICK_POSITION

    def __init__(self, bias: PositionBias) -> None:
        self.bias = bias

    def values(self, pairs: Pairs) -> np.ndarray:
        store = pairs.own.store
        rows = Repeats(store, pairs.users).latest_positives(pairs.users, pairs.stops)
        positions = np.where(rows < 0, NO_POSITION, pasts_of(store)["shown"].take(rows))
        return self.bias.codes(positions)[:, None]

    def describe(self, everyone: EventStore) -> dict[str, Any]:
        column = everyone.schema.position_column
        return {"kind": self.field, "column": column, "edges": self.bias.edges}


class Identity:
    """The target's side of the history's field of that name."""

    field = IDENTITY

    def values(self, pairs: Pairs) -> np.ndarray:
        return (pairs.own.items[:, None] + FIRST_CODE).astype(np.int32)

    def describe(self, everyone: EventStore) -> dict[str, Any]:
        return {"kind": self.field}


def _ages(now: np.ndarray, then: np.ndarray) -> np.ndarray:
    """A row that came after the `clock_stop` is as young as any can be."""
    return ages(np.maximum(now, then), then)


def clock_stop(store: EventStore) -> int:
    """When items stop ageing. A longer silence than training had means that events are missing."""
    return store.schema.known_until + max(2 * store.schema.longest_silence, _HOUR)
