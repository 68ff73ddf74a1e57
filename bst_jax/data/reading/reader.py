"""Opening a source of any format, and loading from it with every skipped line accounted for."""

import logging
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import duckdb
import pyarrow as pa

from bst_jax.core.errors import UserError
from bst_jax.core.files import writing
from bst_jax.data.reading import formats, sql
from bst_jax.data.reading.delimited import SEPARATORS, open_delimited
from bst_jax.data.reading.json_lines import open_json_lines
from bst_jax.data.reading.sources import DERIVED_PART, Source, source_under
from bst_jax.data.reading.spelling import Spelling, plain_name
from bst_jax.data.reading.tables import MAX_COLUMNS, MAX_FIELD_BYTES, Column, Table, stack
from bst_jax.data.reading.typed import ARROW_READERS, open_parquet, write_parquet
from bst_jax.data.reading.workbooks import SheetChoice, has_columns, open_workbook
from bst_jax.settings import DataSettings

logger = logging.getLogger(__name__)
_FILE_ERRORS = (duckdb.InvalidInputException, duckdb.IOException, duckdb.ConversionException)


class Reader:
    def __init__(self, db: sql.Connection, scratch: Path, data: DataSettings) -> None:
        self.db, self.scratch = db, scratch
        self._data, self._encoding = data, data.encoding
        self._labels: dict[str, str] = {}  # the user's file, by the path that DuckDB reads

    def open(self, source: Source, expected: Sequence[str] = (), role: str = "events") -> Table:
        """Opens a source as a table. The `expected` names tell its header from titles above it."""
        expected = [*expected, *re.findall(DERIVED_PART, str(source.derived))]
        if source.decode:
            table = self._open_arrow(source.decode(), source.label())
        elif parts := self._open_files(source, expected, role):
            table = stack(parts)
        else:
            raise UserError(f"{source.label()} holds no data file, such as CSV or Parquet.")
        if len(table.columns) > MAX_COLUMNS:
            raise UserError(f"{table.label} has over {MAX_COLUMNS:,} columns, the limit.")
        table = table.spelled(Spelling.of(self._data))
        return replace(table, columns=(*table.columns, *_derived_columns(table, source)))

    def load(self, name: str, table: Table, select: dict[str, str]) -> None:
        """Makes the table `name` of these columns, in the file's order."""
        columns = ", ".join(f"{text} AS {alias}" for alias, text in select.items())
        self.db.execute(f"CREATE TABLE {name} AS SELECT {columns} FROM {table.relation}")
        self._refuse_unread_lines()
        described = self.db.execute(f"DESCRIBE {name}").fetchall()
        texts = [row[0] for row in described if row[1] == "VARCHAR" and "original" not in row[0]]
        too_long = " OR ".join(f"strlen({text}) > {MAX_FIELD_BYTES}" for text in texts)
        if texts and sql.first_row(self.db, f"SELECT 1 FROM {name} WHERE {too_long} LIMIT 1"):
            raise UserError(
                f"{table.label} has a field of over {MAX_FIELD_BYTES:,} bytes, the limit."
            )

    def _open_files(self, source: Source, expected: Sequence[str], role: str) -> list[Table]:
        """A table for each file, and for each member of an archive."""
        kinds = {path: formats.format_of(path) for path in source.paths}
        opened: dict[Path, list[Table]] = {}
        for path in sorted(kinds, key=lambda path: kinds[path] == "workbook"):
            if kinds[path] == "workbook" and self._is_notes(path, opened, kinds, role):
                logger.info("Left out %s, which lacks the table's columns.", self._label(path))
                continue
            if kinds[path] not in (None, "text", "json") and formats.is_packed(path):
                opened[path] = self._open_members(path, source, expected, role)
            else:
                opened[path] = [self._open_file(path, kinds[path], source, expected, role)]
        constants = dict(zip(source.paths, source.constants, strict=False))
        return [
            _with_constants(table, constants.get(path, {}))
            for path in source.paths
            for table in opened.get(path, ())
        ]

    def _is_notes(
        self, workbook: Path, opened: dict[Path, list[Table]], kinds: dict, role: str
    ) -> bool:
        """Beside other data files, a workbook without their key columns is someone's notes."""
        others = [t for path, tables in opened.items() if kinds[path] != "workbook" for t in tables]
        keys = _sheet_choice(self._data, role).wanted
        needed = [key for key in keys if others and others[0].column(key, "data.columns")]
        return bool(needed) and not has_columns(workbook, needed)

    def _open_members(
        self, path: Path, source: Source, expected: Sequence[str], role: str
    ) -> list[Table]:
        folder = self._new_file(self._label(path))
        try:
            formats.unpack(path, folder)
            found = source_under(folder, [folder])
            inner = replace(source, paths=found.paths, constants=found.constants)
            tables = self._open_files(inner, expected, role)
        except UserError as error:
            raise UserError(str(error).replace(str(folder), self._label(path))) from None
        lacking = stack(tables).gaps if tables else {}
        for name, label in lacking.items():
            if plain_name(name) in map(plain_name, expected):
                raise UserError(
                    f"{label} has no column {name!r}, unlike other files in the archive. Unpack "
                    "it, and give each table's files on their own."
                )
        return tables

    def _open_file(
        self, path: Path, kind: str | None, source: Source, expected: Sequence[str], role: str
    ) -> Table:
        label = source.name or self._label(path)
        if kind in formats.UNREAD:
            raise UserError(f"{label} {formats.UNREAD[kind]}")
        try:
            if kind == "workbook":
                sheets = _sheet_choice(self._data, role)
                return open_workbook(
                    self.db, path, label, source, expected, sheets, self._data, self._new_file
                )
            if kind == "parquet":
                return open_parquet(self.db, path, label)
            if kind in ARROW_READERS:
                with formats.open_bytes(path) as file:
                    return self._open_arrow([ARROW_READERS[kind](file)], label)
            copy = self._as_utf8(path, source.encoding or self._encoding)
            if kind == "json":
                return open_json_lines(self.db, copy, label)
            return open_delimited(self.db, copy, label, source, expected, self._data)
        except LookupError:
            raise UserError(f"data.encoding cannot be {self._encoding!r}. Try cp1252.") from None
        except UnicodeError as error:
            if formats.is_binary(path):
                raise UserError(
                    f"{label} is a binary file of no known format. Write the table as CSV, "
                    "Parquet or JSON Lines."
                ) from None
            start = getattr(error, "start", 0)
            example = getattr(error, "object", b"")[max(start - 20, 0) : start + 20] or str(error)
            raise UserError(
                f"{label} is not text in the stated encoding ({example!r}). "
                "Set data.encoding to the file's own, such as cp1252, utf-16 or gbk."
            ) from None
        except (*_FILE_ERRORS, pa.ArrowException) as error:
            raise UserError(f"Cannot read {label}: {str(error).splitlines()[0]}") from None

    def _open_arrow(self, tables: Iterable[pa.Table], label: str) -> Table:
        return open_parquet(self.db, write_parquet(self._new_file(label), tables), label)

    def _as_utf8(self, path: Path, encoding: str) -> Path:
        """A plain copy with one kind of line end, since DuckDB knows few encodings and no mix."""
        copy = self._new_file(self._label(path))
        with formats.open_text(path, encoding) as file, copy.open("w", encoding="utf-8") as out:
            shutil.copyfileobj(file, out, 2**20)
        return copy

    def _new_file(self, label: str) -> Path:
        path = self.scratch / f"file_{len(self._labels)}"
        self._labels[str(path)] = label
        return path

    def _label(self, path: Path) -> str:
        """The path as the user knows it. An archive stands in for the folder of its members."""
        for folder in path.parents:
            if archive := self._labels.get(str(folder)):
                return str(archive / path.relative_to(folder))
        return str(path)

    def _refuse_unread_lines(self) -> None:
        """Raises if a read so far has skipped a line that holds anything."""
        if not sql.first_row(self.db, "FROM duckdb_tables() WHERE table_name = 'reject_errors'"):
            return
        rejected = sql.first_row(
            self.db,
            f"""SELECT file_path, line, csv_line, error_message
            FROM reject_errors JOIN reject_scans USING (scan_id, file_id)
            WHERE NOT regexp_full_match(csv_line, '[\\s\\x1a"{SEPARATORS}]*')
            ORDER BY line LIMIT 1""",
        )
        if not rejected:
            return
        path, line, text, message = rejected
        label, example = self._labels.get(path, path), repr(text.strip()[:80])
        raise UserError(
            f"{label}, line {line}, cannot be read: {example} ({message.strip()[:200]}). "
            "Mend or remove the line; a value that holds the separator needs double quotes. "
            "If the file's quotes are plain text, set data.quotes=none."
        )


@contextmanager
def reading(data: DataSettings, label: object, parent: Path | None = None) -> Iterator[Reader]:
    """A reader with a scratch database under `parent`. `label` names the input in errors."""
    with tempfile.TemporaryDirectory(dir=parent) as scratch, sql.connect(Path(scratch)) as db:
        try:
            with writing(Path(scratch)):
                yield Reader(db, Path(scratch), data)
        except duckdb.InterruptException:
            raise KeyboardInterrupt from None
        except RuntimeError as error:  # How DuckDB passes on an exception of a signal handler.
            raise (KeyboardInterrupt if str(error) == "Query interrupted" else error) from None
        except duckdb.OutOfMemoryException as error:
            raise UserError(
                f"Memory or disk ran out while preparing {label} ({error!s:.100}). Declare fewer "
                "data.features, or move data.cache_dir to a larger disk."
            ) from None
        except (*_FILE_ERRORS, duckdb.TransactionException, duckdb.FatalException) as error:
            raise UserError(f"Cannot prepare {label}: {str(error).splitlines()[0]}") from None


def _with_constants(table: Table, constants: dict[str, str]) -> Table:
    added = [Column(name, sql.literal(v), sql.literal(v)) for name, v in constants.items()]
    own = [column for column in table.columns if column.name not in constants]
    return replace(table, columns=(*own, *added))


def _sheet_choice(data: DataSettings, role: str) -> SheetChoice:
    keys = {"users": data.columns.user, "items": data.columns.item, "": data.columns.timestamp}
    key = "sheets" if role == "events" else f"{role}_sheets"
    wanted = [name for table, name in keys.items() if role in (table, "events")]
    unwanted = [name for name in keys.values() if name not in wanted]
    return SheetChoice(f"data.{key}", [str(name) for name in data[key]], wanted, unwanted)


def _derived_columns(table: Table, source: Source) -> Iterator[Column]:
    for name, forms in source.derived.items():
        for form in [forms] if isinstance(forms, str) else forms:
            parts = {
                part: table.find(part, "data.layout") for part in re.findall(DERIVED_PART, form)
            }
            if all(parts.values()) and not table.find(name, "data.layout"):
                listed = {part: table.spelling.list_sql(str(text)) for part, text in parts.items()}
                yield Column(name, form.format(**listed if "chr(31)" in form else parts))
                break
