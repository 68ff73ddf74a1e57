"""Logs in which only an order's first line has its user and time."""

import re

from bst_jax.data.reading.spelling import plain_name
from bst_jax.data.reading.sql import Connection, first_row
from bst_jax.data.reading.tables import Table
from bst_jax.settings import DataSettings

_ORDER = r"(order|invoice|basket|receipt|transaction)(id|no\.?|nr|number|#)?"
_BARE = "(user_id IS NULL AND time IS NULL AND bad_time IS NULL AND item_id IS NOT NULL)"
_SAMPLE_ROWS = 100_000
_HEADS = f"(SELECT rowid AS line, * FROM raw_events WHERE NOT {_BARE})"


def order_sql(events: Table) -> str:
    """A short stand-in for a row's order number, which is only compared with its neighbours'."""
    for column in events.columns:
        if re.fullmatch(_ORDER, plain_name(column.name)):
            text = f"nullif(({column.original or column.text})::VARCHAR, '')"
            return f"CASE WHEN {text} IS NOT NULL THEN (hash({text}) % 65536)::USMALLINT END"
    return "NULL::USMALLINT"


def has_order_lines(db: Connection) -> bool:
    """Without order numbers, the bare lines have to be too many for accidents."""
    query = f"SELECT count_if({_BARE}), count(*), count(order_key) FROM raw_events"
    bare, rows, numbered = first_row(db, query)
    if not bare or (not numbered and bare <= DataSettings.max_bad_fraction * rows):
        return False
    # A log that repeats the user and the time on an order's further lines means no blank so.
    (repeated,) = first_row(
        db,
        f"""SELECT count_if(same) FROM (SELECT user_id = lag(user_id) OVER () AND
            time = lag(time) OVER () AND order_key IS NOT DISTINCT FROM lag(order_key) OVER ()
            AS same FROM raw_events WHERE rowid < {_SAMPLE_ROWS})""",
    )
    return (repeated or 0) / min(rows, _SAMPLE_ROWS) < bare / rows


def fill_down(db: Connection, columns: list[str]) -> None:
    """Further lines get those `columns` of their order's first line that none of them has."""
    counts = ", ".join(f"count({name})" for name in columns)
    filled = zip(
        columns, first_row(db, f"SELECT {counts} FROM raw_events WHERE {_BARE}"), strict=True
    )
    follows = """head.time IS NOT NULL AND own.part = head.part
        AND (own.order_key IS NULL OR own.order_key = head.order_key)"""
    values = ", ".join(
        f"CASE WHEN {follows} THEN head.{name} ELSE own.{name} END AS {name}"
        for name, count in filled
        if not count
    )
    db.execute(f"""CREATE OR REPLACE TABLE raw_events AS
        SELECT own.* EXCLUDE line REPLACE ({values})
        FROM (SELECT rowid AS line, * FROM raw_events) own
        ASOF LEFT JOIN {_HEADS} head ON own.line >= head.line ORDER BY own.line""")


def repeats_are_blank(db: Connection) -> bool:
    """Whether most rows without a user have the time of the last row with one, unlike guests'."""
    (share,) = first_row(
        db,
        f"""SELECT avg((time = above IS TRUE)::INT) FROM (SELECT user_id, time,
            last_value(if(user_id IS NULL, NULL, time) IGNORE NULLS) OVER (ORDER BY rowid) AS above
            FROM raw_events WHERE rowid < {_SAMPLE_ROWS}) WHERE user_id IS NULL""",
    )
    return (share or 0) > 0.5
