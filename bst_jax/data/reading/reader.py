"""This module opens a table's files, whatever their format, and loads rows from them into DuckDB.

`reading` provides a `Reader` with a temporary database. `Reader.open` passes each file to the
module for its format, and stacks the results into one `Table`. `Reader.load` then reads the rows,
and refuses a file with a line that cannot be read, so that no row is lost silently.
"""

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
from bst_jax.data.reading.sources import COLUMN_PLACEHOLDER, Source, source_under
from bst_jax.data.reading.spelling import Spelling, plain_name
from bst_jax.data.reading.tables import MAX_COLUMNS, MAX_FIELD_BYTES, Column, Table, stack
from bst_jax.data.reading.typed import ARROW_READERS, open_parquet, write_parquet
from bst_jax.data.reading.workbooks import SheetChoice, has_columns, open_workbook
from bst_jax.settings import DataSettings

logger = logging.getLogger(__name__)

# DuckDB raises these for a fault in a file, rather than in our SQL.
_FILE_ERRORS = (duckdb.InvalidInputException, duckdb.IOException, duckdb.ConversionException)
_COPY_BUFFER_SIZE = 2**20


class Reader:
    """A `Reader` opens tables and loads them into its database.

    Attributes:
        db: The database.
        scratch: A temporary folder. It holds the database, and the copies that DuckDB reads in
            place of files that are compressed, encoded otherwise, or of a format that it lacks.
    """

    def __init__(self, db: sql.Connection, scratch: Path, data: DataSettings) -> None:
        self.db = db
        self.scratch = scratch
        self._data = data
        # For the path of each copy in `scratch`, the name by which the user knows that file.
        self._labels: dict[str, str] = {}

    def open(self, source: Source, expected: Sequence[str] = (), role: str = "events") -> Table:
        """Opens a source's files as one table, without loading its rows.

        Args:
            source: The files, and what their layout knows about them.
            expected: Column names that the table may have. They tell its header from any titles
                above it.
            role: "events", "users" or "items". It decides which sheets of a workbook are read.
        """
        expected = [*expected, *re.findall(COLUMN_PLACEHOLDER, str(source.derived))]
        if source.decode:
            table = self._open_arrow(source.decode(), source.label())
        elif parts := self._open_files(source, expected, role):
            table = stack(parts)
        else:
            raise UserError(f"{source.label()} holds no data file, such as CSV or Parquet.")
        if len(table.columns) > MAX_COLUMNS:
            raise UserError(f"{table.label} has over {MAX_COLUMNS:,} columns, the limit.")
        table = table.with_spelling(Spelling.from_settings(self._data))
        return replace(table, columns=(*table.columns, *_derived_columns(table, source)))

    def load(self, name: str, table: Table, select: dict[str, str]) -> None:
        """Loads a table's rows, in the files' order, into a new DuckDB table.

        Args:
            name: The name of the new table.
            table: The table to read.
            select: SQL for each column of the new table, by its name. A column with `original` in
                its name is only passed on to the user, so the limit on a field's size spares it.
        """
        columns = ", ".join(f"{text} AS {alias}" for alias, text in select.items())
        self.db.execute(f"CREATE TABLE {name} AS SELECT {columns} FROM {table.relation}")
        self._refuse_skipped_lines()
        self._refuse_long_fields(name, table.label)

    def _open_files(self, source: Source, expected: Sequence[str], role: str) -> list[Table]:
        """Returns a table for each file and each member of an archive, in the source's order."""
        file_formats = {path: formats.format_of(path) for path in source.paths}
        workbooks = [path for path in file_formats if file_formats[path] == "workbook"]

        tables_by_path: dict[Path, list[Table]] = {}
        for path, file_format in file_formats.items():
            if file_format == "workbook":
                continue
            # Compressed text is decompressed while it is copied, and needs no unpacking.
            if file_format not in (None, "text", "json") and formats.is_packed(path):
                tables_by_path[path] = self._open_members(path, source, expected, role)
            else:
                tables_by_path[path] = [self._open_file(path, file_format, source, expected, role)]

        # Workbooks come last, since the other files show which columns a part of the table has.
        other_tables = [table for tables in tables_by_path.values() for table in tables]
        for path in workbooks:
            if other_tables and self._lacks_key_columns(path, other_tables[0], role):
                logger.info("Left out %s, which lacks the table's columns.", self._label(path))
            elif formats.is_packed(path):
                tables_by_path[path] = self._open_members(path, source, expected, role)
            else:
                tables_by_path[path] = [self._open_file(path, "workbook", source, expected, role)]

        constants_by_path = dict(zip(source.paths, source.constants, strict=False))
        parts = []
        for path in source.paths:
            constants = constants_by_path.get(path, {})
            parts += [_with_constants(table, constants) for table in tables_by_path.get(path, ())]
        return parts

    def _lacks_key_columns(self, workbook: Path, other_part: Table, role: str) -> bool:
        """Says whether a workbook lacks the ids or times of another part. It then holds notes."""
        key_columns = _sheet_choice(self._data, role).wanted
        needed = [name for name in key_columns if other_part.column(name, "data.columns")]
        return bool(needed) and not has_columns(workbook, needed)

    def _open_members(
        self, path: Path, source: Source, expected: Sequence[str], role: str
    ) -> list[Table]:
        """Unpacks an archive or a compressed file, and returns a table for each data file in it."""
        folder = self._new_scratch_path(self._label(path))
        try:
            formats.unpack(path, folder)
            members = source_under(folder, [folder])
            unpacked = replace(source, paths=members.paths, constants=members.constants)
            tables = self._open_files(unpacked, expected, role)
        except UserError as error:
            raise UserError(str(error).replace(str(folder), self._label(path))) from None

        # An archive may hold several tables, such as the events and the items.
        incomplete_columns = stack(tables).incomplete_columns if tables else {}
        expected_names = {plain_name(name) for name in expected}
        for name, member_label in incomplete_columns.items():
            if plain_name(name) in expected_names:
                raise UserError(
                    f"{member_label} has no column {name!r}, unlike other files in the archive. "
                    "Unpack it, and give each table's files on their own."
                )
        return tables

    def _open_file(
        self,
        path: Path,
        file_format: str | None,
        source: Source,
        expected: Sequence[str],
        role: str,
    ) -> Table:
        """Opens one file with the module for its format, and explains any failure."""
        label = source.name or self._label(path)
        if file_format in formats.UNSUPPORTED:
            raise UserError(f"{label} {formats.UNSUPPORTED[file_format]}")
        data = self._data
        try:
            if file_format == "workbook":
                sheets = _sheet_choice(data, role)
                return open_workbook(
                    self.db, path, label, source, expected, sheets, data, self._new_scratch_path
                )
            if file_format == "parquet":
                return open_parquet(self.db, path, label)
            if file_format in ARROW_READERS:
                with formats.open_bytes(path) as file:
                    return self._open_arrow([ARROW_READERS[file_format](file)], label)
            copy = self._copy_as_utf8(path, source.encoding or data.encoding)
            if file_format == "json":
                return open_json_lines(self.db, copy, label)
            return open_delimited(self.db, copy, label, source, expected, data)
        except LookupError:
            raise UserError(f"data.encoding cannot be {data.encoding!r}. Try cp1252.") from None
        except UnicodeError as error:
            raise _encoding_error(path, label, error) from None
        except (*_FILE_ERRORS, pa.ArrowException) as error:
            raise UserError(f"Cannot read {label}: {str(error).splitlines()[0]}") from None

    def _open_arrow(self, tables: Iterable[pa.Table], label: str) -> Table:
        """Opens Arrow tables as one, by way of a temporary Parquet file."""
        path = write_parquet(self._new_scratch_path(label), tables)
        return open_parquet(self.db, path, label)

    def _copy_as_utf8(self, path: Path, encoding: str) -> Path:
        """Writes an uncompressed UTF-8 copy of a text file, with one kind of line end.

        DuckDB knows few encodings, and cannot read a mix of line ends.
        """
        copy = self._new_scratch_path(self._label(path))
        with formats.open_text(path, encoding) as file, copy.open("w", encoding="utf-8") as out:
            shutil.copyfileobj(file, out, _COPY_BUFFER_SIZE)
        return copy

    def _new_scratch_path(self, label: str) -> Path:
        """Returns an unused path in `scratch`, which messages will call `label`."""
        path = self.scratch / f"file_{len(self._labels)}"
        self._labels[str(path)] = label
        return path

    def _label(self, path: Path) -> str:
        """Returns the path as the user knows it, such as `logs.zip/a.csv` for an unpacked file."""
        for folder in path.parents:
            if archive := self._labels.get(str(folder)):
                return str(archive / path.relative_to(folder))
        return str(path)

    def _refuse_skipped_lines(self) -> None:
        """Refuses the input if DuckDB has skipped a line that holds more than separators."""
        if not sql.first_row(self.db, "FROM duckdb_tables() WHERE table_name = 'reject_errors'"):
            return
        # \x1a is the end-of-file mark that some old programs write.
        skipped = sql.first_row(
            self.db,
            f"""SELECT file_path, line, csv_line, error_message
            FROM reject_errors JOIN reject_scans USING (scan_id, file_id)
            WHERE NOT regexp_full_match(csv_line, '[\\s\\x1a"{SEPARATORS}]*')
            ORDER BY line LIMIT 1""",
        )
        if not skipped:
            return
        path, line_number, text, message = skipped
        label = self._labels.get(path, path)
        raise UserError(
            f"{label}, line {line_number}, cannot be read: {text.strip()[:80]!r} "
            f"({message.strip()[:200]}). "
            "Mend or remove the line; a value that holds the separator needs double quotes. "
            "If the file's quotes are plain text, set data.quotes=none."
        )

    def _refuse_long_fields(self, name: str, label: str) -> None:
        """Refuses the loaded table `name` if one of its texts is over the size limit."""
        text_columns = [
            column
            for column, column_type, *_ in self.db.execute(f"DESCRIBE {name}").fetchall()
            if column_type == "VARCHAR" and "original" not in column
        ]
        if not text_columns:
            return
        too_long = " OR ".join(f"strlen({column}) > {MAX_FIELD_BYTES}" for column in text_columns)
        if sql.first_row(self.db, f"SELECT 1 FROM {name} WHERE {too_long} LIMIT 1"):
            raise UserError(f"{label} has a field of over {MAX_FIELD_BYTES:,} bytes, the limit.")


@contextmanager
def reading(data: DataSettings, label: object, parent: Path | None = None) -> Iterator[Reader]:
    """Provides a `Reader`, and turns DuckDB's errors into ones that a user can act on.

    Args:
        data: The settings under which files are read.
        label: What error messages call the input.
        parent: The folder for the temporary database. The default is the system's.
    """
    with tempfile.TemporaryDirectory(dir=parent) as scratch, sql.connect(Path(scratch)) as db:
        try:
            with writing(Path(scratch)):
                yield Reader(db, Path(scratch), data)
        except duckdb.InterruptException:
            raise KeyboardInterrupt from None
        except RuntimeError as error:
            # This is how DuckDB passes on an exception that a signal handler raised.
            if str(error) == "Query interrupted":
                raise KeyboardInterrupt from None
            raise error from None
        except duckdb.OutOfMemoryException as error:
            raise UserError(
                f"Memory or disk ran out while preparing {label} ({error!s:.100}). Declare fewer "
                "data.features, or move data.cache_dir to a larger disk."
            ) from None
        except (*_FILE_ERRORS, duckdb.TransactionException, duckdb.FatalException) as error:
            raise UserError(f"Cannot prepare {label}: {str(error).splitlines()[0]}") from None


def _encoding_error(path: Path, label: str, error: UnicodeError) -> UserError:
    """Returns the error for a file that could not be decoded, with the bytes around the fault."""
    if formats.is_binary(path):
        return UserError(
            f"{label} is a binary file of no known format. Write the table as CSV, "
            "Parquet or JSON Lines."
        )
    start = getattr(error, "start", 0)
    undecoded = getattr(error, "object", b"")
    example = undecoded[max(start - 20, 0) : start + 20] or str(error)
    return UserError(
        f"{label} is not text in the stated encoding ({example!r}). "
        "Set data.encoding to the file's own, such as cp1252, utf-16 or gbk."
    )


def _with_constants(table: Table, constants: dict[str, str]) -> Table:
    """Adds columns with one value for the whole file, such as that of a folder `day=3`."""
    columns = [column for column in table.columns if column.name not in constants]
    for name, value in constants.items():
        columns.append(Column(name, sql.literal(value), sql.literal(value)))
    return replace(table, columns=tuple(columns))


def _sheet_choice(data: DataSettings, role: str) -> SheetChoice:
    """Returns how to recognise the sheets that hold the events, the users or the items."""
    key_columns = [data.columns.user, data.columns.item, data.columns.timestamp]
    wanted_by_role = {
        "events": key_columns,
        "users": [data.columns.user],
        "items": [data.columns.item],
    }
    wanted = wanted_by_role.get(role, [])
    unwanted = [name for name in key_columns if name not in wanted]
    key = "sheets" if role == "events" else f"{role}_sheets"
    return SheetChoice(f"data.{key}", [str(name) for name in data[key]], wanted, unwanted)


def _derived_columns(table: Table, source: Source) -> Iterator[Column]:
    """Yields the columns that a layout computes from others, unless the table has them already.

    A formula is SQL with `{name}` for each input. Of several, the first whose inputs exist is used.
    """
    for name, formulas in source.derived.items():
        for formula in [formulas] if isinstance(formulas, str) else formulas:
            input_names = re.findall(COLUMN_PLACEHOLDER, formula)
            inputs = {each: table.find(each, "data.layout") for each in input_names}
            if not all(inputs.values()) or table.find(name, "data.layout"):
                continue
            # A formula that splits at chr(31), which joins a list's values, needs parsed lists.
            if "chr(31)" in formula:
                inputs = {each: table.spelling.list_sql(str(text)) for each, text in inputs.items()}
            yield Column(name, formula.format(**inputs))
            break
