"""Titles and other columns of items, which are passed on to an output."""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from bst_jax.core.errors import UserError
from bst_jax.data.reading.reader import reading
from bst_jax.data.reading.spelling import plain_name
from bst_jax.serving.coder import Coder
from bst_jax.serving.rows import open_input


class Details:
    """The first row of each item in a table. Without a table there are no columns."""

    def __init__(self, coder: Coder, given: Any, ids: Any) -> None:
        """Its rows are then those of these `ids`."""
        self._table = pa.table({})
        if given is None:
            return
        with reading(coder.data, "details") as reader:
            table = open_input(reader, coder, given, "details")
            key = table.require(coder.data.columns.item, "data.columns.item")
            ignored = {plain_name(name) for name in (coder.data.columns.item, "item_id")}
            own = [c for c in table.columns if c.original and plain_name(c.name) not in ignored]
            select = {f"original_{at}": column.original for at, column in enumerate(own)}
            reader.load("input", table, {"item_id": key} | select)
            keys, *columns = reader.db.sql("FROM input").to_arrow_table().columns
        places = coder.vocabularies["item"].places(keys.to_pylist())
        known = coder.store.tables["item"]["value"].take(pa.array(places, mask=places < 0))
        rows = pc.index_in(ids, pc.coalesce(known, keys.cast(known.type)))
        if rows.null_count == len(ids):
            raise UserError(
                f"{table.label} has none of the items, such as {ids[0].as_py()[:40]!r}. Give a "
                "table with the run's item ids."
            )
        self._table = pa.table([column.take(rows) for column in columns], [c.name for c in own])

    def column(self, name: str) -> pa.ChunkedArray | None:
        found = (own for own in self._table.column_names if plain_name(own) == plain_name(name))
        return next(map(self._table.column, found), None)

    def joined(self, rows: pa.Table, places: Any) -> pa.Table:
        """`rows`, with the columns of the items at these places."""
        for name, column in zip(self._table.column_names, self._table.columns, strict=True):
            while name in (*rows.column_names, "score"):
                name = f"item_{name}"
            rows = rows.append_column(name, column.take(places))
        return rows
