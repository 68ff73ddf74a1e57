"""This module fills the cells that a shop's export leaves blank on a purchase order's later lines.

Such an export has a line for each item, but states the rest only once:

    order   user   time         status     item
    1001    u1     2024-03-01   refunded   a
                                           b      <- a continuation line
    1002    u2     2024-03-02              c

A *continuation line* has an item, but no user and no time. Unless it is filled, it is dropped.
These functions change the table `raw_events`, before any row is dropped.
"""

import re
from typing import NamedTuple

from bst_jax.data.reading.spelling import plain_name
from bst_jax.data.reading.sql import Connection, first_row
from bst_jax.data.reading.tables import Column, Table

# The plain names of a column of order numbers.
_ORDER_COLUMN = r"(order|invoice|basket|receipt|transaction)(id|no\.?|nr|number|#)?"
_IS_CONTINUATION = "(user_id IS NULL AND time IS NULL AND bad_time IS NULL AND item_id IS NOT NULL)"
_SAMPLE_ROWS = 100_000
# Without order numbers, continuation lines must exceed this share of the rows to seem intended.
_MIN_CONTINUATION_SHARE = 0.2
# If more of the order numbers than this have several users, the column is a rank or a flag.
_MAX_SHARED_ORDERS = 0.05


class Filling(NamedTuple):
    """A `Filling` is the result of `fill_orders`.

    Attributes:
        has_order_lines: Whether the log is written with continuation lines.
        incomplete_rows: The number of rows that still lack a user or a time.
        notes: A sentence on the rows that were filled, if there are any.
    """

    has_order_lines: bool
    incomplete_rows: int
    notes: tuple[str, ...]


def order_column(events: Table) -> Column | None:
    """Returns the first column that is named like an order number, such as `InvoiceNo`."""
    for column in events.columns:
        if re.fullmatch(_ORDER_COLUMN, plain_name(column.name)):
            return column
    return None


def order_key_sql(events: Table) -> str:
    """Returns SQL for a hash of a row's order number, which is NULL if it has none."""
    column = order_column(events)
    if not column:
        return "NULL::UBIGINT"
    text = f"nullif(({column.original or column.text})::VARCHAR, '')"
    return f"CASE WHEN {text} IS NOT NULL THEN hash({text}) END"


def fill_orders(
    db: Connection,
    columns: list[str],
    exclusion_columns: list[str],
    known_order_lines: bool,
    may_infer: bool,
) -> Filling:
    """Gives the later lines of each order what only its first line states.

    Args:
        db: The database with `raw_events`.
        columns: All the columns of `raw_events`.
        exclusion_columns: Those that say whether a row is excluded, for example as a refund.
        known_order_lines: Whether the log is already known to have continuation lines.
        may_infer: Whether that may be inferred from these rows. A short history has too few.
    """
    incomplete_before = _count_incomplete_rows(db)
    incomplete = incomplete_before
    has_order_lines = known_order_lines
    if incomplete and may_infer and not has_order_lines:
        has_order_lines = _has_continuation_lines(db)
    if incomplete and has_order_lines:
        _fill_from_line_above(db, columns)
        incomplete = _count_incomplete_rows(db)
    has_changed = _fill_from_same_order(db, exclusion_columns, has_incomplete_rows=incomplete > 0)
    if has_changed and incomplete:
        incomplete = _count_incomplete_rows(db)

    filled = incomplete_before - incomplete
    note = f"Gave {filled:,} row(s) the user or the time of their order's first line."
    return Filling(has_order_lines, incomplete, (note,) if filled else ())


def blanks_repeat_user_above(db: Connection) -> bool:
    """Says whether a blank user seems to mean "the same as above", rather than a guest.

    Most rows without a user then have the time of the last row with one. That says nothing where
    other users' rows have that time too, as in a log of dates.
    """
    among_blanks, among_other_users = first_row(
        db,
        f"""WITH compared AS (
            SELECT
                user_id,
                lag(user_id IGNORE NULLS) OVER in_file AS user_above,
                (time = lag(if(user_id IS NULL, NULL, time) IGNORE NULLS) OVER in_file
                    IS TRUE)::INT AS has_time_above
            FROM raw_events
            WHERE rowid < {_SAMPLE_ROWS}
            WINDOW in_file AS (ORDER BY rowid))
        SELECT
            coalesce(avg(has_time_above) FILTER (user_id IS NULL), 0),
            coalesce(avg(has_time_above) FILTER (user_id != user_above), 0)
        FROM compared""",
    )
    return among_blanks > 0.5 and among_other_users < among_blanks / 2


def _count_incomplete_rows(db: Connection) -> int:
    """Counts the rows that lack a user or a time."""
    query = "SELECT count(*) FROM raw_events WHERE user_id IS NULL OR time IS NULL"
    return first_row(db, query)[0]


def _has_continuation_lines(db: Connection) -> bool:
    """Says whether the rows without a user and a time continue an order, or are damaged."""
    query = f"SELECT count_if({_IS_CONTINUATION}), count(*), count(order_key) FROM raw_events"
    continuations, rows, numbered_rows = first_row(db, query)
    if not continuations:
        return False
    if not numbered_rows and continuations <= _MIN_CONTINUATION_SHARE * rows:
        return False
    # If a log mostly repeats the user and the time on an order's later lines, a blank is damage.
    (repeats,) = first_row(
        db,
        f"""WITH compared AS (
            SELECT user_id = lag(user_id) OVER ()
                AND time = lag(time) OVER ()
                AND order_key IS NOT DISTINCT FROM lag(order_key) OVER () AS repeats_above
            FROM raw_events
            WHERE rowid < {_SAMPLE_ROWS})
        SELECT coalesce(count_if(repeats_above), 0) FROM compared""",
    )
    return repeats / min(rows, _SAMPLE_ROWS) < continuations / rows


def _fill_from_line_above(db: Connection, columns: list[str]) -> None:
    """Fills each continuation line from the nearest line above it that is not a continuation.

    Only those `columns` are filled that are blank in every continuation line.
    """
    count_each = ", ".join(f"count({name})" for name in columns)
    counts = first_row(db, f"SELECT {count_each} FROM raw_events WHERE {_IS_CONTINUATION}")
    blank_columns = [name for name, count in zip(columns, counts, strict=True) if not count]
    same_order = """first_line.time IS NOT NULL AND this_line.part = first_line.part
        AND (this_line.order_key IS NULL OR this_line.order_key = first_line.order_key)"""
    replacements = ", ".join(
        f"CASE WHEN {same_order} THEN first_line.{name} ELSE this_line.{name} END AS {name}"
        for name in blank_columns
    )
    numbered_rows = "SELECT rowid AS row_index, * FROM raw_events"
    db.execute(f"""
        CREATE OR REPLACE TABLE raw_events AS
        SELECT this_line.* EXCLUDE row_index REPLACE ({replacements})
        FROM ({numbered_rows}) AS this_line
        ASOF LEFT JOIN ({numbered_rows} WHERE NOT {_IS_CONTINUATION}) AS first_line
            ON this_line.row_index >= first_line.row_index
        ORDER BY this_line.row_index""")


def _fill_from_same_order(
    db: Connection, exclusion_columns: list[str], has_incomplete_rows: bool
) -> bool:
    """Gives each line the user, the time and the exclusions of its order, where it lacks them.

    An order is the lines with one order number or, if there are none, with one user and time.
    An exclusion, such as a cancellation, applies to the whole order if only orders' first lines
    fill in its column.

    Returns:
        Whether `raw_events` was rewritten.
    """
    measures = ["count(order_key) > 0"]
    measures += [f"bool_or({name}) AND count({name}) < count(*)" for name in exclusion_columns]
    has_numbers, *are_partial = first_row(db, f"SELECT {', '.join(measures)} FROM raw_events")
    # These exclusions apply to some rows, and have a blank cell in others.
    partial_columns = [
        name for name, is_partial in zip(exclusion_columns, are_partial, strict=True) if is_partial
    ]
    if not (partial_columns or (has_numbers and has_incomplete_rows)):
        return False

    order_id = "order_key" if has_numbers else "if(user_id IS NULL, NULL, hash(user_id, time))"
    lines = f"(SELECT rowid AS row_index, {order_id} AS order_id, * FROM raw_events)"
    _summarise_orders(db, lines, partial_columns)
    measures = ["avg(has_several_users::INT)"]
    measures += [f"bool_or({name}_on_later_line)" for name in partial_columns]
    shared_orders, *on_later_lines = first_row(db, f"SELECT {', '.join(measures)} FROM orders")
    if shared_orders is None or shared_orders > _MAX_SHARED_ORDERS:
        return False

    filled_columns = ["user_id"]
    for name, is_on_later_lines in zip(partial_columns, on_later_lines, strict=True):
        if not is_on_later_lines:
            filled_columns.append(name)
    replacements = [f"coalesce(lines.{name}, orders.{name}) AS {name}" for name in filled_columns]
    # A time that did not parse is not a blank, and is not filled.
    replacements.append("coalesce(lines.time, if(bad_time IS NULL, orders.time, NULL)) AS time")
    db.execute(f"""
        CREATE OR REPLACE TABLE raw_events AS
        SELECT lines.* EXCLUDE (row_index, order_id) REPLACE ({", ".join(replacements)})
        FROM {lines} AS lines
        LEFT JOIN (FROM orders WHERE NOT has_several_users) AS orders USING (part, order_id)
        ORDER BY row_index""")
    return True


def _summarise_orders(db: Connection, lines: str, exclusion_columns: list[str]) -> None:
    """Makes the table `orders`, with a row for each `order_id` of each file.

    It has the order's user and time, and whether it `has_several_users`. For each exclusion, it
    says whether that applies to any line, and whether a line after the first fills in its column.
    """
    columns = [
        "min(user_id) AS user_id",
        "min(time) AS time",
        "min(user_id) < max(user_id) IS TRUE AS has_several_users",
    ]
    for name in exclusion_columns:
        last_stated = f"max(row_index) FILTER ({name} IS NOT NULL)"
        columns.append(f"bool_or({name}) AS {name}")
        columns.append(f"{last_stated} > min(row_index) AS {name}_on_later_line")
    db.execute(f"""
        CREATE TABLE orders AS
        SELECT part, order_id, {", ".join(columns)}
        FROM {lines}
        WHERE order_id IS NOT NULL
        GROUP BY part, order_id""")
