"""Reading the rows to score, a chunk at a time and in their order."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from bst_jax.core.errors import UserError
from bst_jax.data.features import Feature
from bst_jax.data.layouts import rows_as_published
from bst_jax.data.reading import times
from bst_jax.data.reading.labels import label_sql
from bst_jax.data.reading.log import expected_columns, feature_sql
from bst_jax.data.reading.reader import Reader, reading
from bst_jax.data.reading.requests import request_sql, start_together
from bst_jax.data.reading.sources import Source, find_table
from bst_jax.data.reading.sql import first_row
from bst_jax.data.reading.tables import Table, trimmed
from bst_jax.data.reading.typed import as_arrow
from bst_jax.serving.coder import Coder, Columns
from bst_jax.serving.given_positions import SHOWN, position_cells
from bst_jax.serving.plain import STANDARD_NAMES, with_usual_names

logger = logging.getLogger(__name__)
CHUNK_ROWS = 16_384


class Chunk(NamedTuple):
    columns: Columns
    times: np.ndarray  # microseconds
    timed: np.ndarray  # False where a row has no valid time
    originals: pa.Table


def open_input(reader: Reader, coder: Coder, given: Any, name: str) -> Table:
    """Opens a path or a table. It may use `user_id`, `item_id` and `timestamp` as column names."""
    if isinstance(given, str | Path):
        names = vars(coder.data).get(f"{name}_column_names") or coder.data.column_names
        source = find_table(str(given), name)
        source = rows_as_published(source, replace(coder.data, column_names=names))
    else:
        arrow = as_arrow(given, name)
        source = Source((Path(name),), decode=lambda: [arrow], name=f"The table given as `{name}`")
    derived = dict(source.derived)
    for role, standard in STANDARD_NAMES.items():
        forms = derived.get(coder.data.columns[role], ())
        forms = (forms,) if isinstance(forms, str) else forms
        derived[coder.data.columns[role]] = (f"{{{standard}}}", *forms)
    expected = [*expected_columns(coder.data), *expected_columns(coder.batcher.data)]
    return with_usual_names(reader.open(replace(source, derived=derived), expected), coder)


def require_feature(table: Table, feature: Feature) -> None:
    if not table.find(feature.column, feature.key):
        raise UserError(
            f"{table.label} has no column {feature.column!r}, which the run reads. Add it, with "
            "blank cells where it is unknown."
        )


def feature_columns(table: Table, coder: Coder, need_context: bool) -> dict[str, str]:
    """SQL by field, for the features that the rows bring."""
    select = {}
    for feature in coder.target_features:
        if need_context and coder.requires(feature):
            require_feature(table, feature)
        if text := table.find(feature.column, feature.key):
            select[feature.field] = feature_sql(table, feature, text)
    return select


def read_columns(coder: Coder, given: Any, label: str, *roles: str) -> tuple[Table, Columns]:
    """The ids of a table of users, of items or of both, and the features that it brings."""
    with reading(coder.data, label) as reader:
        table = open_input(reader, coder, given, label)
        select = {
            f"{r}_id": table.require(coder.data.columns[r], f"data.columns.{r}") for r in roles
        }
        reader.load("input", table, select | feature_columns(table, coder, need_context=False))
        return table, reader.db.sql("FROM input").to_arrow_table().to_pydict()


def _is_shown_sql(table: Table, coder: Coder) -> str:
    """Where clicks are rows of their own, they do not make their request last longer."""
    schema = coder.store.schema
    label = schema.conventions.click_rows and table.find(schema.label_column, "data.columns.label")
    return f"{label_sql(label, coder.data.label)} IS DISTINCT FROM 1" if label else "true"


class Rows:
    def __init__(self, reader: Reader, coder: Coder, table: Table) -> None:
        data, histories, self._db = coder.data, coder.batcher.histories, reader.db
        texts = {
            f"{r}_id": table.require(data.columns[r], f"data.columns.{r}") for r in ("user", "item")
        }
        for role in histories.columns:
            texts[role] = table.list_sql(data.columns[role], f"data.columns.{role}", keep_gaps=True)
        texts |= feature_columns(table, coder, need_context=True)
        if positions := position_cells(table, coder.store.schema, data):
            texts[SHOWN] = positions
        time = "time" if histories.timed else "0::BIGINT"
        if histories.timed:
            table, _ = times.with_times(self._db, table, data, coder.store.schema.time_format)
        if coder.store.schema.has_requests and (request := request_sql(table, data, False)):
            texts["request_text"] = request
            texts["is_shown"] = _is_shown_sql(table, coder)
        own = [column for column in table.columns if column.original]
        originals = {f"original_{i}": column.original for i, column in enumerate(own)}
        if table.kind != "parquet":  # Where a blank line is no row.
            cells = (texts["item_id"], *(trimmed(f"{c.original}::VARCHAR") for c in own))
            blank = " AND ".join(f"{text} IS NULL" for text in cells)
            table = replace(table, relation=f"{table.relation} WHERE NOT ({blank})")
        reader.load("input", table, {"time": time} | texts | originals)
        if "request_text" in texts:
            start_together(self._db, "input", shown="is_shown")
        self._fields, self.names = list(texts), [column.name for column in own]
        self.count, untimed = first_row(
            self._db,
            "SELECT count(*), count(coalesce(user_id, item_id)) FILTER (time IS NULL) FROM input",
        )
        if untimed:
            message = f"{table.label}: {untimed:,} of {self.count:,} rows have no valid time"
            if untimed > data.max_bad_fraction * self.count:
                raise UserError(
                    f"{message}. Write the column {data.columns.timestamp!r} as the log had it."
                )
            logger.warning("%s, and get no score.", message)

    def schema(self) -> pa.Schema:
        return self._originals(self._db.sql("FROM input LIMIT 0").to_arrow_table()).schema

    def __iter__(self) -> Iterator[Chunk]:
        for batch in self._db.sql("FROM input").to_arrow_reader(CHUNK_ROWS):
            yield Chunk(
                {field: batch[field].to_pylist() for field in self._fields},
                batch["time"].fill_null(0).to_numpy(),
                batch["time"].is_valid().to_numpy(zero_copy_only=False),
                self._originals(batch),
            )

    def _originals(self, batch: pa.RecordBatch | pa.Table) -> pa.Table:
        return pa.table(batch.columns[1 + len(self._fields) :], self.names)
