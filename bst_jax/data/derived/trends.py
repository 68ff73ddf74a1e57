"""The trends are features that say how an item was doing before a row, from training rows alone.

They are ordered target statistics (Prokhorenkova et al., CatBoost, arXiv 1706.09516), in the order
of time. A training row counts only once its label is known. So no row sees its own label, or its
user's future.

The live counts in `counts.py` read the same kind of `ItemEvents`. They count every split and give
the model numbers. The trends stop where training ends, and give it buckets to embed.
"""

from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from bst_jax.core.batch import FIRST_CODE, UNKNOWN
from bst_jax.data.derived.interface import DerivedFeature, Field, Past, Targets
from bst_jax.data.derived.positions import GAP_BUCKETS, gap_codes, log_codes
from bst_jax.data.store.events import EventStore
from bst_jax.data.store.item_events import ItemEvents, outcome_entries

# Each of these fields holds the age of the item's n-th latest row. The dict maps it to its n.
AGES = {f"item_age_{rows_back}": rows_back for rows_back in (1, 3, 10, 30)}
EXPORT_FILE = "item_events.parquet"
_NEVER = np.iinfo(np.int64).min  # This time lies before every event.


class ItemTrends(DerivedFeature):
    """`ItemTrends` adds fields that describe the target item's earlier training rows.

    `item_count` is their number, `item_odds` is their odds of a click if the log has labels, and
    the fields of AGES say how long ago the latest ones were. All are in logarithmic buckets.
    """

    relates_past_to_target = False

    def __init__(self, store: EventStore, width: int) -> None:
        self.store = store
        self._width = width
        self._names = ["item_count", "item_odds", *AGES]
        if not store.labelled:
            self._names.remove("item_odds")
        self._delay = store.schema.trend_delay
        # The trends end when the label of the last training row is known.
        self.end: int = store.schema.splits["train"].end + (self._delay or 0)
        self._coming_rows = store.train_rows[:0]

    def expect(self, rows: np.ndarray) -> None:
        """Indexes these rows too. Each counts only once `advance` has passed its time."""
        self._coming_rows = np.concatenate([self._coming_rows, rows])
        vars(self).pop("events", None)

    def advance(self, time: int) -> None:
        """Moves the end of the trends to when the label of a row of this time is known."""
        self.end = max(self.end, time + (self._delay or 0))

    @cached_property
    def events(self) -> ItemEvents:
        """These are the training rows by item. Each is dated at the time from which it counts."""
        store = self.store
        rows = store.rows_with_main_label(np.concatenate([store.train_rows, self._coming_rows]))
        if self._delay is None:  # In an older store, the trends do not wait for labels.
            times = store.times[rows]
            labels = store.labels[rows]
        else:
            outcomes = outcome_entries(store, rows, self._delay)
            known_at = outcomes.times + self._delay
            last_known = store.times[self._coming_rows].max(initial=_NEVER) + self._delay
            is_known = known_at <= max(self.end, last_known)
            rows = rows[outcomes.examples[is_known]]
            times = known_at[is_known]
            labels = outcomes.labels[is_known]
        return ItemEvents.from_entries(store.items[rows], times, labels, store.item_count)

    def fields(self) -> list[Field]:
        """Returns a field for each of the statistics."""
        return [Field(name, FIRST_CODE + GAP_BUCKETS, self._width) for name in self._names]

    def target_codes(self, targets: Targets, past: Past) -> dict[str, np.ndarray]:
        """Returns the bucket of each statistic, from the rows before each target's time."""
        events = self.events
        start, stop = events.before(targets.items, np.minimum(targets.times, self.end + 1))
        counts = stop - start
        clicks = events.clicks_before[stop] - events.clicks_before[start]
        codes = {"item_count": log_codes(counts), "item_odds": _odds_codes(clicks, counts)}
        # The clock stops where training ends, or every item would seem to fade after it.
        now = np.minimum(targets.times, self.end)
        for field, rows_back in AGES.items():
            has_enough_rows = counts >= rows_back
            row_times = events.times.take(stop - rows_back, mode="clip")
            ages = np.where(has_enough_rows, now - row_times, 0)
            codes[field] = np.where(has_enough_rows, gap_codes(ages), UNKNOWN)
        return {name: codes[name] for name in self._names}

    def describe(self, field: str) -> dict[str, Any]:
        """Returns the field's entry in an export's inputs.json."""
        entry = {"kind": field, "events": EXPORT_FILE, "buckets": GAP_BUCKETS}
        if field in AGES:
            entry |= {"kind": "item_age", "back": AGES[field], "end": self.end}
        return entry

    def export_tables(self) -> dict[str, pa.Table]:
        """Returns the item, time and label of each row, from which a client computes the trends."""
        table = self.events.table(self.store.item_ids)
        return {EXPORT_FILE: table.select(["item", "time", "label"])}


def _odds_codes(clicks: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Returns the buckets of the smoothed odds of a click, with four buckets to each doubling.

    Even odds lie in the middle bucket.
    """
    odds = (clicks + 2) / (counts - clicks + 2)
    buckets = np.floor(4 * np.log2(odds)) + GAP_BUCKETS // 2
    return FIRST_CODE + buckets.clip(0, GAP_BUCKETS - 1).astype(np.int32)
