"""Takes the columns out of a table in memory, for `plain.py`.

A live request usually brings Python's own values. Converting a few of them to Arrow and back would
take as long as the model does, so a list that Arrow would give back unchanged stays a list.
"""

from types import NoneType
from typing import Any, TypeAlias

import pyarrow as pa

from bst_jax.data.reading.tables import MAX_FIELD_BYTES
from bst_jax.data.reading.typed import as_arrow, rows_to_columns

Cells: TypeAlias = list | pa.Array | pa.ChunkedArray


def given_columns(given: Any, name: str) -> list[tuple[str, Cells]]:
    """Returns the name and the cells of each column of a table, which errors call `name`."""
    if isinstance(given, list) and all(type(row) is dict for row in given):
        given = rows_to_columns(given)
    if not _is_dict_of_lists(given):
        table = as_arrow(given, name)
        return list(zip(table.column_names, table.columns, strict=True))
    return [
        (column, values if _is_simple(values) else as_arrow({column: values}, name).column(0))
        for column, values in given.items()
    ]


def _is_dict_of_lists(given: Any) -> bool:
    """Returns whether this is a dict from names to lists that all have the same length."""
    if type(given) is not dict:
        return False
    has_lists = all(type(key) is str and type(values) is list for key, values in given.items())
    return has_lists and len(set(map(len, given.values()))) == 1


def _is_simple(values: list) -> bool:
    """Returns whether a list has only booleans, floats, integers or ASCII texts, besides blanks."""
    types = set(map(type, values)) - {NoneType}
    if types == {str}:
        text = "".join(filter(None, values))
        return text.isascii() and len(text) <= MAX_FIELD_BYTES
    if types == {int}:
        return max(map(abs, filter(None, values)), default=0) < 2**63
    return types in ({float}, {bool}, set())
