"""How an item was doing before a given time, from the training rows alone.

These are ordered target statistics (Prokhorenkova et al., CatBoost, arXiv 1706.09516) in time's
order. Only strictly earlier rows count, so no row sees its own label or its user's future.
"""

import numpy as np

from bst_jax.batch import FIRST_CODE, UNKNOWN
from bst_jax.data.draws import first_not_below
from bst_jax.data.gaps import GAP_BUCKETS, gap_codes, log_codes
from bst_jax.data.store import EventStore

TREND_ROWS = FIRST_CODE + GAP_BUCKETS
AGES = {f"item_age_{back}": back for back in (1, 3, 10, 30)}  # How many rows back each looks.


def trend_fields(store: EventStore) -> tuple[str, ...]:
    return ("item_count", *["item_odds"] * store.labelled, *AGES)


class ItemTrends:
    """Holds the training rows by item and time. Item i's are offsets[i] to offsets[i + 1]."""

    def __init__(self, store: EventStore) -> None:
        rows = store["train_rows"]
        rows = rows[np.lexsort((store["time"][rows], store["item"][rows]))]
        self.times, self.labels = store["time"][rows], store["label"][rows]
        self.offsets = np.searchsorted(store["item"][rows], np.arange(len(store["item_codes"]) + 1))
        self.end: int = store.facts["splits"]["train"]["end"]
        self._clicks = np.r_[0, np.cumsum(self.labels)]
        self._fields = trend_fields(store)

    def codes(self, items: np.ndarray, times: np.ndarray) -> dict[str, np.ndarray]:
        """`items` are numbers in the store; −1 is one that the log lacks."""
        start = self.offsets.take(items) * (items >= 0)
        stop = first_not_below(self.times, start, self.offsets.take(items + 1), times)
        count, clicks = stop - start, self._clicks[stop] - self._clicks[start]
        odds = np.floor(4 * np.log2((clicks + 2) / (count - clicks + 2))) + GAP_BUCKETS // 2
        codes = {
            "item_count": log_codes(count),
            "item_odds": FIRST_CODE + odds.clip(0, GAP_BUCKETS - 1).astype(np.int32),
        }
        # The clock stops where training ends, or every item would seem to fade after it.
        now = np.minimum(times, self.end)
        for field, back in AGES.items():
            ages = (now - self.times.take(stop - back, mode="clip")) * (count >= back)
            codes[field] = np.where(count >= back, gap_codes(ages), UNKNOWN)
        return {field: codes[field][:, None] for field in self._fields}
