"""Excel and OpenDocument workbooks."""

import itertools
import re
import zipfile
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetVisibleEnum

from bst_jax.core.errors import UserError
from bst_jax.data.reading.sources import Source
from bst_jax.data.reading.spelling import as_text, plain_name
from bst_jax.data.reading.sql import Connection
from bst_jax.data.reading.tables import HEADER_SEARCH_LINES, Column, Table, header_fit, stack
from bst_jax.data.reading.typed import open_parquet, write_parquet
from bst_jax.settings import DataSettings

_CHUNK_ROWS = 50_000
_DAYS_BEFORE_1904 = 1462  # in the usual count, from 1900


class SheetChoice(NamedTuple):
    key: str
    stated: Sequence[str]  # the sheets that this key names
    wanted: Sequence[str]  # columns that the table has
    unwanted: Sequence[str]  # columns that mark a sheet as another table

    def fit(self, names: Sequence[str]) -> int:
        return 2 * header_fit(names, self.wanted)[0] - header_fit(names, self.unwanted)[0]


@dataclass(frozen=True)
class _Sheet:
    cells: CalamineSheet
    names: list[str]
    first_row: int
    fit: int  # how many of the expected names it has

    def chunks(self, label: str, exact: Collection[str]) -> Iterator[pa.Table]:
        """The rows as text. No number in the `exact` columns may have lost digits."""
        rows, width = _rows(self.cells, self.first_row), len(self.names)
        schema = pa.schema([(f"c{i}", pa.string()) for i in range(width)])
        yield schema.empty_table()
        while chunk := list(itertools.islice(rows, _CHUNK_ROWS)):
            columns = [[row[i] for row in chunk] for i in range(width)]
            for name, cells in zip(self.names, columns, strict=True):
                if plain_name(name) in exact:
                    _refuse_rounded(cells, f"{label}, column {name!r},")
            yield pa.table([list(map(_text, cells)) for cells in columns], schema=schema)


def has_columns(path: Path, names: Sequence[str]) -> bool:
    sheets = (_with_header(cells, (), names) for cells in _load(path, str(path), ())[0])
    return any(sheet.fit == len(names) for sheet in sheets)


def open_workbook(
    db: Connection,
    path: Path,
    label: str,
    source: Source,
    expected: Sequence[str],
    choice: SheetChoice,
    data: DataSettings,
    new_file: Callable[[str], Path],
) -> Table:
    """The stated sheets, or else the only one that can be the table."""
    cells, named, shown = _load(path, label, choice.stated)
    sheets = [_with_header(sheet, source.stated_names, expected) for sheet in cells]
    if not sheets:
        raise UserError(f"{label} is empty. Give a workbook with a header and rows.")
    unclear = len(named) < len(choice.stated) and len(shown) > 1
    if not named:
        best = max(sheets, key=lambda sheet: choice.fit(sheet.names))
        # A sheet as wide as the table, and without its header, may go on with its rows.
        sheets = [
            sheet
            for sheet in sheets
            if choice.fit(sheet.names) == choice.fit(best.names)
            or (not sheet.fit and len(sheet.names) == len(best.names))
        ]
    if unclear or (len(sheets) > 1 and not named):
        raise UserError(
            f"{label} has the sheets {', '.join(map(repr, shown))}. Name the one to read in "
            f"{choice.key}, or several with the same header to read them as one table."
        )
    times = {plain_name(data.columns.timestamp), "timestamp"}
    exact = set(map(plain_name, expected)) - times
    from_1904 = times if data.time_format == "spreadsheet" and _counts_from_1904(path) else ()
    parts = []
    for sheet in sheets:
        own = f"{label}/{sheet.cells.name}" if len(sheets) > 1 else label
        table = open_parquet(db, write_parquet(new_file(own), sheet.chunks(own, exact)), own)
        columns = (
            Column(
                name, _from_1900(c.text) if plain_name(name) in from_1904 else c.text, c.original
            )
            for c, name in zip(table.columns, sheet.names, strict=True)
        )
        parts.append(replace(table, columns=tuple(columns), kind="text"))
    return stack(parts)


def _load(
    path: Path, label: str, stated: Sequence[str]
) -> tuple[list[CalamineSheet], list[str], list[str]]:
    """The cells of the stated or else the visible sheets, and the names of either kind."""
    try:
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
            named = [name for name in stated if name in book.sheet_names]
            shown = [s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible]
            cells = [book.get_sheet_by_name(name) for name in named or shown]
    except CalamineError as error:
        raise UserError(f"Cannot read {label} as a workbook: {error}.") from None
    return [sheet for sheet in cells if sheet.height], named, shown


def _rows(sheet: CalamineSheet, first: int = 0, across: bool = True) -> Iterator[list]:
    """The rows from `first` on, where each cell of a merged range has the range's value."""
    margin, starting = sheet.start[1] if sheet.start else 0, defaultdict(list)
    for (top, left), (bottom, right) in sheet.merged_cell_ranges or ():
        columns = range(left - margin, min((right if across else left) - margin + 1, sheet.width))
        if left >= margin and 0 < len(columns) < sheet.width:  # A whole row is a heading.
            starting[top].append((bottom, columns))
    merged: list[tuple[int, range, Any]] = []
    for number, row in itertools.islice(enumerate(sheet.iter_rows()), first, None):
        merged = [each for each in merged if each[0] >= number]
        merged += [(bottom, span, row[span.start]) for bottom, span in starting.get(number, ())]
        for _, span, value in merged:
            row[span.start : span.stop] = [value] * len(span)
        yield row


def _refuse_rounded(cells: list, place: str) -> None:
    """A cell holds a float, and Excel keeps 15 digits of it, so that a 16th is always 0."""
    long = {cell for cell in cells if isinstance(cell, float | int) and abs(cell) >= 1e15}
    if any(abs(n) >= 2**53 for n in long) or (len(long) >= 5 and not any(n % 10 for n in long)):
        raise UserError(
            f"{place} has numbers such as {max(long):.0f}. A workbook's numbers keep only 15 "
            "digits, so these may be rounded, and several ids may have become one. Export the "
            "table again from its source, as CSV or with this column as text."
        )


def _counts_from_1904(path: Path) -> bool:
    """The workbook's date system, which calamine applies only to cells formatted as dates."""
    if not zipfile.is_zipfile(path):
        return b"\x22\0\x02\0\x01\0\x0e\0" in path.read_bytes()  # The record Date1904 of .xls.
    with zipfile.ZipFile(path) as book:
        texts = (book.read(n) for n in ("xl/workbook.xml", "content.xml") if n in book.namelist())
        return any(re.search(rb"""date1904=["'][1t]|null-date [^>]*["']1904""", t) for t in texts)


def _from_1900(days: str) -> str:
    return f"coalesce((try_cast({days} AS DOUBLE) + {_DAYS_BEFORE_1904})::VARCHAR, {days})"


def _with_header(sheet: CalamineSheet, stated: Sequence[str], expected: Sequence[str]) -> _Sheet:
    expected = [*expected, *stated]
    top = itertools.islice(_rows(sheet, across=False), HEADER_SEARCH_LINES)
    rows = [[" ".join((_text(cell) or "").split()) for cell in row] for row in top]
    fits = [header_fit([name for name in row if name], expected) for row in rows]
    number = fits.index(max(fits))
    if fits[number][0] < 2 and len(stated) == sheet.width:
        return _Sheet(sheet, list(stated), 0, 0)
    return _Sheet(sheet, rows[number], number + 1, fits[number][0])


def _text(cell: object) -> str | None:
    return (cell or None) if isinstance(cell, str) else as_text(cell)
