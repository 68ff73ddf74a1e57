"""Writes a journal's events as Parquet files, which have the form of the served run's own log."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from bst_jax.core.errors import UserError
from bst_jax.core.files import atomic
from bst_jax.data.reading.reader import reading
from bst_jax.data.reading.second_log import NAMED_ROLES
from bst_jax.data.reading.sources import Source
from bst_jax.data.reading.sql import first_row
from bst_jax.data.reading.time_formats import MICROSECONDS
from bst_jax.data.reading.times import parse_timestamp
from bst_jax.service.journal import JournalReader
from bst_jax.service.journal_log.blanks import drop_unlabelled, fill_blanks
from bst_jax.service.journal_log.lists import join_lists
from bst_jax.service.journal_log.original import PATH_KEYS
from bst_jax.service.journal_log.repeats import merge_repeats
from bst_jax.service.journal_log.rows import Rows
from bst_jax.serving.saved import SavedRun
from bst_jax.settings import DataSettings

_ROWS_PER_BATCH = 262_144


class WrittenLog(NamedTuple):
    """A `WrittenLog` describes the files that `write_log` has written."""

    row_counts: dict[Path, int]
    unlabelled_count: int  # the events that were left out, since they never got a label
    settings: dict[str, str]  # what training needs in place of the run's own config, by key


def write_log(
    run: SavedRun, journal: JournalReader, folder: Path, original: Mapping[str, Source] = {}
) -> WrittenLog:
    """Writes a log into a new or empty folder, whole or not at all.

    Args:
        run: The served run, or a snapshot of it.
        journal: Its journal.
        folder: The folder.
        original: The result of `original_log`, if the log is to hold those rows too.
    """
    folder = folder.resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} is in use. Give a new or empty folder as --output.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    coder = run.for_request().coder.for_observing()
    with atomic(folder) as partial:
        partial.mkdir()
        # The scratch database may be as large as the output, so it lies on the same disk.
        with reading(coder.data, "the journal", partial) as reader:
            rows = Rows(reader, coder)
            if not rows.load(journal.calls(), original):
                raise UserError("The journal holds no event, so there is nothing to write.")
            _drop_after_end(rows)
            _drop_forgotten(rows, journal)
            merge_repeats(rows)
            unlabelled_count = drop_unlabelled(rows)
            fill_blanks(rows)
            join_lists(rows)
            counts = {file: _write_file(rows, file, _path(partial, file)) for file in PATH_KEYS}

    paths = {
        key: str(_path(folder, file)) if counts[file] else "" for file, key in PATH_KEYS.items()
    }
    row_counts = {_path(folder, file): count for file, count in counts.items() if count}
    return WrittenLog(row_counts, unlabelled_count, _changed_settings(paths, coder.data))


def _drop_after_end(rows: Rows) -> None:
    """Applies `data.end` to the original log. The new files are read without it."""
    coder = rows.coder
    if coder.data.end:
        end = parse_timestamp(coder.data.end, "data.end", coder.store.schema.time_format)
        rows.db.execute("DELETE FROM rows WHERE given IS NULL AND time >= ?", [end])


def _drop_forgotten(rows: Rows, journal: JournalReader) -> None:
    """Drops the original log's rows of the users whom the service has forgotten."""
    user = rows.require_column(rows.coder.data.columns.user)
    query = f"SELECT DISTINCT {user} FROM rows WHERE given IS NULL AND {user} IS NOT NULL"
    users = (user_id for (user_id,) in rows.db.sql(query).fetchall())
    query = f"DELETE FROM rows WHERE given IS NULL AND {user} IN (SELECT unnest(?::VARCHAR[]))"
    rows.db.execute(query, [journal.forgotten_among(users)])


def _path(folder: Path, file: str) -> Path:
    return folder / f"{file}.parquet"


def _changed_settings(paths: dict[str, str], data: DataSettings) -> dict[str, str]:
    """Returns those of the settings for the new files in which the run's own differ."""
    settings = paths | {"data.layout": "log", "data.end": ""}
    return {key: text for key, text in settings.items() if text != data[key.removeprefix("data.")]}


def _write_file(rows: Rows, file: str, path: Path) -> int:
    """Writes the rows of one file, if it has any, and returns their number."""
    source = f"rows WHERE file = '{file}'"
    (count,) = first_row(rows.db, f"SELECT count(*) FROM {source}")
    if not count:
        return 0
    cells = _cells(rows, file, source)
    query = f"SELECT {', '.join(cells.values())} FROM {source} ORDER BY id"
    batches = rows.db.sql(query).to_arrow_reader(_ROWS_PER_BATCH)
    schema = pa.schema(zip(cells, batches.schema.types, strict=True))
    with pq.ParquetWriter(path, schema) as writer:
        for batch in batches:
            writer.write_batch(batch.rename_columns(schema.names))
    return count


def _cells(rows: Rows, file: str, source: str) -> dict[str, str]:
    """Returns SQL for each column of a file, under the name that the run's file has for it."""
    data = rows.coder.data
    names = dict(rows.names)
    time_format = rows.coder.store.schema.time_format
    if file != "events":
        time_format = data[file].time_format or time_format
        for role in NAMED_ROLES:
            if data[file][role] and (column := rows.column(data.columns[role])):
                names[column] = data[file][role]

    cells = {}
    for column, name in names.items():
        # In text, chr(31) stands between the values of a list, and chr(30) for a missing one.
        query = f"SELECT count({column}), bool_or(contains({column}, chr(31))) FROM {source}"
        cell_count, has_lists = first_row(rows.db, query)
        if column == rows.column(data.columns.timestamp):
            cells[name] = _time_sql(rows, source, time_format)
        elif has_lists:
            values = f"string_split({column}, chr(31))"
            cells[name] = f"list_transform({values}, lambda value: nullif(value, chr(30)))"
        elif cell_count or _is_needed(rows, file, column):
            cells[name] = column
    return cells


def _is_needed(rows: Rows, file: str, column: str) -> bool:
    """Returns whether a file must have a column even if it is blank, since the config names it."""
    coder = rows.coder
    if file != "events":
        stated_roles = [role for role in NAMED_ROLES if coder.data[file][role]]
        return column in [rows.column(coder.data.columns[role]) for role in stated_roles]
    schema = coder.store.schema
    names = [feature.column for feature in coder.features]
    names += [*schema.outcomes, *schema.conventions.clicked_lists]
    names += [schema.position_column, coder.data.columns.request]
    return column in map(rows.column, names)


def _time_sql(rows: Rows, source: str, time_format: str) -> str:
    """Returns SQL for the times in the log's unit, or as timestamps, which any format accepts."""
    if time_format not in MICROSECONDS:
        return "make_timestamp(time)"
    if time_format == "ns":
        return "time * 1000"
    unit = int(MICROSECONDS[time_format])
    (has_fractions,) = first_row(rows.db, f"SELECT bool_or(time % {unit} != 0) FROM {source}")
    return f"time / {unit}" if has_fractions else f"time // {unit}"
