"""Feature crosses: one embedding for each combination of two or more fields."""

import math
from typing import Any

import numpy as np

from bst_jax.core.batch import FIRST_CODE
from bst_jax.data.derived.interface import DerivedFeature, Field, Past, Targets
from bst_jax.data.draws import random_bits, stream_start
from bst_jax.data.features import declared_crosses
from bst_jax.data.store.events import EventStore
from bst_jax.settings import DataSettings

_STREAM = "cross"


class Crosses(DerivedFeature):
    """A cross with more than `data.features.max_cross_rows` combinations is hashed to fit.

    Of several categories, the first is crossed.
    """

    relates_past_to_target = False

    def __init__(self, store: EventStore, data: DataSettings) -> None:
        crosses = declared_crosses(data, store.has("category"))
        # The store lacks a position that is learned as a bias.
        self._crosses = [cross for cross in crosses if all(map(store.has, cross.parts))]
        self._titles = {
            cross: f"cross {declared}"
            for cross, declared in zip(crosses, data.features.crosses, strict=True)
        }
        self._max_rows = data.features.max_cross_rows
        self.sizes = {}
        for cross in self._crosses:
            # Once a cross is hashed, later runs keep its sizes, and so its combinations' rows.
            for rows in store.schema.generations:
                sizes = self.sizes[cross.field] = [rows[part] for part in cross.parts]
                if math.prod(sizes) > self._max_rows:
                    break

    def fields(self) -> list[Field]:
        return [
            Field(
                c.field,
                FIRST_CODE + self._rows(c.field),
                c.width,
                "cross",
                self._titles[c],
                c.parts,
            )
            for c in self._crosses
        ]

    def target_codes(self, targets: Targets, past: Past) -> dict[str, np.ndarray]:
        return {
            cross.field: self._codes(
                cross.field, [targets.codes[part][:, :1] for part in cross.parts]
            )
            for cross in self._crosses
        }

    def rows_after(self, earlier: "Crosses", field: str) -> np.ndarray:
        """The row that each of an earlier run's rows has now."""
        sizes = earlier.sizes[field]
        if math.prod(sizes) > self._max_rows:
            return np.arange(FIRST_CODE + self._max_rows)
        return np.r_[np.arange(FIRST_CODE), self._codes(field, np.indices(sizes)).ravel()]

    def describe(self, field: str) -> dict[str, Any]:
        parts = next(cross.parts for cross in self._crosses if cross.field == field)
        return {
            "kind": "cross",
            "parts": dict(zip(parts, self.sizes[field], strict=True)),
            "max_rows": self._max_rows,
            "hash_start": stream_start(_STREAM),
        }

    def _codes(self, field: str, parts: Any) -> np.ndarray:
        sizes, number = self.sizes[field], np.zeros(parts[0].shape, np.uint64)
        for codes, size in zip(parts, sizes, strict=True):
            number = number * np.uint64(size) + codes.astype(np.uint64)
        if math.prod(sizes) > self._max_rows:
            number = random_bits(number, _STREAM) % np.uint64(self._max_rows)
        return FIRST_CODE + number.astype(np.int32)

    def _rows(self, field: str) -> int:
        return min(math.prod(self.sizes[field]), self._max_rows)
