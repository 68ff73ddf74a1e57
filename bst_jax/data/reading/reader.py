"""Opening a source of any format, and loading from it with every skipped line accounted for."""

import gzip
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import duckdb

from bst_jax.data.reading import sql
from bst_jax.data.reading.delimited import SEPARATORS, first_lines, open_delimited, open_text
from bst_jax.data.reading.json_lines import open_json_lines
from bst_jax.data.reading.sources import Source, format_of, is_workbook
from bst_jax.data.reading.spelling import Spelling
from bst_jax.data.reading.tables import MAX_COLUMNS, MAX_FIELD_BYTES, Column, Table, stack
from bst_jax.data.reading.typed import open_parquet, write_parquet
from bst_jax.data.reading.workbooks import SheetChoice, open_workbook
from bst_jax.errors import UserError
from bst_jax.files import writing
from bst_jax.settings import DataSettings

_PART = r"{(\w+)}"  # of a derived column
_FILE_ERRORS = (duckdb.InvalidInputException, duckdb.IOException, duckdb.ConversionException)


class Reader:
    def __init__(self, db: sql.Connection, scratch: Path, data: DataSettings) -> None:
        self.db, self.scratch = db, scratch
        self._data, self._encoding = data, data.encoding
        self._labels: dict[str, str] = {}  # the user's file, by the path that DuckDB reads

    def open(self, source: Source, expected: Sequence[str] = (), role: str = "events") -> Table:
        """Opens a source as a table. The `expected` names tell its header from titles above it."""
        expected = [*expected, *re.findall(_PART, str(source.derived))]
        if source.decode:
            label = source.label()
            parts = [
                open_parquet(self.db, write_parquet(self._new_file(label), source.decode()), label)
            ]
        else:
            parts = [self._open_file(path, source, expected, role) for path in source.paths]
        for i, constants in enumerate(source.constants):
            added = [Column(name, sql.literal(v), sql.literal(v)) for name, v in constants.items()]
            own = [column for column in parts[i].columns if column.name not in constants]
            parts[i] = replace(parts[i], columns=(*own, *added))
        table = stack(parts)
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

    def _open_file(self, path: Path, source: Source, expected: Sequence[str], role: str) -> Table:
        label, kind = source.name or str(path), format_of(path)
        try:
            if is_workbook(path):
                sheets = _sheet_choice(self._data, role)
                return open_workbook(self.db, path, source, expected, sheets, self._new_file)
            if kind == "parquet":
                return open_parquet(self.db, path, label)
            path = self._as_utf8(path, source.encoding or self._encoding)
            if kind == "json":
                first_lines(path, label)
                return open_json_lines(self.db, path, label)
            return open_delimited(self.db, path, label, source, expected, self._data)
        except LookupError:
            raise UserError(f"data.encoding cannot be {self._encoding!r}. Try cp1252.") from None
        except UnicodeError as error:
            start = getattr(error, "start", 0)
            example = getattr(error, "object", b"")[max(start - 20, 0) : start + 20] or str(error)
            raise UserError(
                f"{label} is not text in the stated encoding ({example!r}). "
                "Set data.encoding to the file's own, such as cp1252, utf-16 or gbk."
            ) from None
        except (*_FILE_ERRORS, gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise UserError(f"Cannot read {label}: {str(error).splitlines()[0]}") from None

    def _as_utf8(self, path: Path, encoding: str) -> Path:
        """A plain copy with one kind of line end, since DuckDB knows few encodings and no mix."""
        copy = self._new_file(str(path))
        with open_text(path, encoding) as file, copy.open("w", encoding="utf-8") as target:
            shutil.copyfileobj(file, target, 2**20)
        return copy

    def _new_file(self, label: str) -> Path:
        path = self.scratch / f"file_{len(self._labels)}"
        self._labels[str(path)] = label
        return path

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


def _sheet_choice(data: DataSettings, role: str) -> SheetChoice:
    keys = {"users": data.columns.user, "items": data.columns.item, "": data.columns.timestamp}
    key = "sheets" if role == "events" else f"{role}_sheets"
    wanted = [name for table, name in keys.items() if role in (table, "events")]
    unwanted = [name for name in keys.values() if name not in wanted]
    return SheetChoice(f"data.{key}", [str(name) for name in data[key]], wanted, unwanted)


def _derived_columns(table: Table, source: Source) -> Iterator[Column]:
    for name, forms in source.derived.items():
        for form in [forms] if isinstance(forms, str) else forms:
            parts = {part: table.find(part, "data.layout") for part in re.findall(_PART, form)}
            if all(parts.values()) and not table.find(name, "data.layout"):
                listed = {part: table.spelling.list_sql(str(text)) for part, text in parts.items()}
                yield Column(name, form.format(**listed if "chr(31)" in form else parts))
                break
