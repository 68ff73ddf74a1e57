"""Reads a large table in memory to score it, without copying it into a database.

The rules are those of `plain.py`, but they are applied to each column's distinct values.
"""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bst_jax.data.reading.tables import MAX_FIELD_BYTES
from bst_jax.data.reading.typed import as_arrow
from bst_jax.serving.coder import Coder
from bst_jax.serving.encoded_texts import EncodedTexts
from bst_jax.serving.plain import TEXT_TYPES, NeedsReader, PlainTable

MIN_ROWS = 500  # With fewer rows, encoding the columns takes longer than it saves.
MAX_ROWS = 2**22  # The distinct values become Python's texts, so this bounds the memory.


def open_plain_rows(coder: Coder, given: Any, name: str) -> PlainTable:
    """Opens a table of rows in the way that suits its size, or raises `NeedsReader`."""
    is_short_list = isinstance(given, list) and len(given) < MIN_ROWS
    if is_short_list or isinstance(given, str | Path):
        return PlainTable(coder, given, name)
    table = as_arrow(given, name)
    table_class = PlainTable if table.num_rows < MIN_ROWS else LargeTable
    return table_class(coder, table, name)


class LargeTable(PlainTable):
    """This `PlainTable` takes an Arrow table, and gives its columns as `EncodedTexts`."""

    def _can_hold(self, row_count: int) -> bool:
        return row_count <= MAX_ROWS

    def _is_too_long(self, cells: pa.Array | pa.ChunkedArray) -> bool:
        if cells.type not in TEXT_TYPES:
            return pa.types.is_nested(cells.type) and cells.nbytes > MAX_FIELD_BYTES
        lengths = pc.binary_length(cells.cast(pa.large_string()))
        return (pc.max(lengths).as_py() or 0) > MAX_FIELD_BYTES

    def _blank_column(self) -> EncodedTexts:
        return EncodedTexts.blank(self.row_count)

    def _spelled(self, column: str) -> EncodedTexts:
        return EncodedTexts.of(self._cells(column), lambda values: self._spell(column, values))

    def _parse_times(self, cells: pa.ChunkedArray) -> np.ndarray:
        if pa.types.is_temporal(cells.type):
            return super()._parse_times(cells)
        encoded = _as_one_array(cells).dictionary_encode(null_encoding="encode")
        return super()._parse_times(encoded.dictionary)[encoded.indices.to_numpy()]

    def _requests_differ_in_time(self, column: str, times: np.ndarray) -> bool:
        encoded = self._cells(column).dictionary_encode()
        has_request = encoded.indices.is_valid().to_numpy(zero_copy_only=False)
        requests = encoded.indices.drop_null().to_numpy()
        time_by_request = np.zeros(len(encoded.dictionary), np.int64)
        time_by_request[requests] = times[has_request]
        return bool((time_by_request[requests] != times[has_request]).any())

    def _cells(self, column: str) -> pa.Array:
        return _as_one_array(self._columns[column])


def _as_one_array(cells: pa.ChunkedArray) -> pa.Array:
    """Returns a column in a form that Arrow can encode, or raises `NeedsReader`."""
    if pa.types.is_nested(cells.type) or isinstance(cells.type, pa.BaseExtensionType):
        raise NeedsReader
    try:
        if pa.types.is_dictionary(cells.type):
            cells = cells.cast(cells.type.value_type)
        if cells.type in TEXT_TYPES or pa.types.is_null(cells.type):
            cells = cells.cast(pa.large_string())
        return cells.combine_chunks()
    except pa.ArrowException:
        raise NeedsReader from None
