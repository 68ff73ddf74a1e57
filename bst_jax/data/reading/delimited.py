"""CSV and its kin. The dialect is stated in full, since DuckDB's sniffer can misread silently."""

import csv
import glob
import gzip
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from bst_jax.data.reading.sources import Source
from bst_jax.data.reading.sql import Connection, first_row, literal
from bst_jax.data.reading.tables import MAX_LINE_BYTES, Column, Table, plain_name, trimmed
from bst_jax.errors import UserError

SEPARATORS = ",\t;|"
HEADER_SEARCH_LINES = 50


def open_text(path: Path, encoding: str) -> IO[str]:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, "rt", encoding=encoding)  # type: ignore[return-value]


def first_lines(path: Path, label: str) -> list[str]:
    with path.open(encoding="utf-8-sig") as file:
        lines = [file.readline(MAX_LINE_BYTES) for _ in range(HEADER_SEARCH_LINES)]
    if max(map(len, lines)) >= MAX_LINE_BYTES:
        raise UserError(f"{label} has a line of over {MAX_LINE_BYTES:,} bytes, the limit.")
    return lines


def read_csv_sql(path: Path, columns: int, separator: str, quote: str, options: str) -> str:
    types = ", ".join(f"c{i}: 'VARCHAR'" for i in range(columns))
    return f"""read_csv({literal(glob.escape(str(path)))}, auto_detect = false, {options},
        delim = {literal(separator)}, quote = '{quote}', escape = '{quote}', columns = {{{types}}},
        max_line_size = {MAX_LINE_BYTES},
        buffer_size = {4 * MAX_LINE_BYTES}, hive_partitioning = false, store_rejects = true)"""


def open_delimited(
    db: Connection, path: Path, label: str, source: Source, expected: Sequence[str], quotes: str
) -> Table:
    skip, separator, names = 0, source.separator, list(source.names)
    if not names:
        skip, separator, names = _find_header(first_lines(path, label), source, expected)
    if not names:
        raise UserError(f"{label} is empty. Give a file with a header and rows.")
    # Publishers' files without commas use no quotes, and their titles hold stray ones.
    quote = "" if quotes == "none" or source.separator not in ("", ",") else '"'
    options = f"header = {not source.names}, skip = {skip}, null_padding = {source.short_lines}"
    columns = []
    for i, name in enumerate(names):
        text = trimmed(f"nullif(c{i}, '\\N')")  # How database dumps write a missing value.
        if source.typed_header:
            name, _, kind = name.partition(":")
            text = f"replace({text}, ' ', chr(31))" if kind.endswith("_seq") else text
        columns.append(Column(name.strip(), text, f"c{i}"))
    table = Table(label, read_csv_sql(path, len(names), separator, quote, options), tuple(columns))
    if quote and not quotes and separator != ",":
        _refuse_quoted_rows(db, table, separator)
    return table


def _refuse_quoted_rows(db: Connection, table: Table, separator: str) -> None:
    """In a file written without quoting, two stray quotes would make one field of many rows."""
    count = len(table.columns)
    spans = " OR ".join(
        f"contains(c{i}, chr(10)) AND len(split(c{i}, {literal(separator)})) >= {count}"
        for i in range(count)
    )
    if row := first_row(db, f"FROM {table.relation} WHERE {spans} LIMIT 1"):
        example = next(value for value in row if value and "\n" in value)
        raise UserError(
            f"{table.label} has a quoted field that seems to hold whole rows: {example[:80]!r}. "
            "Set data.quotes to none if its quotes are plain text, or to double if not."
        )


def _find_header(
    lines: list[str], source: Source, expected: Sequence[str]
) -> tuple[int, str, list[str]]:
    """(lines to skip, separator, names) of the first line that has the most expected names."""
    limit = csv.field_size_limit()
    candidates = [
        (
            number,
            separator,
            next(csv.reader([line[:limit]], delimiter=separator, skipinitialspace=True)),
        )
        for number, line in enumerate(lines)
        if line.strip()
        for separator in source.separator or SEPARATORS
    ]
    wanted = {plain_name(name) for name in expected}
    return max(
        candidates,
        key=lambda c: (len(wanted & set(map(plain_name, c[2]))), len(c[2])),
        default=(0, ",", []),
    )
