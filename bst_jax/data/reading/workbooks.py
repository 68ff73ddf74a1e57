"""Excel and OpenDocument workbooks."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetVisibleEnum

from bst_jax.data.reading.sources import Source
from bst_jax.data.reading.spelling import as_text
from bst_jax.data.reading.sql import Connection
from bst_jax.data.reading.tables import HEADER_SEARCH_LINES, Table, header_fit, stack
from bst_jax.data.reading.typed import open_parquet, write_parquet
from bst_jax.errors import UserError

_CHUNK_ROWS = 50_000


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

    def chunks(self) -> Iterator[pa.Table]:
        rows, width = (
            itertools.islice(self.cells.iter_rows(), self.first_row, None),
            len(self.names),
        )
        schema = pa.schema([(f"c{i}", pa.string()) for i in range(width)])
        yield schema.empty_table()
        while chunk := list(itertools.islice(rows, _CHUNK_ROWS)):
            yield pa.table([[_text(row[i]) for row in chunk] for i in range(width)], schema=schema)


def open_workbook(
    db: Connection,
    path: Path,
    source: Source,
    expected: Sequence[str],
    choice: SheetChoice,
    new_file: Callable[[str], Path],
) -> Table:
    """The stated sheets, or else the only one that can be the table."""
    try:
        with CalamineWorkbook.from_path(path) as book:
            named = [name for name in choice.stated if name in book.sheet_names]
            shown = [s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible]
            cells = [book.get_sheet_by_name(name) for name in named or shown]
    except CalamineError as error:
        raise UserError(f"Cannot read {path} as a workbook: {error}.") from None
    sheets = [_with_header(sheet, source, expected) for sheet in cells if sheet.height]
    if not sheets:
        raise UserError(f"{path} is empty. Give a workbook with a header and rows.")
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
            f"{path} has the sheets {', '.join(map(repr, shown))}. Name the one to read in "
            f"{choice.key}, or several with the same header to read them as one table."
        )
    parts = []
    for sheet in sheets:
        label = f"{path}/{sheet.cells.name}" if len(sheets) > 1 else str(path)
        table = open_parquet(db, write_parquet(new_file(label), sheet.chunks()), label)
        columns = (c._replace(name=n) for c, n in zip(table.columns, sheet.names, strict=True))
        parts.append(replace(table, columns=tuple(columns), kind="text"))
    return stack(parts)


def _with_header(sheet: CalamineSheet, source: Source, expected: Sequence[str]) -> _Sheet:
    expected, stated = [*expected, *source.stated_names], source.stated_names
    top = itertools.islice(sheet.iter_rows(), HEADER_SEARCH_LINES)
    rows = [[" ".join((_text(cell) or "").split()) for cell in row] for row in top]
    fits = [header_fit([name for name in row if name], expected) for row in rows]
    number = fits.index(max(fits))
    if fits[number][0] < 2 and len(stated) == sheet.width:
        return _Sheet(sheet, list(stated), 0, 0)
    return _Sheet(sheet, rows[number], number + 1, fits[number][0])


def _text(cell: object) -> str | None:
    return (cell or None) if isinstance(cell, str) else as_text(cell)
