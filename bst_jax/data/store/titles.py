"""This module looks up the titles of a few items, so that a report can show them to a person.

The store keeps no titles, so they are read from the log's files again.
"""

from contextlib import suppress
from typing import Any

from bst_jax.core.errors import UserError
from bst_jax.data.reading.log import expected_columns
from bst_jax.data.reading.reader import reading
from bst_jax.data.reading.sources import Source
from bst_jax.data.reading.spelling import LIST_JOINER
from bst_jax.data.store.log_files import log_files
from bst_jax.settings import DataSettings

# These are the columns that may hold a title, best first, in each table that is searched. In the
# log itself, a column "name" may be a person's.
_TITLE_COLUMNS = {
    "items": ("title", "item_title", "item_name", "product_name", "name", "description"),
    "events": ("title", "item_title", "item_name", "product_name", "description"),
}
MAX_TABLE_BYTES = 200_000_000  # A larger table is not read a second time.


def read_item_titles(ids: list[str], data: DataSettings, tables: dict[str, Any]) -> dict[str, str]:
    """Returns the titles that can be found for these items, by their id.

    They come from the table of items, or else from the log. Files that have been removed since the
    store was built give no titles, and no error. `tables` holds any tables that were given in
    memory, as in `prepare.prepare_tables`.
    """
    with suppress(UserError), log_files(data, tables, None) as files:
        for role in _TITLE_COLUMNS:
            source = files.sources.get(role)
            if not source or sum(path.stat().st_size for path in source.paths) > MAX_TABLE_BYTES:
                continue
            titles = _read_titles(source, role, data, ids)
            if titles:
                return titles
    return {}


def _read_titles(source: Source, role: str, data: DataSettings, ids: list[str]) -> dict[str, str]:
    """Returns each item's commonest title in one table. It is empty without a column of titles."""
    with reading(data, source.label()) as reader:
        table = reader.open(source, expected_columns(data), role)
        for name in _TITLE_COLUMNS[role]:
            title_column = table.find(name, "titles")
            if title_column:
                break
        else:
            return {}
        item_column = table.require(data.columns.item, "data.columns.item")
        reader.load("titles", table, {"item": item_column, "title": title_column})
        query = """SELECT item, mode(title ORDER BY title) FROM titles
            WHERE item IN (SELECT unnest(?)) AND title IS NOT NULL GROUP BY item"""
        rows = reader.db.execute(query, [ids]).fetchall()
    return {item: title.replace(LIST_JOINER, ", ") for item, title in rows}
