"""Tables whose columns have types: Parquet files, and other tables on their way to one."""

import glob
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

ARROW_READERS: dict[str, Callable[[Any], pa.Table]] = {
    "feather": feather.read_table,
    "arrow stream": lambda file: pa.ipc.open_stream(file).read_all(),
    "orc": orc.read_table,
}
_MIXED = (pa.ArrowException, TypeError, OverflowError)


def as_arrow(table: Any, label: str) -> pa.Table:
    """An Arrow table from pandas, Polars or Arrow, a dict of columns, or a list of rows."""
    try:
        if isinstance(table, list):
            names = dict.fromkeys(name for row in table for name in row.keys())  # noqa: SIM118
            table = {name: [row.get(name) for row in table] for name in names}
        try:
            arrow = pa.table(table)
        except _MIXED:
            arrow = pa.table({str(name): _as_array(values) for name, values in table.items()})
        for place, field in enumerate(arrow.schema):
            # Parquet cannot hold the ranges that pandas' `cut` and `qcut` give.
            if "pandas.interval" in str(field.type):
                texts = pa.array(map(as_text, table[field.name]), pa.string())
                arrow = arrow.set_column(place, field.name, texts)
        return arrow
    except (*_MIXED, ValueError, AttributeError) as error:
        raise UserError(
            f"{label} is no table ({error}). Give a pandas, Polars or Arrow table, a dict of "
            "columns or a list of rows."
        ) from None


def _as_array(values: Any) -> pa.Array:
    """A column may mix types, as the ids 85123 and "85123A" do in a frame from a workbook."""
    try:
        return pa.array(values, from_pandas=True)
    except _MIXED:
        return pa.array(map(as_text, values), pa.string())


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
        inner = _as_text("v", kind[: kind.rindex("[")])
        values = f"list_transform({column}, lambda v: coalesce({inner}, chr(30)))"
        return f"nullif(array_to_string({values}, chr(31)), '')"
    if kind in ("FLOAT", "DOUBLE"):
        return whole_number(f"nullif({column}, 'NaN')::VARCHAR")
    if kind == "BLOB":
        return trimmed(f"decode({column})")
    return trimmed(column) if kind == "VARCHAR" else f"{column}::VARCHAR"
