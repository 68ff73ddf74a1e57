"""Opens a given table with training's DuckDB reader, and reads the rows to score from it.

It takes any file or table that training takes. `plain.py` is the shortcut for small tables.

A *given* table is one that a caller passes in, as opposed to the log that the run trained on. A
column's *role* is its key in `data.columns`, such as "user". A *field* is one input of the model,
such as `item` or a feature.
"""

import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from bst_jax.core.errors import UserError
from bst_jax.data.features import Feature
from bst_jax.data.layouts import describe_given_file
from bst_jax.data.reading import times
from bst_jax.data.reading.labels import label_sql
from bst_jax.data.reading.log import expected_columns, feature_sql
from bst_jax.data.reading.reader import Reader, reading
from bst_jax.data.reading.requests import align_request_times, request_sql
from bst_jax.data.reading.sources import Source, find_table
from bst_jax.data.reading.sql import first_row
from bst_jax.data.reading.tables import Table, trimmed
from bst_jax.data.reading.typed import as_arrow
from bst_jax.serving.coder import Coder, Columns
from bst_jax.serving.encoded_texts import EncodedTexts
from bst_jax.serving.given_positions import POSITIONS_KEY, position_cells
from bst_jax.serving.plain import STANDARD_NAMES, with_fallback_names
from bst_jax.settings import DataSettings

logger = logging.getLogger(__name__)
ROWS_PER_CHUNK = 16_384


class Chunk(NamedTuple):
    """A `Chunk` is some consecutive rows to score."""

    columns: Columns  # the ids and the features, as text
    times: np.ndarray  # in microseconds, or 0 where `has_time` is False
    has_time: np.ndarray
    originals: pa.Table  # the rows as they were given, for the output


def open_input(reader: Reader, coder: Coder, given: Any, name: str) -> Table:
    """Opens a path or a table in memory, which messages call `name`.

    Its columns may have the names of the run's log, or be `user_id`, `item_id` and `timestamp`.
    """
    data = coder.data
    if isinstance(given, str | Path):
        # The arguments `users` and `items` have keys of their own for a file without a header.
        column_names = vars(data).get(f"{name}_column_names") or data.column_names
        source = find_table(str(given), name)
        source = describe_given_file(source, replace(data, column_names=column_names))
    else:
        arrow = as_arrow(given, name)
        source = Source((Path(name),), decode=lambda: [arrow], name=f"The table given as `{name}`")

    # A layout (the description of a public dataset's files) may derive a column from others. A
    # column with the standard name, such as `user_id`, is tried before that.
    derived = dict(source.derived)
    for role, standard_name in STANDARD_NAMES.items():
        forms = derived.get(data.columns[role], ())
        if isinstance(forms, str):
            forms = (forms,)
        derived[data.columns[role]] = ("{" + standard_name + "}", *forms)
    expected = [*expected_columns(data), *expected_columns(coder.batcher.data)]
    table = reader.open(replace(source, derived=derived), expected)
    return with_fallback_names(table, coder)


def require_feature(table: Table, feature: Feature) -> None:
    """Raises a `UserError` if a table lacks a feature's column."""
    if not table.find(feature.column, feature.key):
        raise UserError(
            f"{table.label} has no column {feature.column!r}, which the run reads. Add it, with "
            "blank cells where it is unknown."
        )


def feature_columns(table: Table, coder: Coder, need_context: bool) -> dict[str, str]:
    """Returns SQL by field for the features that a table has.

    With `need_context`, it refuses a table that lacks one of the run's context features.
    """
    select = {}
    for feature in coder.target_features:
        if need_context and coder.requires(feature):
            require_feature(table, feature)
        cells = table.find(feature.column, feature.key)
        if cells:
            select[feature.field] = feature_sql(table, feature, cells)
    return select


def read_columns(coder: Coder, given: Any, name: str, *roles: str) -> tuple[Table, Columns]:
    """Reads a whole table of users, of items or of both, as `roles` says.

    Returns:
        The table's description, and its ids and features as text.
    """
    with reading(coder.data, name) as reader:
        table = open_input(reader, coder, given, name)
        select = _id_columns(table, coder.data, *roles)
        select |= feature_columns(table, coder, need_context=False)
        reader.load("input", table, select)
        return table, reader.db.sql("FROM input").to_arrow_table().to_pydict()


def _id_columns(table: Table, data: DataSettings, *roles: str) -> dict[str, str]:
    """Returns SQL for `user_id`, `item_id` or both."""
    return {
        f"{role}_id": table.require(data.columns[role], f"data.columns.{role}") for role in roles
    }


class Rows:
    """`Rows` are the rows to score. They lie in the reader's database, and are read as `Chunk`s.

    The order of the input is kept. The database's table `input` has the time, then the columns of
    text that the model needs, and then every column as it was given.

    Attributes:
        count: The number of rows.
    """

    def __init__(self, reader: Reader, coder: Coder, table: Table) -> None:
        self._db = reader.db
        schema = coder.store.schema
        text_sql = _text_columns(table, coder)
        time_sql = "0::BIGINT"
        if coder.batcher.histories.timed:
            table, _ = times.with_times(self._db, table, coder.data, schema.time_format)
            time_sql = "time"
        request = request_sql(table, coder.data, required=False) if schema.has_requests else None
        if request:
            text_sql["request_text"] = request
            text_sql["is_shown"] = _is_impression_sql(table, coder)

        given_columns = [column for column in table.columns if column.original]
        original_sql = {
            f"original_{index}": column.original for index, column in enumerate(given_columns)
        }
        if table.kind != "parquet":  # In other formats, blank lines are skipped.
            cells = [trimmed(f"{column.original}::VARCHAR") for column in given_columns]
            is_blank = " AND ".join(f"{cell} IS NULL" for cell in (text_sql["item_id"], *cells))
            table = replace(table, relation=f"{table.relation} WHERE NOT ({is_blank})")
        reader.load("input", table, {"time": time_sql} | text_sql | original_sql)
        if request:  # As in training, all rows of a request get the time of its first.
            align_request_times(self._db, "input", shown="is_shown")

        self._text_names = list(text_sql)
        self._original_names = [column.name for column in given_columns]
        self.count, untimed_count = first_row(
            self._db,
            "SELECT count(*), count(coalesce(user_id, item_id)) FILTER (time IS NULL) FROM input",
        )
        if untimed_count:
            self._report_untimed_rows(untimed_count, table, coder.data)

    def schema(self) -> pa.Schema:
        """Returns the names and the types of the columns as they were given."""
        return self._originals(self._db.sql("FROM input LIMIT 0").to_arrow_table()).schema

    def __iter__(self) -> Iterator[Chunk]:
        for batch in self._db.sql("FROM input").to_arrow_reader(ROWS_PER_CHUNK):
            yield Chunk(
                columns={name: EncodedTexts.of(batch[name]) for name in self._text_names},
                times=batch["time"].fill_null(0).to_numpy(),
                has_time=batch["time"].is_valid().to_numpy(zero_copy_only=False),
                originals=self._originals(batch),
            )

    def _originals(self, batch: pa.RecordBatch | pa.Table) -> pa.Table:
        first_original = 1 + len(self._text_names)
        return pa.table(batch.columns[first_original:], self._original_names)

    def _report_untimed_rows(self, untimed_count: int, table: Table, data: DataSettings) -> None:
        """Warns of a few rows without a valid time, and refuses many."""
        message = f"{table.label}: {untimed_count:,} of {self.count:,} rows have no valid time"
        if untimed_count > data.max_bad_fraction * self.count:
            raise UserError(
                f"{message}. Write the column {data.columns.timestamp!r} as the log had it."
            )
        logger.warning("%s, and get no score.", message)


def _text_columns(table: Table, coder: Coder) -> dict[str, str]:
    """Returns SQL for the ids, any ready-made histories, the features and the display position."""
    data = coder.data
    select = _id_columns(table, data, "user", "item")
    for role in coder.batcher.histories.columns:
        select[role] = table.list_sql(data.columns[role], f"data.columns.{role}", keep_gaps=True)
    select |= feature_columns(table, coder, need_context=True)
    positions = position_cells(table, coder.store.schema, data)
    if positions:
        select[POSITIONS_KEY] = positions
    return select


def _is_impression_sql(table: Table, coder: Coder) -> str:
    """Returns SQL that is false for a separate click row, and true for an impression.

    A click may come long after its request, so it must not count towards the request's duration.
    """
    schema = coder.store.schema
    label = schema.conventions.click_rows and table.find(schema.label_column, "data.columns.label")
    return f"{label_sql(label, coder.data.label)} IS DISTINCT FROM 1" if label else "true"
