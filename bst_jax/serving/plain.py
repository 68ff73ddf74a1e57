"""Reads a caller's small table in memory, since a live request has no time to open a database.

A table is *plain* if it has few rows, and only values that are sure to be read here exactly as the
DuckDB `Reader` would read them. Anything else raises `NeedsReader`, and the caller then falls back
on `rows.py`. A faulty table raises it too, which leaves the error messages to the reader.
"""

import re
from dataclasses import replace
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from bst_jax.data.features import Feature
from bst_jax.data.reading.requests import placeholder_rule
from bst_jax.data.reading.spelling import as_texts
from bst_jax.data.reading.tables import MAX_FIELD_BYTES, Column, Table
from bst_jax.data.reading.time_formats import YEAR
from bst_jax.data.reading.times import MICROSECONDS
from bst_jax.data.store.coding import Texts
from bst_jax.serving.coder import Coder
from bst_jax.serving.encoded_texts import distinct_texts
from bst_jax.serving.given_columns import Cells, given_columns
from bst_jax.serving.given_positions import position_cells

MAX_ROWS = 100_000  # Beyond this, the reader is about as fast, and needs less memory.
# A given table may always use these names, whatever the run's log called the columns.
STANDARD_NAMES = {"user": "user_id", "item": "item_id", "timestamp": "timestamp"}

_ISO_TIME = re.compile(
    r"[12]\d{3}-\d\d-\d\d[ T]\d\d:\d\d:\d\d(\.\d{1,6})?(Z|[-+](0\d|1[0-4]):[0-5]\d)?", re.ASCII
)
_NUMBER = re.compile(r"-?\d+(\.\d+)?", re.ASCII)
# A number in its unit's range is unlikely to mean anything else. The ranges are the years 1970 to
# 2286 in seconds, and 2001 to 2286 in milliseconds.
_EPOCH_RANGES = {"s": (0, 1e10), "ms": (1e12, 1e13)}
_EARLIEST_TIME = np.datetime64("1900", "us")
_LATEST_TIME = np.datetime64("3000", "us")
_BINARY_LABELS = {"0": 0, "1": 1, "false": 0, "true": 1}
TEXT_TYPES = (pa.string(), pa.large_string(), pa.string_view())
_OTHER_PLAIN_TYPE_TESTS = (
    pa.types.is_integer,
    pa.types.is_boolean,
    pa.types.is_null,
    pa.types.is_float64,
)


class NeedsReader(Exception):
    """A table is not plain, and has to go through the DuckDB reader."""


def with_fallback_names(table: Table, coder: Coder) -> Table:
    """Adds each column of `data.columns` that a table has only under another acceptable name.

    Those are the name that the run's log used, and the one in `STANDARD_NAMES`.
    """
    for role, stated_name in vars(coder.data.columns).items():
        key = f"data.columns.{role}"
        for name in (coder.batcher.data.columns[role], STANDARD_NAMES.get(role)):
            if not isinstance(name, str) or name in ("", stated_name):
                continue
            if stated_name and not table.find(stated_name, key):
                cells = table.find(name, key)
                if cells:
                    table = replace(table, columns=(*table.columns, Column(stated_name, cells)))
    return table


class PlainTable:
    """A `PlainTable` reads the columns of a table in memory. Any method may raise `NeedsReader`.

    Attributes:
        table: It finds columns by name, as the reader does. In place of a column's SQL it gives the
            column's name in the given table, which is what the methods here take as `column`.
        row_count: The number of rows.
    """

    def __init__(self, coder: Coder, given: Any, name: str) -> None:
        if isinstance(given, str | Path):
            raise NeedsReader
        self._coder = coder
        self._spelling = coder.spelling
        self._texts: dict[str, Texts] = {}
        named_cells = given_columns(given, name)
        self._columns: dict[str, Any] = dict(named_cells)
        self.row_count = len(named_cells[0][1]) if named_cells else 0
        has_repeated_names = len(self._columns) < len(named_cells)
        if not self.row_count or not self._can_hold(self.row_count) or has_repeated_names:
            raise NeedsReader
        columns = tuple(Column(column, column) for column in self._columns if column)
        self.table = with_fallback_names(Table(f"The table given as `{name}`", "", columns), coder)

    def column(self, role: str) -> str | None:
        """Returns the column that has a role of `data.columns`, such as "user", if there is one."""
        return self.table.find(self._coder.data.columns[role], f"data.columns.{role}")

    def is_filled(self, column: str | None) -> np.ndarray:
        """Returns True for each row that has a value in a column, which may be missing."""
        if column is None:
            return np.zeros(self.row_count, bool)
        return np.array([text is not None for text in self.texts(column)])

    def texts(self, column: str | None, allow_blanks: bool = True) -> Texts:
        """Returns a column's values in the run's spelling. A missing column needs the reader."""
        if column is None:
            raise NeedsReader
        if column not in self._texts:
            self._texts[column] = self._spelled(column)
        texts = self._texts[column]
        if not allow_blanks and None in distinct_texts(texts):
            raise NeedsReader
        return texts

    def items(self) -> Texts:
        """Returns the item ids. If the run's log had lists, anything like one needs the reader."""
        texts = self.texts(self.column("item"), allow_blanks=False)
        conventions = self._coder.store.schema.conventions
        separator = conventions.item_separator
        if separator:
            may_be_list = any(
                separator in text or text[0] in "[({" for text in map(str, distinct_texts(texts))
            )
            if may_be_list or conventions.marked_items or self.column("shown_items"):
                raise NeedsReader
        return texts

    def features(self, features: list[Feature], need_context: bool) -> dict[str, Texts]:
        """Returns the texts of those features that the table has, by field.

        With `need_context`, a table that lacks a context feature is left to the reader to refuse.
        """
        columns: dict[str, Texts] = {}
        for feature in features:
            column = self.table.find(feature.column, feature.key)
            if not column:
                if need_context and self._coder.requires(feature):
                    raise NeedsReader
            elif feature.kind == "vector":
                spelling = self._spelling.for_column(column)
                columns[feature.field] = [spelling.value(cell) for cell in self._vectors(column)]
            elif feature.kind == "multi":
                spelling = self._spelling.for_column(column)
                cells = self._values(self._columns[column], allow_lists=True)
                columns[feature.field] = [spelling.list_text(cell) for cell in cells]
            else:
                columns[feature.field] = self.texts(column)
        return columns

    def positions(self) -> Texts:
        """Returns each row's display position, or None."""
        column = position_cells(self.table, self._coder.store.schema, self._coder.data)
        return self.texts(column) if column else self._blank_column()

    def request_ids(self) -> Texts:
        """Returns each row's request id, or None. A run that has no use for them gets none."""
        column = self.column("request") if self._coder.reads_request_ids else None
        if not column:
            return self._blank_column()
        texts = self.texts(column)
        if placeholder_rule(self._coder.data).excludes_any(distinct_texts(texts)):
            raise NeedsReader
        return texts

    def times(self) -> np.ndarray:
        """Returns each row's time in microseconds.

        A request whose rows differ in time needs the reader, which gives them all one time. An
        observed one does not, since it is dated when it is merged with the known events.
        """
        time_column = self.column("timestamp")
        if time_column is None:
            raise NeedsReader
        times = self._parse_times(self._columns[time_column])
        if self._coder.is_observing:
            return times
        column = self.column("request") if self._coder.store.schema.has_requests else None
        if column and self._requests_differ_in_time(column, times):
            raise NeedsReader
        return times

    def labels(self, column: str | None, skip_blanks: bool = False) -> np.ndarray:
        """Returns 0 or 1 for each row, by the run's rule. `skip_blanks` leaves blank rows out."""
        rule = self._coder.data.label
        texts = [text for text in self.texts(column, allow_blanks=skip_blanks) if text]
        positive_words = [str(value).lower() for value in rule.positive_values]
        if rule.threshold is not None and all(map(_NUMBER.fullmatch, texts)):
            return (np.array(texts, np.float64) >= rule.threshold).astype(np.int8)
        if positive_words and all(map(_is_ascii_word, (*positive_words, *texts))):
            return np.array([text.lower() in positive_words for text in texts], np.int8)
        if rule.threshold is None and not positive_words and _BINARY_LABELS.keys() >= set(texts):
            return np.array([_BINARY_LABELS[text] for text in texts], np.int8)
        raise NeedsReader

    def _can_hold(self, row_count: int) -> bool:
        return row_count <= MAX_ROWS

    def _is_too_long(self, cells: pa.Array | pa.ChunkedArray) -> bool:
        """Returns whether a cell might be over the reader's limit."""
        return cells.get_total_buffer_size() > MAX_FIELD_BYTES and cells.nbytes > MAX_FIELD_BYTES

    def _blank_column(self) -> Texts:
        return [None] * self.row_count

    def _spelled(self, column: str) -> Texts:
        return self._spell(column, self._columns[column])

    def _spell(self, column: str, cells: Cells) -> list[str | None]:
        """Returns some cells of a column in the run's spelling."""
        spelling = self._spelling.for_column(column)
        values = self._values(cells)
        is_constant = isinstance(values[0], str) and values.count(values[0]) == len(values)
        if is_constant:  # A request's context, such as its device, is repeated in each row.
            return [spelling.value(values[0])] * len(values)
        return spelling.values(as_texts(values))

    def _requests_differ_in_time(self, column: str, times: np.ndarray) -> bool:
        """Returns whether two rows with the same id in a column have different times."""
        rows = zip(self._values(self._columns[column]), times.tolist(), strict=True)
        distinct_pairs = {(request, time) for request, time in rows if request is not None}
        return len(distinct_pairs) > len({request for request, _ in distinct_pairs})

    def _parse_times(self, cells: Cells) -> np.ndarray:
        """Reads times that are typed, in ISO form, or in the log's seconds or milliseconds."""
        if not isinstance(cells, list) and _holds_times(cells):
            if cells.null_count:
                raise NeedsReader
            return _as_microseconds(cells.to_numpy())

        values = self._values(cells)
        stated_format = self._coder.data.time_format
        if not stated_format and all(map(_is_iso_time, values)):
            try:
                times = np.array([_parse_iso_as_utc(text) for text in values], "datetime64[us]")
            except ValueError:
                raise NeedsReader from None
            return _as_microseconds(times)

        log_format = self._coder.store.schema.time_format
        unit = stated_format or self._unit_near_present(values) or log_format
        low, high = _EPOCH_RANGES.get(unit, (0, 0))
        if not all(type(value) in (int, float) and low <= value < high for value in values):
            raise NeedsReader
        return np.rint(np.array(values, np.float64) * MICROSECONDS[unit]).astype(np.int64)

    def _unit_near_present(self, values: list) -> str:
        """Returns the unit in which observed numbers all lie within a year of the model's present.

        The reader refuses a lone 1801151030, which could be a date and a time written as digits.
        A service would then lose the events of some seconds, and not of others.
        """
        if not (self._coder.is_observing and all(type(value) in (int, float) for value in values)):
            return ""
        present = self._coder.known.schema.known_until
        for unit in _EPOCH_RANGES:
            if all(abs(value * MICROSECONDS[unit] - present) < YEAR for value in values):
                return unit
        return ""

    def _vectors(self, column: str) -> list:
        """Returns a column of vectors, which unlike other columns may hold float32.

        Elsewhere that type needs the reader, whose text for such a number has fewer digits.
        """
        cells = self._columns[column]
        if isinstance(cells, list):
            return cells
        holds_float32 = getattr(cells.type, "value_type", None) == pa.float32()
        if holds_float32 and pa.types.is_nested(cells.type):
            return cells.to_pylist()
        return self._values(cells, allow_lists=True)

    def _values(self, cells: Cells, allow_lists: bool = False) -> list:
        """Returns cells of texts, integers, booleans or doubles as Python values."""
        if isinstance(cells, list):
            return cells
        value_type = getattr(cells.type, "value_type", cells.type)  # of a list, or of categories
        is_plain = value_type in TEXT_TYPES or any(
            test(value_type) for test in _OTHER_PLAIN_TYPE_TESTS
        )
        has_unwanted_lists = pa.types.is_nested(cells.type) and not allow_lists
        if not is_plain or has_unwanted_lists or self._is_too_long(cells):
            raise NeedsReader
        return cells.to_pylist()


def _holds_times(cells: pa.Array | pa.ChunkedArray) -> bool:
    return pa.types.is_timestamp(cells.type) or pa.types.is_date32(cells.type)


def _is_iso_time(value: Any) -> bool:
    return isinstance(value, str) and _ISO_TIME.fullmatch(value) is not None


def _is_ascii_word(text: str) -> bool:
    return text.isalpha() and text.isascii()


def _parse_iso_as_utc(text: str) -> datetime:
    time = datetime.fromisoformat(text)
    return time.replace(tzinfo=None) - (time.utcoffset() or timedelta())


def _as_microseconds(times: np.ndarray) -> np.ndarray:
    """Converts NumPy times. Implausible years and fractions of a microsecond need the reader."""
    rounded = times.astype("datetime64[us]")
    is_plausible = rounded.min() >= _EARLIEST_TIME and rounded.max() <= _LATEST_TIME
    if not is_plausible or (rounded != times).any():
        raise NeedsReader
    return rounded.astype(np.int64)
