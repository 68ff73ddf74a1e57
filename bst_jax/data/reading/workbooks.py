"""This module opens Excel and OpenDocument workbooks as a `Table` of text columns.

A workbook is made for people, so it needs more care than a CSV file. It may have several sheets,
titles above the header, merged cells, ids that were rounded, and dates that count from 1904.
The `calamine` library reads the cells, and they reach DuckDB as a Parquet file.
"""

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

_ROWS_PER_CHUNK = 50_000
_DAYS_BEFORE_1904 = 1462  # in the usual count of days, which starts in 1900
# These mark a workbook that counts from 1904: a record of .xls, and the XML of the other formats.
_XLS_1904_RECORD = b"\x22\0\x02\0\x01\0\x0e\0"
_XML_1904_SETTING = rb"""date1904=["'][1t]|null-date [^>]*["']1904"""


class SheetChoice(NamedTuple):
    """A `SheetChoice` says how to pick the sheets that hold one table, such as the users.

    Attributes:
        key: The config key in which the user can name them.
        stated: The sheets that this key names.
        wanted: Columns that the table has.
        unwanted: Columns that mark a sheet as another table.
    """

    key: str
    stated: Sequence[str]
    wanted: Sequence[str]
    unwanted: Sequence[str]

    def score(self, names: Sequence[str]) -> int:
        """Rates a sheet with this header as the table. A higher score is better."""
        wanted = header_fit(names, self.wanted).expected_names
        unwanted = header_fit(names, self.unwanted).expected_names
        return 2 * wanted - unwanted


class _Workbook(NamedTuple):
    """A `_Workbook` holds the sheets that were loaded from a file."""

    sheets: list[CalamineSheet]  # the stated sheets, or else the visible ones, without empty ones
    stated_names: list[str]  # those of the stated sheets that the file has
    visible_names: list[str]


class _MergedRange(NamedTuple):
    """A `_MergedRange` is a block of cells that all show the value of its first cell."""

    last_row: int
    columns: range


@dataclass(frozen=True)
class _Sheet:
    """A `_Sheet` is a sheet whose header has been found.

    Attributes:
        cells: Its cells.
        names: The names of its columns.
        first_row: The index of the first row below the header.
        expected_names: How many of the expected column names the header has.
    """

    cells: CalamineSheet
    names: list[str]
    first_row: int
    expected_names: int

    def chunks(self, label: str, exact_columns: Collection[str]) -> Iterator[pa.Table]:
        """Yields the rows as tables of text. It refuses rounded numbers in the `exact_columns`."""
        width = len(self.names)
        schema = pa.schema([(f"c{index}", pa.string()) for index in range(width)])
        yield schema.empty_table()  # A sheet without rows still has its columns.
        rows = _rows(self.cells, self.first_row)
        while chunk := list(itertools.islice(rows, _ROWS_PER_CHUNK)):
            columns = []
            for index, name in enumerate(self.names):
                cells = [row[index] for row in chunk]
                if plain_name(name) in exact_columns:
                    _refuse_rounded_numbers(cells, label, name)
                columns.append(list(map(_cell_text, cells)))
            yield pa.table(columns, schema=schema)


def has_columns(path: Path, names: Sequence[str]) -> bool:
    """Says whether any visible sheet of the workbook has all these columns."""
    sheets = _load_workbook(path, str(path), stated=()).sheets
    return any(_find_header(sheet, (), names).expected_names == len(names) for sheet in sheets)


def open_workbook(
    db: Connection,
    path: Path,
    label: str,
    source: Source,
    expected: Sequence[str],
    choice: SheetChoice,
    data: DataSettings,
    new_scratch_path: Callable[[str], Path],
) -> Table:
    """Opens the sheets that the user has named, or else the only one that can be the table.

    Args:
        db: The database.
        path: The workbook.
        label: What messages call it.
        source: Its source, with any column names that the user has given.
        expected: Column names that the table may have, by which its header is recognised.
        choice: How to pick the sheets.
        data: The settings.
        new_scratch_path: Given a label, it returns the path for a temporary file.
    """
    workbook = _load_workbook(path, label, choice.stated)
    sheets = [_find_header(sheet, source.stated_names, expected) for sheet in workbook.sheets]
    if not sheets:
        raise UserError(f"{label} is empty. Give a workbook with a header and rows.")
    sheets = _choose_sheets(sheets, workbook, choice, label)

    time_columns = {plain_name(data.columns.timestamp), "timestamp"}
    # Rounding merges ids, but does no harm to a time.
    exact_columns = {plain_name(name) for name in expected} - time_columns
    counts_from_1904 = data.time_format == "spreadsheet" and _counts_days_from_1904(path)
    parts = []
    for sheet in sheets:
        sheet_label = f"{label}/{sheet.cells.name}" if len(sheets) > 1 else label
        copy = new_scratch_path(sheet_label)
        write_parquet(copy, sheet.chunks(sheet_label, exact_columns))
        table = open_parquet(db, copy, sheet_label)
        columns = []
        for column, name in zip(table.columns, sheet.names, strict=True):
            text = column.text
            if counts_from_1904 and plain_name(name) in time_columns:
                text = _days_from_1900_sql(text)
            columns.append(Column(name, text, column.original))
        parts.append(replace(table, columns=tuple(columns), kind="text"))
    return stack(parts)


def _load_workbook(path: Path, label: str, stated: Sequence[str]) -> _Workbook:
    """Loads the `stated` sheets or, if the file has none of them, all its visible sheets."""
    try:
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
            stated_names = [name for name in stated if name in book.sheet_names]
            visible_names = [
                sheet.name
                for sheet in book.sheets_metadata
                if sheet.visible == SheetVisibleEnum.Visible
            ]
            sheets = [book.get_sheet_by_name(name) for name in stated_names or visible_names]
    except CalamineError as error:
        raise UserError(f"Cannot read {label} as a workbook: {error}.") from None
    return _Workbook([sheet for sheet in sheets if sheet.height], stated_names, visible_names)


def _choose_sheets(
    sheets: list[_Sheet], workbook: _Workbook, choice: SheetChoice, label: str
) -> list[_Sheet]:
    """Returns the sheets that make up the table, and refuses a workbook where that is unclear."""
    lacks_stated_sheet = len(workbook.stated_names) < len(choice.stated)
    is_unclear = lacks_stated_sheet and len(workbook.visible_names) > 1
    if not workbook.stated_names:
        best = max(sheets, key=lambda sheet: choice.score(sheet.names))
        # A sheet as wide as the best one, and without its header, may hold the rest of its rows.
        sheets = [
            sheet
            for sheet in sheets
            if choice.score(sheet.names) == choice.score(best.names)
            or (not sheet.expected_names and len(sheet.names) == len(best.names))
        ]
        is_unclear = is_unclear or len(sheets) > 1
    if is_unclear:
        raise UserError(
            f"{label} has the sheets {', '.join(map(repr, workbook.visible_names))}. Name the one "
            f"to read in {choice.key}, or several with the same header to read them as one table."
        )
    return sheets


def _find_header(
    sheet: CalamineSheet, stated_names: Sequence[str], expected: Sequence[str]
) -> _Sheet:
    """Takes the row with the most expected names as the header.

    If that has fewer than two, and the user has stated a name for each column, there is no header.
    """
    expected = [*expected, *stated_names]
    # A title that is merged across the columns must not look like a row of many names.
    top_rows = itertools.islice(_rows(sheet, fill_across=False), HEADER_SEARCH_LINES)
    candidates = [list(map(_header_text, row)) for row in top_rows]
    fits = [header_fit(list(filter(None, names)), expected) for names in candidates]
    best_fit = max(fits)
    if best_fit.expected_names < 2 and len(stated_names) == sheet.width:
        return _Sheet(sheet, list(stated_names), first_row=0, expected_names=0)
    index = fits.index(best_fit)
    return _Sheet(sheet, candidates[index], index + 1, best_fit.expected_names)


def _rows(sheet: CalamineSheet, first_row: int = 0, fill_across: bool = True) -> Iterator[list]:
    """Yields the rows from `first_row` on, where each cell of a merged range has the range's value.

    Without `fill_across`, only a range's first column is filled.
    """
    ranges_by_first_row = _merged_ranges(sheet, fill_across)
    open_ranges: list[tuple[_MergedRange, Any]] = []
    for index, row in itertools.islice(enumerate(sheet.iter_rows()), first_row, None):
        open_ranges = [(merged, value) for merged, value in open_ranges if merged.last_row >= index]
        for merged in ranges_by_first_row.get(index, ()):
            open_ranges.append((merged, row[merged.columns.start]))
        for merged, value in open_ranges:
            row[merged.columns.start : merged.columns.stop] = [value] * len(merged.columns)
        yield row


def _merged_ranges(sheet: CalamineSheet, fill_across: bool) -> dict[int, list[_MergedRange]]:
    """Returns the sheet's merged ranges by first row. Columns count as in `iter_rows`."""
    # The rows that calamine gives leave out any empty columns on the left.
    margin = sheet.start[1] if sheet.start else 0
    ranges = defaultdict(list)
    for (top, left), (bottom, right) in sheet.merged_cell_ranges or ():
        last_column = right if fill_across else left
        columns = range(left - margin, min(last_column - margin + 1, sheet.width))
        if left >= margin and 0 < len(columns) < sheet.width:  # A whole row is a heading.
            ranges[top].append(_MergedRange(bottom, columns))
    return ranges


def _refuse_rounded_numbers(cells: list, label: str, column: str) -> None:
    """Refuses long numbers that seem to have lost digits.

    A cell holds a float, which is exact only below 2**53. And Excel keeps 15 digits of it, so that
    a 16th digit is always 0.
    """
    long_numbers = {cell for cell in cells if isinstance(cell, float | int) and abs(cell) >= 1e15}
    exceed_floats = any(abs(number) >= 2**53 for number in long_numbers)
    all_end_in_zero = len(long_numbers) >= 5 and all(number % 10 == 0 for number in long_numbers)
    if exceed_floats or all_end_in_zero:
        raise UserError(
            f"{label}, column {column!r}, has numbers such as {max(long_numbers):.0f}. A "
            "workbook's numbers keep only 15 digits, so these may be rounded, and several ids may "
            "have become one. Export the table again from its source, as CSV or with this column "
            "as text."
        )


def _counts_days_from_1904(path: Path) -> bool:
    """Says whether the workbook's dates count from 1904.

    calamine allows for that only in cells that are formatted as dates, and not in plain numbers.
    """
    if not zipfile.is_zipfile(path):
        return _XLS_1904_RECORD in path.read_bytes()
    with zipfile.ZipFile(path) as book:
        names = [name for name in ("xl/workbook.xml", "content.xml") if name in book.namelist()]
        return any(re.search(_XML_1904_SETTING, book.read(name)) for name in names)


def _days_from_1900_sql(days: str) -> str:
    """Returns SQL that converts a count of days from 1904 to one from 1900. Other texts stay."""
    return f"coalesce((try_cast({days} AS DOUBLE) + {_DAYS_BEFORE_1904})::VARCHAR, {days})"


def _cell_text(cell: object) -> str | None:
    """Returns a cell as text, or None if it is empty. A text keeps its spaces."""
    if isinstance(cell, str):
        return cell or None
    return as_text(cell)


def _header_text(cell: object) -> str:
    """Returns a cell as a column's name, in which line breaks and runs of spaces are one space."""
    return " ".join((_cell_text(cell) or "").split())
