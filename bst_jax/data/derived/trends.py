"""How an item was doing before a given time, from the training rows alone.

These are ordered target statistics (Prokhorenkova et al., CatBoost, arXiv 1706.09516) in time's
order. A row counts once its label is known, as in the live counts, so no row sees its own label or
its user's future.
"""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from bst_jax.core.batch import FIRST_CODE, UNKNOWN
from bst_jax.data.derived.interface import DerivedFeature, Field, Past, Targets
from bst_jax.data.derived.positions import GAP_BUCKETS, gap_codes, log_codes
from bst_jax.data.draws import first_not_below
from bst_jax.data.store.events import EventStore
from bst_jax.data.store.item_events import outcomes_of

AGES = {f"item_age_{back}": back for back in (1, 3, 10, 30)}  # How many rows back each looks.
EXPORT_FILE = "item_events.parquet"


class _ItemEvents(NamedTuple):
    """The training rows, sorted by item and time. Item i's are offsets[i] to offsets[i + 1]."""

    times: np.ndarray  # after which each counts, and from which its age runs
    labels: np.ndarray
    offsets: np.ndarray
    clicks_before: np.ndarray  # the running sum of the labels


class ItemTrends(DerivedFeature):
    """An item's number of earlier rows, their click odds, and the ages of the latest ones."""

    relates_past_to_target = False

    def __init__(self, store: EventStore, width: int) -> None:
        self.store, self._width = store, width
        self._names = (
            ("item_count", "item_odds", *AGES) if store.labelled else ("item_count", *AGES)
        )
        self._delay = store.schema.trend_delay
        self.end: int = store.schema.splits["train"].end + (self._delay or 0)

    @cached_property
    def events(self) -> _ItemEvents:
        items, times, labels = self._known_rows()
        order = np.lexsort((times, items))
        offsets = np.searchsorted(items[order], np.arange(len(self.store.item_codes) + 1))
        return _ItemEvents(times[order], labels[order], offsets, np.r_[0, labels[order].cumsum()])

    def _known_rows(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The item, time and label of each entry that is known when the trends end."""
        store = self.store
        rows = store.with_main_label(store.train_rows)
        if self._delay is None:  # The run has learned from trends that did not wait.
            return store.items[rows], store.times[rows], store.labels[rows]
        places, times, labels = outcomes_of(store.arrays, rows, self._delay)
        times = times + self._delay
        known = times <= self.end
        return store.items[rows[places[known]]], times[known], labels[known]

    def fields(self) -> list[Field]:
        return [Field(name, FIRST_CODE + GAP_BUCKETS, self._width) for name in self._names]

    def target_codes(self, targets: Targets, past: Past) -> dict[str, np.ndarray]:
        events, items, times = self.events, targets.items, targets.times
        start = np.where(items < 0, 0, events.offsets.take(items))
        stop = first_not_below(events.times, start, events.offsets.take(items + 1), times)
        count, clicks = stop - start, events.clicks_before[stop] - events.clicks_before[start]
        odds = np.floor(4 * np.log2((clicks + 2) / (count - clicks + 2))) + GAP_BUCKETS // 2
        codes = {
            "item_count": log_codes(count),
            "item_odds": FIRST_CODE + odds.clip(0, GAP_BUCKETS - 1).astype(np.int32),
        }
        # The clock stops where training ends, or every item would seem to fade after it.
        now = np.minimum(times, self.end)
        for field, back in AGES.items():
            ages = np.where(count >= back, now - events.times.take(stop - back, mode="clip"), 0)
            codes[field] = np.where(count >= back, gap_codes(ages), UNKNOWN)
        return {name: codes[name] for name in self._names}

    def describe(self, field: str) -> dict[str, Any]:
        entry = {"kind": field, "events": EXPORT_FILE, "buckets": GAP_BUCKETS}
        if field in AGES:
            entry |= {"kind": "item_age", "back": AGES[field], "end": self.end}
        return entry

    def export_tables(self) -> dict[str, pa.Table]:
        events = self.events
        ids = self.store.tables["item"]["value"]
        items = ids.take(np.repeat(np.arange(len(ids)), np.diff(events.offsets)))
        return {
            EXPORT_FILE: pa.table({"item": items, "time": events.times, "label": events.labels})
        }
