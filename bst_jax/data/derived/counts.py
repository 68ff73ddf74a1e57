"""The live counts describe an item's and a user's impressions and clicks before a scored row.

They are *live* because they count the events of every split, and also those that a loaded model is
given later. That leaks nothing, since a row counts only the events whose labels were known by its
time. Each class here is a `PairFeature`: it computes numbers for pairs of a user and a target item.
`core/count_columns.py` names the columns. The suffix of an array's name lists its axes.
"""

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
from bst_jax.core.count_columns import ItemCountColumns
from bst_jax.data.derived.interface import Pairs
from bst_jax.data.derived.repeats import Repeats
from bst_jax.data.derived.user_events import ages
from bst_jax.data.reading.times import in_microseconds
from bst_jax.data.store.events import EventStore
from bst_jax.data.store.item_events import ItemEvents
from bst_jax.data.store.known_order import in_known_order
from bst_jax.data.store.position_bias import NO_POSITION, PositionBias

EXPORT_FILE = "item_events.parquet"
_HOUR = 3600 * 10**6  # in microseconds
_ALL_ROWS = 2**62  # A window of this size holds all of an item's rows.
_WINDOW_SIZES_W1 = np.array([_ALL_ROWS, *WINDOWS])[:, None]
_CLICKS_BACK_C1 = np.array(LATEST_CLICKS)[:, None]


class ItemCounts:
    """`ItemCounts` describes the target item's earlier impressions among all users.

    It counts all those that lie more than `delay` seconds back, and windows of the latest of them.
    A window is a number of rows, so it spans minutes for a headline and weeks for a rare product.
    `ItemCountColumns` names the columns.
    """

    field = ITEM_COUNTS

    def __init__(self, delay: float) -> None:
        self.delay = in_microseconds(delay)

    def values(self, pairs: Pairs) -> np.ndarray:
        """Returns the item counts of each pair, as whole numbers in the shape [B, F]."""
        # B is the pairs, W the windows, and C the entries of LATEST_CLICKS.
        store, items_B = pairs.everyone
        events = ItemEvents.from_store(store)
        now_B = np.minimum(pairs.times, clock_stop(store))

        start_B, stop_B = events.before(items_B, pairs.times - self.delay)
        window_start_WB = np.maximum(stop_B - _WINDOW_SIZES_W1, start_B)
        window_rows_WB = np.maximum(stop_B - window_start_WB, 1)
        shares_WB = events.shares_before.take(stop_B) - events.shares_before.take(window_start_WB)
        window_times_WB = events.times.take(window_start_WB, mode="clip")

        # A number of earlier clicks is also an index into `click_times`.
        click_start_WB = events.clicks_before.take(window_start_WB)
        click_start_B = click_start_WB[0]
        click_stop_B = events.clicks_before.take(stop_B)
        latest_clicks_CB = np.maximum(click_stop_B - _CLICKS_BACK_C1, click_start_B)
        click_times_CB = events.click_times.take(latest_clicks_CB, mode="clip")

        columns = ItemCountColumns(
            impressions=(stop_B - start_B)[None],
            clicks=click_stop_B - click_start_WB,
            mean_shares=shares_WB // window_rows_WB,
            window_ages=np.where(stop_B > start_B, _ages(now_B, window_times_WB), 0),
            click_ages=np.where(click_stop_B > click_start_B, _ages(now_B, click_times_CB), 0),
        )
        return np.concatenate(columns, dtype=np.int32).T

    def describe(self, everyone: EventStore) -> dict[str, Any]:
        """Returns the field's entry in an export's inputs.json."""
        return {
            "kind": self.field,
            "events": EXPORT_FILE,
            "delay": self.delay,
            "windows": WINDOWS,
            "latest_clicks": LATEST_CLICKS,
            "clock_stop": clock_stop(everyone),
        }


class UserCounts:
    """`UserCounts` describes the user's earlier events, with any item and with the target item.

    `EventKind` and `UserCountColumn` name the rows and the columns of its table.
    """

    field = USER_COUNTS

    def values(self, pairs: Pairs) -> np.ndarray:
        """Returns each pair's table of user counts, flattened into one row."""
        store, items = pairs.history
        repeats = Repeats(store, pairs.users)
        counts = repeats.by_kind(pairs.users, items, pairs.stops, pairs.times)
        return counts.reshape(len(items), -1)

    def describe(self, everyone: EventStore) -> dict[str, Any]:
        """Returns the field's entry in an export's inputs.json."""
        return {"kind": self.field}


class LatestClickPosition:
    """`LatestClickPosition` says at which display position the user's latest click was shown."""

    field = LATEST_CLICK_POSITION

    def __init__(self, bias: PositionBias) -> None:
        self.bias = bias

    def values(self, pairs: Pairs) -> np.ndarray:
        """Returns [B, 1] codes like a target's display position, or UNKNOWN without a click."""
        store = pairs.history.store
        click_rows = Repeats(store, pairs.users).latest_positives(pairs.users, pairs.stops)
        all_positions = in_known_order(store).display_positions
        assert all_positions is not None
        positions = np.where(click_rows < 0, NO_POSITION, all_positions.take(click_rows))
        return self.bias.codes(positions)[:, None]

    def describe(self, everyone: EventStore) -> dict[str, Any]:
        """Returns the field's entry in an export's inputs.json."""
        column = everyone.schema.position_column
        return {"kind": self.field, "column": column, "edges": self.bias.edges}


class Identity:
    """`Identity` gives the target item a number that the history's events with that item share.

    So the model can tell that an item is the same even if training never saw it, and its code is
    UNKNOWN. `EventStore.codes` gives the history's side of this field.
    """

    field = IDENTITY

    def values(self, pairs: Pairs) -> np.ndarray:
        """Returns [B, 1] numbers. An item that the histories' store lacks gets UNKNOWN."""
        return (pairs.history.items[:, None] + FIRST_CODE).astype(np.int32)

    def describe(self, everyone: EventStore) -> dict[str, Any]:
        """Returns the field's entry in an export's inputs.json."""
        return {"kind": self.field}


def clock_stop(store: EventStore) -> int:
    """Returns the time at which the items' events stop ageing.

    A gap between events that is much longer than any in training means that events are missing, and
    not that every item has gone cold. So the clock stops after the latest known event, by twice the
    longest gap in training or by an hour, whichever is more.
    """
    return store.schema.known_until + max(2 * store.schema.longest_silence, _HOUR)


def _ages(now: np.ndarray, then: np.ndarray) -> np.ndarray:
    """Returns the `ages` of events at `then`. An event after `now` gets the smallest age, 1."""
    return ages(np.maximum(now, then), then)
