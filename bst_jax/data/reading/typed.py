"""This module opens tables whose columns have types: Parquet and Arrow files, and data frames.

All of them reach DuckDB as a Parquet file. `open_parquet` then reads each column as the text that a
CSV file would have, so that the later stages need not know where a value came from.
"""

import glob
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import feather, orc

from bst_jax.core.errors import UserError
from bst_jax.data.reading.spelling import as_text
from bst_jax.data.reading.sql import Connection, literal
from bst_jax.data.reading.tables import Column, Table, trimmed, whole_number

# For each format that Arrow reads for us, the function that reads an open file.
ARROW_READERS: dict[str, Callable[[Any], pa.Table]] = {
    "feather": feather.read_table,
    "arrow stream": lambda file: pa.ipc.open_stream(file).read_all(),
    "orc": orc.read_table,
}
# Arrow raises these for a column whose values have no common type.
_MIXED_TYPE_ERRORS = (pa.ArrowException, TypeError, OverflowError)


def as_arrow(table: Any, label: str) -> pa.Table:
    """Converts a pandas, Polars or Arrow table, a dict of columns, or a list of rows to Arrow.

    `label` is what the error calls a value that is none of these.
    """
    try:
        if isinstance(table, list):
            table = rows_to_columns(table)
        try:
            arrow = pa.table(table)
        except _MIXED_TYPE_ERRORS:
            arrow = pa.table({str(name): _as_array(values) for name, values in table.items()})
        for index, field in enumerate(arrow.schema):
            # Parquet cannot hold the ranges that pandas' `cut` and `qcut` give.
            if "pandas.interval" in str(field.type):
                texts = pa.array(map(as_text, table[field.name]), pa.string())
                arrow = arrow.set_column(index, field.name, texts)
            # Arrow can neither decode Polars' categories nor write them to Parquet.
            if pa.types.is_dictionary(field.type) and field.type.value_type == pa.string_view():
                with_plain_texts = pa.dictionary(field.type.index_type, pa.large_string())
                arrow = arrow.set_column(index, field.name, arrow[index].cast(with_plain_texts))
        return arrow
    except (*_MIXED_TYPE_ERRORS, ValueError, AttributeError) as error:
        raise UserError(
            f"{label} is not a table ({error}). Give a pandas, Polars or Arrow table, a dict of "
            "columns or a list of rows."
        ) from None


def rows_to_columns(rows: list) -> dict[Any, list]:
    """Turns a list of dicts into a dict of lists, with None where a row lacks a key."""
    # Asking for `keys` makes a row that is not a dict fail, where iterating over it might not.
    names = dict.fromkeys(name for row in rows for name in row.keys())  # noqa: SIM118
    return {name: [row.get(name) for row in rows] for name in names}


def _as_array(values: Any) -> pa.Array:
    """Converts a column to Arrow, and to text if it mixes types, as the ids 851 and "851A" do."""
    try:
        return pa.array(values, from_pandas=True)
    except _MIXED_TYPE_ERRORS:
        return pa.array(map(as_text, values), pa.string())


def write_parquet(path: Path, parts: Iterable[pa.Table]) -> Path:
    """Writes the parts to one Parquet file, and returns its path. Their types are unified."""
    tables = list(parts)
    for table in tables:
        repeated = [name for name, count in Counter(table.column_names).items() if count > 1]
        if repeated:
            raise UserError(f"A table has several columns named {repeated[0]!r}. Keep one of them.")
    with path.open("wb") as file:
        try:
            pq.write_table(pa.concat_tables(tables, promote_options="permissive"), file)
        except pa.ArrowNotImplementedError as error:
            raise UserError(f"The table has a column to leave out: {error}") from None
    return path


def open_parquet(db: Connection, path: Path, label: str) -> Table:
    """Opens the Parquet file at `path`, which messages call `label`."""
    relation = f"read_parquet({literal(glob.escape(str(path)))}, hive_partitioning = false)"
    described = db.execute(f"DESCRIBE FROM {relation}").fetchall()
    column_types = [column_type for _, column_type, *_ in described]
    # The names come from Arrow, since DuckDB renames columns that differ only in case.
    with path.open("rb") as file:
        names = pq.read_schema(file).names
    columns = []
    for index, (name, column_type) in enumerate(zip(names, column_types, strict=True)):
        alias = f"c{index}"
        columns.append(Column(name, _text_sql(alias, column_type), alias))
    aliases = ", ".join(column.original for column in columns)
    return Table(label, f"{relation} AS file({aliases})", tuple(columns), "parquet")


def _text_sql(column: str, column_type: str) -> str:
    """Returns SQL that converts a column of this DuckDB type to text, or to NULL if it is blank."""
    if column_type.endswith("]"):
        # A list gets chr(31) between its values, and chr(30) for a missing one.
        element_type = column_type[: column_type.rindex("[")]
        element = _text_sql("v", element_type)
        values = f"list_transform({column}, lambda v: coalesce({element}, chr(30)))"
        return f"nullif(array_to_string({values}, chr(31)), '')"
    if column_type in ("FLOAT", "DOUBLE"):
        return whole_number(f"nullif({column}, 'NaN')::VARCHAR")
    if column_type == "BLOB":
        return trimmed(f"decode({column})")
    if column_type == "VARCHAR":
        return trimmed(column)
    return f"{column}::VARCHAR"
