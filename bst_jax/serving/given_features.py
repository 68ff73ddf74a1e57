"""Collects the features of a given log's events, a chunk at a time, for `given_store.py`.

A *given* log is one that a caller passes in. A history is scored at once, so its features get the
run's codes. Observed events are kept, and a value that has no code may get one when the model
learns. So their cells stay text until `numbering.py` enters them in the known log's vocabularies.
"""

from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from bst_jax.data.batches.batcher import pad_lists
from bst_jax.data.features import Feature
from bst_jax.serving.coder import Coder, Columns


class FeatureArrays(NamedTuple):
    """These are the parts of a store that hold its features, under their names in it."""

    values: dict[str, np.ndarray]  # Each has a row for each event, in the order of collection.
    lists: dict[str, np.ndarray]
    tables: dict[str, pa.Table]


class FeatureCollector(Protocol):
    """A `FeatureCollector` turns the text of events' features into a store's arrays."""

    def add(self, columns: Columns, is_behaviour: np.ndarray) -> None:
        """Takes the next events."""

    def result(self) -> FeatureArrays:
        """Returns the arrays of all the events."""


def feature_collector(coder: Coder) -> FeatureCollector:
    """Returns the collector for the log that a coder's call was given."""
    return _Cells(coder.event_features) if coder.is_observing else _Codes(coder)


class _Codes:
    """This collector gives each event its codes, or a row of its own in a field's lists."""

    def __init__(self, coder: Coder) -> None:
        self._coder = coder
        self._chunks: dict[Feature, list] = {feature: [] for feature in coder.event_features}

    def add(self, columns: Columns, is_behaviour: np.ndarray) -> None:
        for feature, chunks in self._chunks.items():
            chunks.append(self._coder.history_feature_codes(feature, columns, is_behaviour))

    def result(self) -> FeatureArrays:
        values = {}
        lists = {}
        for feature, chunks in self._chunks.items():
            codes = chunks[0]
            if len(chunks) > 1:
                width = max(chunk.shape[1] for chunk in chunks)
                codes = np.concatenate([pad_lists(chunk, width) for chunk in chunks])
            if feature.holds_lists:
                values[feature.field] = np.arange(len(codes))
                lists[f"{feature.field}_lists"] = codes
            else:
                values[feature.field] = codes[:, 0]
        return FeatureArrays(values, lists, {})


class _Cells:
    """This collector lists each field's distinct cells, and gives each event its cell's index."""

    def __init__(self, features: list[Feature]) -> None:
        self._index_by_cell: dict[str, dict] = {feature.field: {} for feature in features}
        self._indexes: dict[str, list[int]] = {feature.field: [] for feature in features}

    def add(self, columns: Columns, is_behaviour: np.ndarray) -> None:
        for field, index_by_cell in self._index_by_cell.items():
            cells = columns.get(field) or [None] * len(is_behaviour)
            self._indexes[field] += [
                index_by_cell.setdefault(cell, len(index_by_cell)) for cell in cells
            ]

    def result(self) -> FeatureArrays:
        values = {field: np.array(indexes, np.int32) for field, indexes in self._indexes.items()}
        tables = {
            field: pa.table({"value": pa.array(list(cells), pa.string())})
            for field, cells in self._index_by_cell.items()
        }
        return FeatureArrays(values, {}, tables)
