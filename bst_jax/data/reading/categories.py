"""Telling a category that holds lists from one that holds plain names."""

from collections.abc import Iterator
from dataclasses import replace

from bst_jax.data.features import Feature
from bst_jax.data.reading.spelling import Spelling
from bst_jax.data.reading.sql import Connection, first_row


def pooling_categories(
    db: Connection, homes: dict[Feature, str], spelling: Spelling
) -> Iterator[tuple[Feature, str]]:
    """The log's features and their tables. The category is `multi` if any item has a list."""
    for feature, home in homes.items():
        table = "raw_events" if home == "events" else home
        listed = spelling.of_column(feature.column).list_sql("category")
        if feature.field == "category" and _holds_lists(db, table, listed, spelling.separator):
            db.execute(f"""CREATE OR REPLACE TABLE {table} AS
                SELECT * REPLACE ({listed} AS category) FROM {table}""")
            feature = replace(feature, kind="multi")
        yield feature, home


def _holds_lists(db: Connection, table: str, listed: str, separator: str) -> bool:
    """A separator that was set for other columns, such as a space, may be part of plain names.

    It joins lists only if their values recur: there are then fewer of them than of the lists.
    """
    db.execute(f"""CREATE TABLE categories AS
        SELECT category, {listed} AS listed FROM (SELECT DISTINCT category FROM {table})""")
    written, joined, texts, values = first_row(
        db,
        """SELECT bool_or(contains(category, chr(31)) OR
                (listed IS DISTINCT FROM category AND ascii(category) IN (30, 40, 91, 123))),
            bool_or(listed IS DISTINCT FROM category), count(category),
            len(list_distinct(flatten(list(string_split(listed, chr(31)))))) FROM categories""",
    )
    return written or (joined and (separator == Spelling.separator or values < texts))
