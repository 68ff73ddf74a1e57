"""Tables whose columns have types: Parquet files, and data frames on their way to one."""

import glob
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from bst_jax.data.reading.sql import Connection, literal
from bst_jax.data.reading.tables import Column, Table, trimmed, whole_number
from bst_jax.errors import UserError


def as_arrow(table: Any, label: str) -> pa.Table:
    """An Arrow table from pandas, Polars or Arrow, a dict of columns, or a list of rows."""
    try:
        return (
            pa.Table.from_struct_array(pa.array(table))
            if isinstance(table, list)
            else pa.table(table)
        )
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise UserError(
            f"{label} is no table with one type in each column: {error}. Give a pandas, Polars or "
            "Arrow table, and turn mixed columns into text."
        ) from None


def write_parquet(path: Path, parts: Iterable[pa.Table]) -> Path:
    with path.open("wb") as file:
        try:
            pq.write_table(pa.concat_tables(parts, promote_options="permissive"), file)
        except pa.ArrowNotImplementedError as error:
            raise UserError(f"The table has a column to leave out: {error}") from None
    return path


def open_parquet(db: Connection, path: Path, label: str) -> Table:
    relation = f"read_parquet({literal(glob.escape(str(path)))}, hive_partitioning = false)"
    kinds = [row[1] for row in db.execute(f"DESCRIBE FROM {relation}").fetchall()]
    with path.open("rb") as file:  # DuckDB renames columns that differ only in case.
        names = pq.read_schema(file).names
    columns = tuple(
        Column(name, _as_text(f"c{i}", kind), f"c{i}")
        for i, (name, kind) in enumerate(zip(names, kinds, strict=True))
    )
    aliases = ", ".join(column.original for column in columns)
    return Table(label, f"{relation} AS file({aliases})", columns, "parquet")


def _as_text(column: str, kind: str) -> str:
    if kind.endswith("]"):
        values = f"list_transform({column}, lambda v: {_as_text('v', kind[: kind.rindex('[')])})"
        return f"nullif(array_to_string({values}, chr(31)), '')"
    if kind in ("FLOAT", "DOUBLE"):
        return whole_number(f"nullif({column}, 'NaN')::VARCHAR")
    if kind == "BLOB":
        return trimmed(f"decode({column})")
    return trimmed(column) if kind == "VARCHAR" else f"{column}::VARCHAR"
