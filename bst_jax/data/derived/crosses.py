"""A feature cross gives one embedding to each combination of the values of two or more fields.

A *field* is one input of the model, and a *code* is a row of its embedding table. A cross's *parts*
are the fields that it combines.
"""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from bst_jax.core.batch import FIRST_CODE
from bst_jax.data.derived.interface import DerivedFeature, Field, Past, Targets
from bst_jax.data.draws import random_bits, stream_start
from bst_jax.data.features import Cross, declared_crosses
from bst_jax.data.store.events import EventStore
from bst_jax.settings import DataSettings

_HASH_STREAM = "cross"


class Crosses(DerivedFeature):
    """`Crosses` adds a field for each cross in `data.features.crosses`.

    The codes of a cross's parts are the digits of one number: with tables of 10 and 7 rows, the
    codes 3 and 4 give 3 · 7 + 4. A cross with more than `data.features.max_cross_rows` combinations
    is hashed to fit. If an item has several categories, its first one is crossed.

    Attributes:
        sizes: For each cross's field, the table sizes of its parts.
    """

    relates_past_to_target = False

    def __init__(self, store: EventStore, data: DataSettings) -> None:
        declared = declared_crosses(data, store.has("category"))
        self._titles = {
            cross.field: f"cross {declaration}"
            for cross, declaration in zip(declared, data.features.crosses, strict=True)
        }
        # A display position that is learned as a bias is not a field, so its crosses are dropped.
        self._crosses = [cross for cross in declared if all(map(store.has, cross.parts))]
        self._max_rows = data.features.max_cross_rows
        self.sizes = {cross.field: self._part_sizes(cross, store) for cross in self._crosses}

    def _part_sizes(self, cross: Cross, store: EventStore) -> list[int]:
        """Returns the table sizes by which a cross's combinations are numbered.

        The parts' tables grow whenever a run continues an earlier one on a newer log. Once a cross
        is hashed, later runs keep the sizes that it had then, so that each combination keeps its
        row.
        """
        for table_rows in store.schema.generations:
            sizes = [table_rows[part] for part in cross.parts]
            if self._is_hashed(sizes):
                break
        return sizes

    def _is_hashed(self, sizes: list[int]) -> bool:
        return math.prod(sizes) > self._max_rows

    def fields(self) -> list[Field]:
        """Returns a field for each cross."""
        return [
            Field(
                name=cross.field,
                rows=FIRST_CODE + min(math.prod(self.sizes[cross.field]), self._max_rows),
                width=cross.width,
                role="cross",
                title=self._titles[cross.field],
                parts=cross.parts,
            )
            for cross in self._crosses
        ]

    def target_codes(self, targets: Targets, past: Past) -> dict[str, np.ndarray]:
        """Returns the [B, 1] codes of each cross."""
        codes = {}
        for cross in self._crosses:
            part_codes = [targets.codes[part][:, :1] for part in cross.parts]
            codes[cross.field] = self._combine(cross.field, part_codes)
        return codes

    def rows_after(self, earlier: "Crosses", field: str) -> np.ndarray:
        """Returns the row in this run's table for each row of an earlier run's table."""
        sizes = earlier.sizes[field]
        if self._is_hashed(sizes):
            return np.arange(FIRST_CODE + self._max_rows)
        all_combinations = np.indices(sizes)
        return np.r_[np.arange(FIRST_CODE), self._combine(field, all_combinations).ravel()]

    def describe(self, field: str) -> dict[str, Any]:
        """Returns the field's entry in an export's inputs.json."""
        parts = next(cross.parts for cross in self._crosses if cross.field == field)
        return {
            "kind": "cross",
            "parts": dict(zip(parts, self.sizes[field], strict=True)),
            "max_rows": self._max_rows,
            "hash_start": stream_start(_HASH_STREAM),
        }

    def _combine(self, field: str, part_codes: Iterable[np.ndarray]) -> np.ndarray:
        """Returns a cross's codes, from an array of codes for each of its parts."""
        sizes = self.sizes[field]
        first, *others = part_codes
        combinations = first.astype(np.uint64)
        for codes, size in zip(others, sizes[1:], strict=True):
            combinations = combinations * np.uint64(size) + codes.astype(np.uint64)
        if self._is_hashed(sizes):
            combinations = random_bits(combinations, _HASH_STREAM) % np.uint64(self._max_rows)
        return FIRST_CODE + combinations.astype(np.int32)
