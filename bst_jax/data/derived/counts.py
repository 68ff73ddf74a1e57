"""The live counts describe an item's and a user's impressions and clicks before a scored row.

They are *live* because they count the events of every split, and also those that a loaded model is
given later. That leaks nothing, since a row counts only the events whose labels were known by its
time. Each class here is a `PairFeature`: it computes numbers for pairs of a user and a target item.
`core/count_columns.py` names the columns. The suffix of an array's name lists its axes.
"""

from typing import Any, NamedTuple, Self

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
from bst_jax.data.store.known_order import in_known_order
from bst_jax.data.store.position_bias import NO_POSITION, PositionBias
from bst_jax.data.store.recent_entries import EntrySpans, entries_before

EXPORT_FILE = "item_events.parquet"
_HOUR = 3600 * 10**6  # in microseconds
_ALL_ROWS = 2**62  # A window of this size holds all of an item's rows.
_WINDOW_SIZES_W1 = np.array([_ALL_ROWS, *WINDOWS])[:, None]
_CLICKS_BACK_C1 = np.array(LATEST_CLICKS)[:, None]


class _Windows(NamedTuple):
    """These are sums over the latest entries of some items.

    B is the items, W the windows, and C the entries of LATEST_CLICKS. The first window holds all
    of an item's entries.
    """

    rows_WB: np.ndarray
    clicks_WB: np.ndarray
    shares_WB: np.ndarray
    times_WB: np.ndarray  # of each window's first entry
    click_times_CB: np.ndarray  # of the n-th latest click, or of the first if there are fewer

    @classmethod
    def ending(cls, spans: EntrySpans, sizes_WB: np.ndarray, clicks_back_CB: np.ndarray) -> Self:
        """Sums up the windows that end where the spans do."""
        events, start_B, stop_B = spans
        window_start_WB = np.maximum(stop_B - sizes_WB, start_B)
        # A number of earlier clicks is also an index into `click_times`.
        click_start_WB = events.clicks_before.take(window_start_WB)
        click_stop_B = events.clicks_before.take(stop_B)
        latest_clicks_CB = np.maximum(click_stop_B - clicks_back_CB, click_start_WB[0])
        shares_before_WB = events.shares_before.take(window_start_WB)
        return cls(
            rows_WB=stop_B - window_start_WB,
            clicks_WB=click_stop_B - click_start_WB,
            shares_WB=events.shares_before.take(stop_B) - shares_before_WB,
            times_WB=events.times.take(window_start_WB, mode="clip"),
            click_times_CB=events.click_times.take(latest_clicks_CB, mode="clip"),
        )

    def continued_in(self, earlier_spans: EntrySpans) -> "_Windows":
        """Fills the windows up with the entries that come before theirs."""
        missing_clicks_CB = _CLICKS_BACK_C1 - self.clicks_WB[0]
        earlier = _Windows.ending(earlier_spans, _WINDOW_SIZES_W1 - self.rows_WB, missing_clicks_CB)
        reaches_back_CB = (missing_clicks_CB > 0) & (earlier.clicks_WB[0] > 0)
        return _Windows(
            rows_WB=self.rows_WB + earlier.rows_WB,
            clicks_WB=self.clicks_WB + earlier.clicks_WB,
            shares_WB=self.shares_WB + earlier.shares_WB,
            times_WB=np.where(earlier.rows_WB > 0, earlier.times_WB, self.times_WB),
            click_times_CB=np.where(reaches_back_CB, earlier.click_times_CB, self.click_times_CB),
        )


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
        store, items_B = pairs.everyone
        now_B = np.minimum(pairs.times, clock_stop(store))
        latest_spans, *earlier_spans = entries_before(store, items_B, pairs.times - self.delay)
        windows = _Windows.ending(latest_spans, _WINDOW_SIZES_W1, _CLICKS_BACK_C1)
        for spans in earlier_spans:
            windows = windows.continued_in(spans)

        impressions_B = windows.rows_WB[0]
        clicks_B = windows.clicks_WB[0]
        columns = ItemCountColumns(
            impressions=impressions_B[None],
            clicks=windows.clicks_WB,
            mean_shares=windows.shares_WB // np.maximum(windows.rows_WB, 1),
            window_ages=np.where(impressions_B > 0, _ages(now_B, windows.times_WB), 0),
            click_ages=np.where(clicks_B > 0, _ages(now_B, windows.click_times_CB), 0),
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
