"""Logs in which only an order's first line has its user, its time or its status."""

import re

from bst_jax.data.reading.spelling import plain_name
from bst_jax.data.reading.sql import Connection, first_row
from bst_jax.data.reading.tables import Column, Table

_ORDER = r"(order|invoice|basket|receipt|transaction)(id|no\.?|nr|number|#)?"
_BARE = "(user_id IS NULL AND time IS NULL AND bad_time IS NULL AND item_id IS NOT NULL)"
_SAMPLE_ROWS = 100_000
_MANY_BARE = 0.2  # of the rows
_HEADS = f"(SELECT rowid AS line, * FROM raw_events WHERE NOT {_BARE})"


def order_column(events: Table) -> Column | None:
    return next((c for c in events.columns if re.fullmatch(_ORDER, plain_name(c.name))), None)


def order_sql(events: Table) -> str:
    """A short stand-in for a row's order number."""
    if not (column := order_column(events)):
        return "NULL::UBIGINT"
    text = f"nullif(({column.original or column.text})::VARCHAR, '')"
    return f"CASE WHEN {text} IS NOT NULL THEN hash({text}) END"


def has_order_lines(db: Connection) -> bool:
    """Without order numbers, the bare lines have to be too many for accidents."""
    query = f"SELECT count_if({_BARE}), count(*), count(order_key) FROM raw_events"
    bare, rows, numbered = first_row(db, query)
    if not bare or (not numbered and bare <= _MANY_BARE * rows):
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
    """Bare lines get those `columns` of their order's first line that none of them has."""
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


def count_lacking(db: Connection) -> int:
    return first_row(db, "SELECT count(*) FROM raw_events WHERE user_id IS NULL OR time IS NULL")[0]


def fill_within_orders(db: Connection, marks: list[str]) -> None:
    """Lines get the user and the time of their order number, and the `marks` of its first line.

    A mark, such as a cancellation, is the order's if no further line has its column filled in.
    Without numbers, an order is the lines of one user and time.
    """
    partial = (f"bool_or({mark}) AND count({mark}) < count(*)" for mark in marks)
    numbered, *gapped = first_row(
        db, f"SELECT {', '.join(['count(order_key) > 0', *partial])} FROM raw_events"
    )
    marks = [mark for mark, has_gaps in zip(marks, gapped, strict=True) if has_gaps]
    if not (marks or (numbered and count_lacking(db))):
        return
    key = "order_key" if numbered else "if(user_id IS NULL, NULL, hash(user_id, time))"
    lines = f"(SELECT rowid AS line, {key} AS number, * FROM raw_events)"
    of_marks = "".join(
        f", bool_or({m}) AS {m}, max(line) FILTER ({m} IS NOT NULL) > min(line) AS later_{m}"
        for m in marks
    )
    db.execute(f"""CREATE TABLE orders AS SELECT part, number, min(user_id) AS user_id,
        min(time) AS time, min(user_id) < max(user_id) IS TRUE AS shared {of_marks}
        FROM {lines} WHERE number IS NOT NULL GROUP BY part, number""")
    measures = ", ".join(["avg(shared::INT)", *(f"bool_or(later_{m})" for m in marks)])
    shared, *later = first_row(db, f"SELECT {measures} FROM orders")
    if shared is None or shared > 0.05:  # Numbers that users share are a rank or a flag.
        return
    names = ["user_id", *(mark for mark, own in zip(marks, later, strict=True) if not own)]
    values = ", ".join(f"coalesce(own.{name}, orders.{name}) AS {name}" for name in names)
    db.execute(f"""CREATE OR REPLACE TABLE raw_events AS SELECT own.* EXCLUDE (line, number)
        REPLACE ({values}, coalesce(own.time, if(bad_time IS NULL, orders.time, NULL)) AS time)
        FROM {lines} own LEFT JOIN (FROM orders WHERE NOT shared) orders USING (part, number)
        ORDER BY line""")


def repeats_are_blank(db: Connection) -> bool:
    """Whether most rows without a user have the time of the last row with one, unlike guests'.

    That says nothing where other users' rows have it too, as in a log of dates.
    """
    blank, others = first_row(
        db,
        f"""SELECT avg(same) FILTER (user_id IS NULL), avg(same) FILTER (user_id != user_above)
        FROM (SELECT user_id, lag(user_id IGNORE NULLS) OVER w AS user_above,
            (time = lag(if(user_id IS NULL, NULL, time) IGNORE NULLS) OVER w IS TRUE)::INT AS same
            FROM raw_events WHERE rowid < {_SAMPLE_ROWS} WINDOW w AS (ORDER BY rowid))""",
    )
    return (blank or 0) > 0.5 and (others or 0) < blank / 2
