"""The titles of a few items, for a person to read. The store keeps none, so the files are read."""

from contextlib import suppress
from typing import Any

from bst_jax.core.errors import UserError
from bst_jax.data.reading.log import expected_columns
from bst_jax.data.reading.reader import Reader, reading
from bst_jax.data.reading.spelling import LIST_JOINER
from bst_jax.data.reading.tables import Table
from bst_jax.data.store.prepare import log_files
from bst_jax.settings import DataSettings

_NAMES = ("title", "item_title", "item_name", "product_name", "name", "description")
_LOG_NAMES = tuple(name for name in _NAMES if name != "name")  # That may be a person's.
MOST_BYTES = 200_000_000  # A larger table is not read a second time.


def titles_of(ids: list[str], data: DataSettings, tables: dict[str, Any]) -> dict[str, str]:
    """From the table of items, or else from the log. Files that have gone since give none."""
    with suppress(UserError), log_files(data, tables, None) as files:
        for role, names in (("items", _NAMES), ("events", _LOG_NAMES)):
            source = files.sources.get(role)
            if source and sum(path.stat().st_size for path in source.paths) <= MOST_BYTES:
                with reading(data, source.label()) as reader:
                    table = reader.open(source, expected_columns(data), role)
                    if found := _titles_in(reader, table, data.columns.item, names, ids):
                        return found
    return {}


def _titles_in(
    reader: Reader, table: Table, item: str, names: tuple[str, ...], ids: list[str]
) -> dict[str, str]:
    if not (title := next(filter(None, (table.find(name, "titles") for name in names)), None)):
        return {}
    select = {"item": table.require(item, "data.columns.item"), "title": title}
    reader.load("titles", table, select)
    query = """SELECT item, mode(title ORDER BY title) FROM titles
        WHERE item IN (SELECT unnest(?)) AND title IS NOT NULL GROUP BY item"""
    found = reader.db.execute(query, [ids]).fetchall()
    return {item: title.replace(LIST_JOINER, ", ") for item, title in found}
