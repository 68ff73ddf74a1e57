"""Lists a row's items in one row again, in the table that `rows.py` describes.

This concerns a run whose log had several items in a row, such as a basket or a whole request. A run
that is trained on the written log must take the same lists, since the service's callers send them.
"""

from bst_jax.data.reading.spelling import LIST_GAP, LIST_JOINER
from bst_jax.data.reading.sql import first_row, literal
from bst_jax.service.journal_log.rows import Rows

_JOINER = literal(LIST_JOINER)
_LISTS = "rows WHERE file = 'events' GROUP BY line, time"


def join_lists(rows: Rows) -> None:
    """Joins the events that came in one row, and writes their labels as the run's log did."""
    schema = rows.coder.store.schema
    conventions = schema.conventions
    if not conventions.item_separator:
        return
    names = rows.coder.data.columns
    separator = literal(conventions.item_separator)
    item = rows.require_column(names.item)
    shown = rows.require_column(names.shown_items or names.item)
    cells = {column: _shared_or_listed(rows, column) for column in rows.names}

    for column in filter(None, map(rows.column, conventions.label_lists)):
        cells[column] = _listed(column)
    for column in filter(None, map(rows.column, conventions.clicked_lists)):
        is_clicked = f"list_contains(positives, '{column}')"
        cells[column] = f"string_agg({item}, {separator} ORDER BY id) FILTER ({is_clicked})"
    listed_item = item
    if conventions.marked_items:
        label = rows.require_column(schema.label_column)
        listed_item = f"{item} || '-' || {label}"
        cells[label] = "NULL"
    cells[item] = "NULL"
    cells[shown] = f"string_agg({listed_item}, {separator} ORDER BY id)"

    columns = ", ".join(f"({cell})::VARCHAR AS {column}_list" for column, cell in cells.items())
    rows.db.execute(f"CREATE TABLE lists AS SELECT min(id) AS id, time, {columns} FROM {_LISTS}")
    rows.db.execute("DELETE FROM rows WHERE file = 'events'")
    rows.db.execute(f"""INSERT INTO rows (file, id, time, {", ".join(cells)})
        SELECT 'events', * FROM lists""")


def _shared_or_listed(rows: Rows, column: str) -> str:
    """Returns SQL for a list's value in a column, or for its items' values if they can differ."""
    is_shared = f"count(DISTINCT {column}) <= 1 OR bool_or(contains({column}, {_JOINER}))"
    if first_row(rows.db, f"SELECT 1 FROM {_LISTS} HAVING NOT ({is_shared}) LIMIT 1"):
        return _listed(column)
    return f"arg_max({column}, id)"


def _listed(column: str) -> str:
    return f"string_agg(coalesce({column}, {literal(LIST_GAP)}), {_JOINER} ORDER BY id)"
