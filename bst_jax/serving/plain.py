"""Reading a small table of plain values without a database, as a live request needs.

It takes only what it is sure to read as `Reader` does. Anything else, and every fault, raises
`Unusual`, and is then left to the reader.
"""

import re
from dataclasses import replace
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from bst_jax.data.features import Feature
from bst_jax.data.reading.spelling import as_texts
from bst_jax.data.reading.tables import MAX_FIELD_BYTES, Column, Table
from bst_jax.data.reading.times import MICROSECONDS
from bst_jax.data.reading.typed import as_arrow
from bst_jax.data.store.coding import Texts
from bst_jax.serving.coder import Coder
from bst_jax.serving.given_positions import position_cells
from bst_jax.serving.request_ids import reads_request_ids

MOST_ROWS = 10_000
STANDARD_NAMES = {"user": "user_id", "item": "item_id", "timestamp": "timestamp"}
_ISO = re.compile(
    r"[12]\d{3}-\d\d-\d\d[ T]\d\d:\d\d:\d\d(\.\d{1,6})?(Z|[-+](0\d|1[0-4]):[0-5]\d)?", re.ASCII
)
_EPOCH_RANGES = {"s": (0, 1e10), "ms": (1e12, 1e13)}  # in which no other reading is likely
_TRUTH = {"0": 0, "1": 1, "false": 0, "true": 1}
_FLAT = (pa.types.is_integer, pa.types.is_boolean, pa.types.is_null, pa.types.is_float64)
_TEXT = (pa.string(), pa.large_string(), pa.string_view())


class Unusual(Exception):
    pass


def with_usual_names(table: Table, coder: Coder) -> Table:
    """Where a table lacks a stated column, the log's name for it or the standard one will do."""
    for role, stated in vars(coder.data.columns).items():
        key, others = (
            f"data.columns.{role}",
            (coder.batcher.data.columns[role], STANDARD_NAMES.get(role)),
        )
        for other in (name for name in others if name and name != stated and isinstance(name, str)):
            if stated and not table.find(stated, key) and (text := table.find(other, key)):
                table = replace(table, columns=(*table.columns, Column(stated, text)))
    return table


class PlainTable:
    def __init__(self, coder: Coder, given: Any, name: str) -> None:
        if isinstance(given, str | Path):
            raise Unusual
        self._coder, self._spelling, self._arrow = coder, coder.spelling, as_arrow(given, name)
        self.rows, names = self._arrow.num_rows, self._arrow.column_names
        if not 0 < self.rows <= MOST_ROWS or len({*names}) < len(names):
            raise Unusual
        columns = tuple(Column(own, own) for own in names if own)
        self.table = with_usual_names(Table(f"The table given as `{name}`", "", columns), coder)

    def column(self, role: str) -> str | None:
        return self.table.find(self._coder.data.columns[role], f"data.columns.{role}")

    def filled_in(self, rows: np.ndarray) -> Table:
        """The table without the columns that are empty in all the rows of this mask."""
        chosen = self._arrow.filter(rows)
        columns = (c for c in self.table.columns if chosen[c.text].null_count < len(chosen))
        return replace(self.table, columns=tuple(columns))

    def items(self) -> Texts:
        """The items' ids. If the run's log had lists, a cell that may be one needs the reader."""
        texts = self.texts(self.column("item"), complete=True)
        conventions = self._coder.store.schema.conventions
        if separator := conventions.item_separator:
            may_be_list = any(separator in text or text[0] in "[({" for text in map(str, texts))
            if may_be_list or conventions.marked_items or self.column("shown_items"):
                raise Unusual
        return texts

    def texts(self, column: str | None, complete: bool = False) -> Texts:
        if column is None:
            raise Unusual
        texts = self._spelling.of_column(column).values(as_texts(self._values(column)))
        if complete and None in texts:
            raise Unusual
        return texts

    def features(self, features: list[Feature], need_context: bool) -> dict[str, Texts]:
        """Those that the table has, by field."""
        found: dict[str, Texts] = {}
        for feature in features:
            column = self.table.find(feature.column, feature.key)
            if column and feature.kind == "vector":
                spelling = self._spelling.of_column(column)
                found[feature.field] = [spelling.value(x) for x in self._vectors(column)]
            elif column and feature.kind == "multi":
                spelling = self._spelling.of_column(column)
                found[feature.field] = [spelling.list_text(x) for x in self._values(column, True)]
            elif column or (need_context and self._coder.requires(feature)):
                found[feature.field] = self.texts(column)
        return found

    def positions(self) -> Texts:
        """Each row's display position, or None."""
        column = position_cells(self.table, self._coder.store.schema, self._coder.data)
        return self.texts(column) if column else [None] * self.rows

    def request_ids(self) -> Texts:
        """Each row's id, or None. A run that has no use for them gets none."""
        column = self.column("request") if reads_request_ids(self._coder.store) else None
        return self.texts(column) if column else [None] * self.rows

    def times(self) -> np.ndarray:
        """Microseconds. The reader gives a request's rows one time, if they have several."""
        times = self._own_times()
        if self._coder.store.schema.has_requests and (column := self.column("request")):
            ids = self._values(column)
            timed = {
                (own, time)
                for own, time in zip(ids, times.tolist(), strict=True)
                if own is not None
            }
            if len(timed) > len({own for own, _ in timed}):
                raise Unusual
        return times

    def _own_times(self) -> np.ndarray:
        name, stated = self.column("timestamp"), self._coder.data.time_format
        if name is None or (column := self._arrow[name]).null_count:
            raise Unusual
        if pa.types.is_timestamp(column.type) or pa.types.is_date32(column.type):
            return _microseconds(column.to_numpy())
        values, unit = self._values(name), stated or self._coder.store.schema.time_format
        if column.type in _TEXT and not stated and all(map(_ISO.fullmatch, values)):
            try:
                return _microseconds(np.array([*map(_in_utc, values)], "datetime64[us]"))
            except ValueError:
                raise Unusual from None
        low, high = _EPOCH_RANGES.get(unit, (0, 0))
        if not all(type(x) in (int, float) and low <= x < high for x in values):
            raise Unusual
        return np.rint(np.array(values, np.float64) * MICROSECONDS[unit]).astype(np.int64)

    def labels(self, column: str | None, skip_blanks: bool = False) -> np.ndarray:
        rule, texts = self._coder.data.label, [t for t in self.texts(column, not skip_blanks) if t]
        numbers = all(re.fullmatch(r"-?\d+(\.\d+)?", text, re.ASCII) for text in texts)
        wanted = [str(value).lower() for value in rule.positive_values]
        if rule.threshold is not None and numbers:
            return (np.array(texts, np.float64) >= rule.threshold).astype(np.int8)
        if wanted and all(word.isalpha() and word.isascii() for word in (*wanted, *texts)):
            return np.array([text.lower() in wanted for text in texts], np.int8)
        if rule.threshold is None and not wanted and _TRUTH.keys() >= {*texts}:
            return np.array([_TRUTH[text] for text in texts], np.int8)
        raise Unusual

    def _vectors(self, name: str) -> list:
        """Elsewhere a float32 is left to the reader, which spells it with fewer digits."""
        column = self._arrow[name]
        single = getattr(column.type, "value_type", None) == pa.float32()
        return (
            column.to_pylist()
            if single and pa.types.is_nested(column.type)
            else self._values(name, True)
        )

    def _values(self, name: str, lists: bool = False) -> list:
        column = self._arrow[name]
        kind = getattr(column.type, "value_type", column.type)  # of a list, or of categories
        nested = pa.types.is_nested(column.type)
        plain = kind in _TEXT or any(test(kind) for test in _FLAT)
        if not plain or nested > lists or column.nbytes > MAX_FIELD_BYTES:
            raise Unusual
        return column.to_pylist()


def _in_utc(text: str) -> datetime:
    time = datetime.fromisoformat(text)
    return time.replace(tzinfo=None) - (time.utcoffset() or timedelta())


def _microseconds(times: np.ndarray) -> np.ndarray:
    whole = times.astype("datetime64[us]")
    usual = whole.min() >= np.datetime64("1900") and whole.max() <= np.datetime64("3000")
    if not usual or (whole != times).any():
        raise Unusual
    return whole.astype(np.int64)
