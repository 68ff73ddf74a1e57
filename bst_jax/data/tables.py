"""Opening a file as a table whose columns read as text."""

import csv
import glob
import gzip
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from bst_jax.data.sql import Connection, first_row, literal
from bst_jax.errors import UserError

SEPARATORS = ",\t;|"
HEADER_SEARCH_LINES = 50
LIST_JOINER = "\x1f"  # Between the values of a typed list, once it is text.


@dataclass(frozen=True)
class Source:
    """Files of one table, and what a layout knows of them beforehand."""

    paths: tuple[Path, ...]
    separator: str = ""
    names: tuple[str, ...] = ()  # for files without a header
    encoding: str = ""
    derived: dict[str, str] = field(default_factory=dict)  # name: SQL over {column} names


@dataclass(frozen=True)
class Table:
    label: str  # names the table in messages
    relation: str
    columns: tuple[tuple[str, str], ...]  # (name, SQL for its text; NULL where blank)

    def find(self, name: str, key: str) -> str | None:
        """SQL for a column, whatever its case and spacing. `key` is the config key that asks."""
        matches = [c for c in self.columns if c[0] == name] or [
            c for c in self.columns if plain_name(c[0]) == plain_name(name)
        ]
        if len(matches) > 1:
            raise UserError(
                f"{self.label}: the columns {' and '.join(repr(c[0]) for c in matches)} all match "
                f"{name!r}. Give the exact name in {key}, or rename one of them."
            )
        return matches[0][1] if matches else None

    def require(self, name: str, key: str) -> str:
        column = self.find(name, key)
        if column is None:
            names = ", ".join(repr(c[0][:40]) for c in self.columns[:30])
            raise UserError(f"{self.label} has no column {name!r}. Set {key} to one of: {names}.")
        return column


def plain_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name).casefold()


def open_table(db: Connection, source: Source, encoding: str, expected: Sequence[str]) -> Table:
    """Opens a source. The `expected` column names tell a header from the titles above it."""
    parts = [
        _open_parquet(db, path)
        if path.suffix.lower() in (".parquet", ".pq")
        else _open_text(path, source, source.encoding or encoding, expected)
        for path in source.paths
    ]
    table = parts[0] if len(parts) == 1 else _stack(parts)
    derived = [
        (name, re.sub(r"\{(\w+)\}", lambda m: table.require(m[1], "data.layout"), template))
        for name, template in source.derived.items()
    ]
    return Table(table.label, table.relation, (*table.columns, *derived))


def _stack(parts: list[Table]) -> Table:
    names = [name for name, _ in parts[0].columns]
    selects = [
        "SELECT "
        + ", ".join(f"{part.require(n, 'data.path')} AS c{i}" for i, n in enumerate(names))
        + f" FROM {part.relation}"
        for part in parts
    ]
    columns = tuple((name, f"c{i}") for i, name in enumerate(names))
    label = f"{parts[0].label} (and {len(parts) - 1} more)"
    return Table(label, f"({' UNION ALL '.join(selects)})", columns)


def _open_parquet(db: Connection, path: Path) -> Table:
    relation = f"read_parquet({literal(glob.escape(str(path)))}, hive_partitioning = false)"
    described = db.execute(f"DESCRIBE FROM {relation}").fetchall()
    columns = tuple((row[0], _as_text(f"c{i}", row[1])) for i, row in enumerate(described))
    aliases = ", ".join(f"c{i}" for i in range(len(columns)))
    return Table(str(path), f"{relation} AS file({aliases})", columns)


def _as_text(column: str, kind: str) -> str:
    if kind.endswith("]"):
        return f"array_to_string({column}, {literal(LIST_JOINER)})"
    if kind in ("FLOAT", "DOUBLE"):  # Data frames turn whole numbers with gaps into floats.
        return f"regexp_replace(nullif({column}, 'NaN')::VARCHAR, '\\.0$', '')"
    if kind == "BLOB":
        return _trimmed(f"decode({column})")
    return _trimmed(column) if kind == "VARCHAR" else f"{column}::VARCHAR"


def _trimmed(column: str) -> str:
    return f"nullif(trim({column}), '')"


def _open_text(path: Path, source: Source, encoding: str, expected: Sequence[str]) -> Table:
    if source.names:
        skip, separator, names, quote = 0, source.separator, list(source.names), ""
    else:
        skip, separator, names = _find_header(path, encoding, expected)
        quote = '"'
    types = ", ".join(f"c{i}: 'VARCHAR'" for i in range(len(names)))
    # The dialect is stated in full, since DuckDB's sniffer can skip or misread lines silently.
    relation = f"""read_csv({literal(glob.escape(str(path)))}, auto_detect = false,
        header = {not source.names}, skip = {skip}, delim = {literal(separator)},
        quote = '{quote}', escape = '{quote}', columns = {{{types}}},
        encoding = {literal(encoding)}, hive_partitioning = false, store_rejects = true)"""
    columns = tuple((name.strip(), _trimmed(f"c{i}")) for i, name in enumerate(names))
    return Table(str(path), relation, columns)


def _find_header(path: Path, encoding: str, expected: Sequence[str]) -> tuple[int, str, list[str]]:
    """(lines to skip, separator, names) of the first line that has the most expected names."""
    opener = gzip.open if path.suffix == ".gz" else open
    try:
        with opener(path, "rt", encoding=encoding) as file:
            lines = [line.lstrip("\ufeff") for line in itertools.islice(file, HEADER_SEARCH_LINES)]
    except (UnicodeError, LookupError) as error:
        raise UserError(_encoding_message(path, str(error))) from None
    candidates = [
        (number, separator, next(csv.reader([line[:100_000]], delimiter=separator)))
        for number, line in enumerate(lines)
        if line.strip()
        for separator in SEPARATORS
    ]
    if not candidates:
        raise UserError(f"{path} is empty. Give a file with a header and rows.")
    wanted = {plain_name(name) for name in expected}
    return max(candidates, key=lambda c: (len(wanted & set(map(plain_name, c[2]))), len(c[2])))


def refuse_unread_lines(db: Connection) -> None:
    """Raises if a read so far has skipped a line that holds anything."""
    if not first_row(db, "FROM duckdb_tables() WHERE table_name = 'reject_errors'"):
        return
    rejected = first_row(
        db,
        f"""
        SELECT file_path, line, csv_line, error_type, error_message
        FROM reject_errors JOIN reject_scans USING (scan_id, file_id)
        WHERE NOT regexp_full_match(csv_line, '[\\s\\x1a"{SEPARATORS}]*') ORDER BY line LIMIT 1""",
    )
    if not rejected:
        return
    path, line, text, kind, message = rejected
    if "ENCODING" in kind:
        raise UserError(_encoding_message(path, f"line {line}"))
    raise UserError(
        f"{path}, line {line}, cannot be read: {text.strip()[:80]!r} ({message.strip()}). "
        "Mend or remove the line; a value that holds the separator needs double quotes."
    )


def _encoding_message(path: Path, detail: str) -> str:
    return (
        f"{path} is not text in the stated encoding ({detail}). "
        "Set data.encoding to the file's own: utf-8, utf-16 or latin-1."
    )
