"""This module opens CSV files and their kin, such as TSV, as a `Table` of text columns.

It works out the header, the separator and the quoting itself, and states them all to DuckDB, whose
own sniffer can misread a file silently. The file is a UTF-8 copy that `reader` has made.
"""

import csv
import glob
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from bst_jax.core.errors import UserError
from bst_jax.data.reading.sources import Source
from bst_jax.data.reading.sql import Connection, first_row, literal
from bst_jax.data.reading.tables import (
    HEADER_SEARCH_LINES,
    MAX_LINE_BYTES,
    Column,
    HeaderFit,
    Table,
    header_fit,
    trimmed,
)
from bst_jax.settings import DataSettings, FeatureSettings

SEPARATORS = ",\t;|"
# A file without a header may also have MovieLens's `::`, Hive's \x01, or spaces.
_HEADERLESS_SEPARATORS = (*SEPARATORS, "::", "\x01", " ")
_BACKSLASH = "\\"
_BLOCK_BYTES = 2**20


@dataclass(frozen=True)
class CsvScan:
    """A `CsvScan` holds all that DuckDB is told about a delimited file.

    Attributes:
        path: The file.
        column_count: The number of fields in a line. They are read as the texts `c0`, `c1`, ...
        separator: What stands between the fields.
        quote: The character that quotes a field, or '' if quotes are plain text.
        escape: The character that escapes a quote within a quoted field.
        has_header: Whether the first line after the skipped ones holds the names.
        skipped_lines: The number of lines above the header, such as titles.
        pads_short_lines: Whether a line may lack its last fields.
    """

    path: Path
    column_count: int
    separator: str
    quote: str = ""
    escape: str = ""
    has_header: bool = False
    skipped_lines: int = 0
    pads_short_lines: bool = False

    def sql(self, record_bad_lines: bool = True) -> str:
        """Returns the file as a relation. It skips bad lines, which `Reader.load` then refuses."""
        types = ", ".join(f"c{index}: 'VARCHAR'" for index in range(self.column_count))
        on_bad_lines = "store_rejects" if record_bad_lines else "ignore_errors"
        return f"""read_csv(
            {literal(glob.escape(str(self.path)))}, auto_detect = false, {on_bad_lines} = true,
            header = {self.has_header}, skip = {self.skipped_lines},
            null_padding = {self.pads_short_lines}, delim = {literal(self.separator)},
            quote = '{self.quote}', escape = '{self.escape}', columns = {{{types}}},
            max_line_size = {MAX_LINE_BYTES}, buffer_size = {4 * MAX_LINE_BYTES},
            hive_partitioning = false)"""


class _Header(NamedTuple):
    """A `_Header` has a file's column names and its separator."""

    names: list[str]
    separator: str
    line_index: int | None  # where the names stand in the file, or None if they do not


def first_lines(path: Path, label: str) -> list[str]:
    """Returns the lines among which a header is sought, and refuses one that is too long."""
    with path.open(encoding="utf-8-sig") as file:
        lines = [file.readline(MAX_LINE_BYTES) for _ in range(HEADER_SEARCH_LINES)]
    if max(map(len, lines)) >= MAX_LINE_BYTES:
        raise UserError(f"{label} has a line of over {MAX_LINE_BYTES:,} bytes, the limit.")
    return lines


def open_delimited(
    db: Connection,
    path: Path,
    label: str,
    source: Source,
    expected: Sequence[str],
    data: DataSettings,
) -> Table:
    """Opens one delimited file.

    Args:
        db: The database.
        path: The file, in UTF-8.
        label: What messages call it.
        source: What its layout, or the user, has said about its separator and its columns.
        expected: Column names that it may have, by which its header is recognised.
        data: The settings.
    """
    header = _find_header(path, label, source, expected)
    if not header.names:
        raise UserError(f"{label} is empty. Give a file with a header and rows.")

    # Publishers' files without commas use no quotes, and their titles hold stray ones.
    is_published = source.separator or source.typed_header
    has_plain_quotes = data.quotes == "none" or (is_published and header.separator != ",")
    quote = "" if has_plain_quotes else '"'
    scan = CsvScan(
        path,
        column_count=len(header.names),
        separator=header.separator,
        quote=quote,
        escape=quote,
        has_header=header.line_index is not None,
        skipped_lines=header.line_index or 0,
        pads_short_lines=source.short_lines,
    )
    is_quoting_guessed = quote and not data.quotes
    if is_quoting_guessed:
        scan = _with_best_escape(db, scan)

    columns = [_column(index, name, scan, source, data) for index, name in enumerate(header.names)]
    table = Table(label, scan.sql(), tuple(columns))
    if is_quoting_guessed and header.separator != ",":
        _refuse_quoted_rows(db, table, header.separator)
    return table


def _find_header(path: Path, label: str, source: Source, expected: Sequence[str]) -> _Header:
    """Returns the names that the layout gives, or else the file's, or else those the user gives."""
    if source.names:
        return _Header(list(source.names), source.separator, None)
    lines = first_lines(path, label)
    expected = [*expected, *source.stated_names]
    header = _best_header_line(lines, source, expected)
    # A file may have a header even though the user has named its columns. Two names show that.
    is_convincing = header_fit(header.names, expected).expected_names >= 2
    if header.names and source.stated_names and not is_convincing:
        names = list(source.stated_names)
        return _Header(names, _find_separator(lines, len(names), label), None)
    return header


def _best_header_line(lines: list[str], source: Source, expected: Sequence[str]) -> _Header:
    """Returns the line and separator with the most expected names, and then the most names."""
    candidates = [
        _Header(_split_line(line, separator), separator, index)
        for index, line in enumerate(lines)
        if line.strip()
        for separator in source.separator or SEPARATORS
    ]

    def fit(header: _Header) -> HeaderFit:
        names = header.names
        if source.typed_header:
            names = [name.partition(":")[0] for name in names]
        return header_fit(names, expected)

    return max(candidates, key=fit, default=_Header([], ",", 0))


def _find_separator(lines: list[str], column_count: int, label: str) -> str:
    """Returns the separator that splits the first line of a headerless file into so many fields."""
    line = next(line for line in lines if line.strip())
    for separator in _HEADERLESS_SEPARATORS:
        if len(_split_line(line, separator)) == column_count:
            return separator
    raise UserError(
        f"{label} starts with {line.strip()[:80]!r}, but the config names {column_count} columns "
        "for it. Give a name for each field, in data.column_names or its like for a side table."
    )


def _split_line(line: str, separator: str) -> list[str]:
    """Returns the fields of one line."""
    if len(separator) > 1:  # The `csv` module only takes a single character.
        return line.split(separator)
    line = line[: csv.field_size_limit()]
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True))


def _with_best_escape(db: Connection, scan: CsvScan) -> CsvScan:
    """Makes the backslash the escape for quotes, if more rows can be read so than with `""`."""
    if not _has_backslash_quote(scan.path):
        return scan

    def readable_rows(candidate: CsvScan) -> int:
        return first_row(db, f"SELECT count(*) FROM {candidate.sql(record_bad_lines=False)}")[0]

    return max(scan, replace(scan, escape=_BACKSLASH), key=readable_rows)


def _has_backslash_quote(path: Path) -> bool:
    """Says whether a backslash stands before a quote anywhere in the file."""
    with path.open("rb") as file:
        # Each block is extended to the end of its line, so that it cannot split the pair.
        while block := file.read(_BLOCK_BYTES) + file.readline():
            if b'\\"' in block:
                return True
    return False


def _column(index: int, name: str, scan: CsvScan, source: Source, data: DataSettings) -> Column:
    """Returns the column with this index, whose field in the header is `name`."""
    cell = f"c{index}"
    # Database dumps write `\N` for a missing value.
    if scan.escape == _BACKSLASH:
        # DuckDB takes the escapes out of quoted fields alone.
        cell = f"""replace({cell}, '\\"', '"')"""
        text = trimmed(f"nullif({cell}, '\\N')")
    else:
        text = f"CASE WHEN {cell} != '\\N' THEN {trimmed(cell)} END"
    if source.typed_header:  # RecBole writes `name:type`, and its lists' types end in `_seq`.
        name, _, column_type = name.partition(":")
        if column_type.endswith("_seq"):
            text = _recbole_list_sql(text, data)
    return Column(name.strip(), text, cell)


def _recbole_list_sql(text: str, data: DataSettings) -> str:
    """Returns SQL that rewrites one of RecBole's lists in a form that `Spelling.list_sql` reads.

    Its values are quoted, or else lie between spaces, unless the config names another separator.
    """
    separator = data.features.list_separator
    if separator == FeatureSettings.list_separator:
        separator = " "
    return f"""CASE WHEN {text}[1] IN ('''', '"') THEN '[' || {text} || ']'
        ELSE replace({text}, {literal(separator)}, chr(31)) END"""


def _refuse_quoted_rows(db: Connection, table: Table, separator: str) -> None:
    """Refuses a quoted field that has a line break, and as many separators as a whole row.

    In a file that was written without quoting, two stray quotes make one field of many rows.
    """
    count = len(table.columns)
    holds_rows = " OR ".join(
        f"contains(c{index}, chr(10)) AND len(split(c{index}, {literal(separator)})) >= {count}"
        for index in range(count)
    )
    if row := first_row(db, f"FROM {table.relation} WHERE {holds_rows} LIMIT 1"):
        example = next(value for value in row if value and "\n" in value)
        raise UserError(
            f"{table.label} has a quoted field that seems to hold whole rows: {example[:80]!r}. "
            "Set data.quotes to none if its quotes are plain text, or to double if not."
        )
