"""Gathering examples and their histories from the store, a batch at a time."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np
from ml_collections import ConfigDict

from bst_jax.batch import FIRST_CODE, PADDING, UNKNOWN, Batch
from bst_jax.data.draws import first_not_below, random_bits
from bst_jax.data.examples import Examples
from bst_jax.data.features import Cross, declared_crosses
from bst_jax.data.gaps import GAP_BUCKETS, gap_codes
from bst_jax.data.store import EventStore
from bst_jax.data.trends import TREND_ROWS, ItemTrends, trend_fields

CROSS_STREAM = "cross"


class Past(NamedTuple):
    """Histories, before their padding is zeroed."""

    codes: dict[str, np.ndarray]  # by token field
    mask: np.ndarray
    gaps: np.ndarray  # microseconds before the target


class Batcher:
    """Makes batches of the fields that a model reads."""

    def __init__(self, store: EventStore, data: ConfigDict) -> None:
        self.store = store
        self.length: int = data.max_history
        self.crosses = declared_crosses(data, store.has("category"))
        self.positive_only = store.labelled and data.history == "positive"
        self._max_cross_rows: int = data.features.max_cross_rows
        self._item_fields = {"item"} | {f.field for f in store.features if f.scope == "item"}
        self._lists = {f.field for f in store.features if f.kind == "multi"}
        tokens = {"item", "action"} | {f.field for f in store.features if f.in_token}
        self.token_fields = [field for field in store.facts["fields"] if field in tokens]
        self.ready_made: list[str] = store.facts["ready_made"]
        if (data.history == "positive" or self.ready_made) and store.has("action"):
            self.token_fields.remove("action")
        # Rows with ready-made histories may lack the times that trends are counted by.
        self.trend_fields = trend_fields(store) if data.item_trends and not self.ready_made else ()

    @cached_property
    def trends(self) -> ItemTrends:
        return ItemTrends(self.store)

    def table_rows(self, field: str) -> int:
        if field in ("gap", "index"):
            return FIRST_CODE + (GAP_BUCKETS if field == "gap" else self.length + 1)
        if field in self.trend_fields:
            return TREND_ROWS
        for cross in self.crosses:
            if cross.field == field:
                return FIRST_CODE + min(self._combinations(cross), self._max_cross_rows)
        return self.store.table_rows(field)

    def rows_before(self, users: np.ndarray, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each user's latest events strictly before each time, and their mask."""
        store = self.store
        start, end = (store["all_offsets"].take(users + i) for i in (0, 1))
        stop = first_not_below(store["time"], start, end, times)
        if self.positive_only:
            start, end = (store["positive_offsets"].take(users + i) for i in (0, 1))
            stop = first_not_below(store["positive_rows"], start, end, stop)
        places = stop[:, None] + np.arange(-self.length, 0)
        mask = places >= start[:, None]
        places *= mask
        if self.positive_only and mask.any():
            places = store["positive_rows"].take(places)
        return places, mask

    def past_before(self, users: np.ndarray, times: np.ndarray) -> Past:
        """A user of −1 has no past."""
        rows, mask = self.rows_before(np.maximum(users, 0), times)
        mask &= users[:, None] >= 0
        codes = {field: self.store.codes(field, rows) for field in self.token_fields}
        return Past(codes, mask, (times[:, None] - self.store["time"].take(rows)) * mask)

    def past_of(self, rows: np.ndarray) -> Past:
        store = self.store
        if not self.ready_made:
            return self.past_before(store["user"].take(rows), store["time"].take(rows))
        lists = {f: store[f"past_{f}"].reshape(-1, self.length)[rows] for f in self.ready_made}
        return self.ready_made_past(lists)

    def ready_made_past(self, lists: dict[str, np.ndarray]) -> Past:
        unknown = {field: np.full_like(lists["item"], UNKNOWN) for field in self.token_fields}
        return Past(unknown | lists, lists["item"] != PADDING, np.zeros(lists["item"].shape))

    def gather(self, examples: Examples, dropout: "IdDropout | None" = None) -> Batch:
        """A batch of every field. Training passes its `dropout`."""
        past = self.past_of(examples.rows)
        target = self._targets(examples.rows, examples.item_rows, training=dropout is not None)
        if dropout:
            dropout.apply(past.codes, "history")
            dropout.apply(target, "target")
        return self.complete(past, target | self._trend_codes(examples.rows, examples.item_rows))

    def candidates(self, row: int, item_rows: np.ndarray) -> Batch:
        """Many items for the user, time and context of one row. They share its one history."""
        rows = np.full_like(item_rows, row)
        target = self._targets(rows, item_rows, training=False) | self._trend_codes(rows, item_rows)
        return self.complete(self.past_of(np.array([row])), target)

    def complete(self, past: Past, target: dict[str, np.ndarray]) -> Batch:
        """Adds positions and crosses to the coded fields, hides the target's action, and pads."""
        steps_back = FIRST_CODE + np.arange(self.length, 0, -1, dtype=np.int32)
        history = past.codes | {"gap": gap_codes(past.gaps), "index": steps_back}
        now = np.full_like(target["item"], FIRST_CODE)
        target = target | {"gap": now, "index": now, "action": np.full_like(now, UNKNOWN)}
        target |= {cross.field: self._cross_codes(cross, target) for cross in self.crosses}
        return Batch(
            {field: codes * past.mask for field, codes in history.items()}, target, past.mask
        )

    def _targets(self, rows: np.ndarray, item_rows: np.ndarray, training: bool) -> dict:
        return {
            field: self.target_codes(
                field, item_rows if field in self._item_fields else rows, training
            )
            for field in self.store.facts["fields"]
        }

    def _trend_codes(self, rows: np.ndarray, item_rows: np.ndarray) -> dict[str, np.ndarray]:
        if not self.trend_fields:
            return {}
        return self.trends.codes(self.store["item"].take(item_rows), self.store["time"].take(rows))

    def target_codes(self, field: str, rows: np.ndarray, training: bool = False) -> np.ndarray:
        codes = self.store.codes(field, rows)
        if field not in self._lists:
            return codes[:, None]
        width = self.store.facts["fields"][field]["longest_in_training"] if training else None
        return self.store[f"{field}_lists"][codes, :width]

    def _combinations(self, cross: Cross) -> int:
        return math.prod(self.store.table_rows(part) for part in cross.parts)

    def _cross_codes(self, cross: Cross, target: dict[str, np.ndarray]) -> np.ndarray:
        """A row for each combination; they are hashed where there are too many."""
        number = np.zeros(target["item"].shape, np.uint64)
        for part in cross.parts:
            number = number * np.uint64(self.store.table_rows(part)) + target[part].astype(
                np.uint64
            )
        if self._combinations(cross) > self._max_cross_rows:
            number = random_bits(number, CROSS_STREAM) % np.uint64(self._max_cross_rows)
        return FIRST_CODE + number.astype(np.int32)


class IdDropout:
    """Replaces a share of the ids with UNKNOWN, so that its row is trained."""

    def __init__(self, rate: float, seed: int, counters: np.ndarray) -> None:
        self._threshold, self._seed, self._counters = round(rate * 2**16), seed, counters

    def apply(self, codes: dict[str, np.ndarray], part: str) -> None:
        for field, values in codes.items():
            width = values.shape[1]
            words = -(-width // 4)  # Each hash gives four 16-bit draws.
            counters = self._counters[:, None] * words + np.arange(words)
            draws = random_bits(counters, "unknown", self._seed, part, field).view(np.uint16)
            values[(draws[:, :width] < self._threshold) & (values != PADDING)] = UNKNOWN
