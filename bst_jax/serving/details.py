"""Reads the argument `details`: titles and other columns of items, to be added to a result."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bst_jax.core.errors import UserError
from bst_jax.data.reading.reader import reading
from bst_jax.data.reading.spelling import as_texts, plain_name
from bst_jax.data.store.coding import Texts
from bst_jax.serving.coder import Coder
from bst_jax.serving.rows import open_input


class Details:
    """`Details` are a given table's columns, with one row for each item of a catalogue.

    An item that the table lists twice gets its first row, and one that it lacks gets nulls.
    """

    def __init__(self, coder: Coder, given: Any, item_ids: pa.Array | pa.ChunkedArray) -> None:
        """Reads the table `given` for the catalogue's `item_ids`. None gives no columns."""
        self._spelling = coder.spelling
        self._table = pa.table({}) if given is None else _read_details(coder, given, item_ids)

    def texts(self, name: str) -> Texts | None:
        """Returns the column that `cap_by` names, in the run's spelling, if there is one."""
        for column_name, column in zip(self._table.column_names, self._table.columns, strict=True):
            if plain_name(column_name) != plain_name(name):
                continue
            if pa.types.is_nested(column.type):
                raise UserError(
                    f"cap_by is {name!r}, which holds lists. Give a column of one value."
                )
            return self._spelling.for_column(name).values(as_texts(column.to_pylist()))
        return None

    def add_to(self, rows: pa.Table, item_indices: np.ndarray) -> pa.Table:
        """Returns some rows with the details of their items, which have these catalogue indices.

        A column whose name is taken in the result gets a prefix: `rank` becomes `item_rank`.
        """
        for name, column in zip(self._table.column_names, self._table.columns, strict=True):
            while name in (*rows.column_names, "score"):
                name = f"item_{name}"
            rows = rows.append_column(name, column.take(item_indices))
        return rows


def _read_details(coder: Coder, given: Any, item_ids: pa.Array | pa.ChunkedArray) -> pa.Table:
    """Returns the given table without its ids, with a row for each of `item_ids`."""
    item_column = coder.data.columns.item
    with reading(coder.data, "details") as reader:
        table = open_input(reader, coder, given, "details")
        select = {"item_id": table.require(item_column, "data.columns.item")}
        id_names = {plain_name(item_column), plain_name("item_id")}
        names: list[str] = []
        for column in table.columns:
            if column.original and plain_name(column.name) not in id_names:
                select[f"original_{len(names)}"] = column.original
                names.append(column.name)
        reader.load("input", table, select)
        listed_ids, *columns = reader.db.sql("FROM input").to_arrow_table().columns

    # The table may write 2.0 for the run's id 2, so ids are matched in the run's spelling.
    rows = pc.index_in(_as_run_spells(coder, item_ids), _as_run_spells(coder, listed_ids))
    if rows.null_count == len(item_ids):
        raise UserError(
            f"{table.label} has none of the items, such as {item_ids[0].as_py()[:40]!r}. Give a "
            "table with the run's item ids."
        )
    return pa.table([column.take(rows) for column in columns], names)


def _as_run_spells(coder: Coder, item_ids: pa.Array | pa.ChunkedArray) -> pa.ChunkedArray:
    numbers = coder.vocabularies["item"].lookup(item_ids.to_pylist())
    run_ids = coder.store.item_ids.take(pa.array(numbers, mask=numbers < 0))
    return pc.coalesce(run_ids, item_ids.cast(run_ids.type))
