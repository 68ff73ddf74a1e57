"""This module finds a log's requests, and keeps their labels out of their own histories.

A request is the rows that were shown together, such as one page of results. They share a user and
a request id. A log may still give them different times, for example as each item scrolls into view.
The later rows would then have the earlier ones in their history, labels included, which a model in
service never has. So all rows of a request get the time of its first row.
"""

from bst_jax.core.errors import UserError
from bst_jax.data.reading.exclusions import PLACEHOLDER, Exclusion
from bst_jax.data.reading.spelling import is_literal
from bst_jax.data.reading.sql import Connection, first_row, literal
from bst_jax.data.reading.tables import Column, Table
from bst_jax.settings import ColumnNames, DataSettings

# An id that comes back after a longer pause than this, in microseconds, starts a new request.
LONGEST_PAUSE = 1800 * 10**6
_NO_LIMIT = 2**62
# While data.columns.position has its default, a column with any of these names holds positions.
_POSITION_NAMES = ("position", "display_position", "slot", "rank")

# An id is suspected of being a placeholder if at least this many users share it.
_MIN_PLACEHOLDER_USERS = 3
# If more ids than this are shared, they are numbers that start again for each user.
_MAX_PLACEHOLDERS = 5
# A placeholder's rows lie after their request's start this many times as often as other rows do.
_PLACEHOLDER_MOVE_RATIO = 5


def request_columns(
    events: Table, data: DataSettings, required: bool = True, default_request: str = ""
) -> dict[str, str]:
    """Returns SQL for the extras `request` and `shown`, if the table has them.

    Extras are optional columns. `shown` is a row's display position. A table without requests gets
    neither.

    Args:
        events: The table.
        data: The settings.
        required: Whether to refuse a table that lacks a column which the user has named.
        default_request: SQL for the request id, in case the table has no column for it.
    """
    request = request_sql(events, data, required) or default_request
    if not (request and data.columns.request):
        return {}
    columns = {"request": request}
    if position := position_column(events, data, required):
        columns["shown"] = position.text
    return columns


def request_sql(events: Table, data: DataSettings, required: bool = True) -> str | None:
    """Returns SQL for a row's request id, or None if the table has no such column.

    A placeholder, such as `(not set)` or `-1`, is read as NULL. If `required`, a column that the
    user has named has to exist.
    """
    name = data.columns.request
    if not name:
        return None
    key = "data.columns.request"
    is_stated = name != ColumnNames.request
    if required and is_stated:
        column: Column | None = events.require_column(name, key)
    else:
        column = events.column(name, key)
    if not column:
        return None
    return f"if({placeholder_rule(data).sql(column)}, NULL, {column.text})"


def placeholder_rule(data: DataSettings) -> Exclusion:
    """Returns the rule for the request ids that stand for no request."""
    exempt_values = [str(value) for value in data.literal_values]
    return Exclusion(data.columns.request, f"{PLACEHOLDER}|-1", exempt_values, reason="")


def position_column(events: Table, data: DataSettings, required: bool = True) -> Column | None:
    """Returns the column of display positions, which is found by its name, or else None.

    If `required`, a column that the user has named has to exist.
    """
    name = data.columns.position
    key = "data.columns.position"
    if not name:
        return None
    if name != ColumnNames.position:
        return events.require_column(name, key) if required else events.column(name, key)
    for usual_name in _POSITION_NAMES:
        if column := events.column(usual_name, key):
            return column
    return None


def shows_lists(db: Connection) -> bool:
    """Says whether the training requests have at least two rows on average.

    They may not, since some logs give every row an id of its own. This reads the view
    `split_events`, which `bst_jax.data.store` makes, and in which split 0 is the training rows.
    """
    query = """
        SELECT count(*) >= 2 * count(DISTINCT hash(user_id, time, request_text))
        FROM split_events WHERE split = 0"""
    return first_row(db, query)[0]


def align_request_times(db: Connection, table: str, timed: bool = True, shown: str = "true") -> int:
    """Gives all rows of a request the time of its first row, and returns how many rows moved.

    A user may begin request B while request A still goes on. B then gets A's time too. For example,
    if A has rows at 10:00 and 10:05, and B starts at 10:02, all three get 10:00. Otherwise B would
    have A's second row in its history, though that came later.

    It leaves the table `moved`, with the `row_index` of each moved row, and the `shift` by which
    it was moved back.

    Args:
        db: The database.
        table: The name of a table with `user_id`, `request_text` and `time`, which is updated.
        timed: Whether the times are real. If they only number the rows, no pause ends a request,
            and requests do not overlap.
        shown: SQL for whether a row is an impression. No other row moves.
    """
    impressions = f"(SELECT rowid AS row_index, * FROM {table} WHERE {shown})"
    within_request = "PARTITION BY user_id, request_text ORDER BY time"
    longest_pause = LONGEST_PAUSE if timed else _NO_LIMIT
    continues_request = f"""request_text IS NOT NULL
        AND time - lag(time) OVER ({within_request}) <= {longest_pause}"""
    by_start = "PARTITION BY user_id ORDER BY request_start"
    earlier_requests = f"{by_start} RANGE BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING"
    new_time = f"max(group_start) OVER ({by_start})" if timed else "request_start"
    db.execute(f"""
        CREATE TABLE moved AS WITH
        -- Only these users have a request whose rows differ in their time.
        affected_users AS (
            SELECT user_id FROM {impressions}
            WHERE request_text IS NOT NULL
            GROUP BY user_id, request_text
            HAVING min(time) < max(time)),

        -- `first_row_time` is a row's time if the row begins a request, and otherwise NULL.
        first_rows_marked AS (
            SELECT row_index, user_id, request_text, time,
                if({continues_request}, NULL, time) AS first_row_time
            FROM {impressions} SEMI JOIN affected_users USING (user_id)
            WHERE time IS NOT NULL),

        -- Each row belongs to the latest request that began with its id.
        with_request_start AS (
            SELECT row_index, user_id, time,
                max(first_row_time) OVER ({within_request}) AS request_start
            FROM first_rows_marked),

        -- Overlapping requests form a group. `group_start` is a request's start if it begins a
        -- group, and NULL if an earlier request still goes on then.
        groups_marked AS (
            SELECT *,
                if(request_start <= max(time) OVER ({earlier_requests}), NULL, request_start)
                    AS group_start
            FROM with_request_start),

        shifts AS (SELECT row_index, time - {new_time} AS shift FROM groups_marked)

        FROM shifts WHERE shift > 0""")
    (moved_rows,) = first_row(db, "SELECT count(*) FROM moved")
    if moved_rows:
        db.execute(f"""
            UPDATE {table} SET time = time - moved.shift
            FROM moved WHERE {table}.rowid = moved.row_index""")
    return moved_rows


def refuse_placeholder_ids(db: Connection, name: str, data: DataSettings) -> None:
    """Refuses a request id that behaves like a placeholder, such as a `0` for "no request".

    Several users have such an id, and `align_request_times` has moved its rows far more often than
    those of other ids. `name` is what messages call the log.
    """
    column = data.columns.request
    if is_literal(column, data):
        return
    rows = db.execute(f"""
        WITH moved_requests AS (
            SELECT request_text FROM raw_events JOIN moved ON raw_events.rowid = moved.row_index)
        SELECT request_text FROM raw_events
        WHERE is_impression AND request_text IN (FROM moved_requests)
        GROUP BY request_text
        HAVING count(DISTINCT user_id) >= {_MIN_PLACEHOLDER_USERS}
        ORDER BY count(*) DESC, request_text
        LIMIT {_MAX_PLACEHOLDERS + 1}""").fetchall()
    suspects = [request_id for (request_id,) in rows]
    if not suspects or len(suspects) > _MAX_PLACEHOLDERS:
        return

    is_suspect = f"request_text IN ({', '.join(map(literal, suspects))})"
    moved_share, usual_moved_share = first_row(
        db,
        f"""SELECT
            avg((shift IS NOT NULL)::INT) FILTER ({is_suspect}),
            coalesce(avg((shift IS NOT NULL)::INT) FILTER (NOT {is_suspect}), 0)
        FROM raw_events LEFT JOIN moved ON raw_events.rowid = moved.row_index
        WHERE is_impression""",
    )
    if moved_share > _PLACEHOLDER_MOVE_RATIO * usual_moved_share:
        quoted = " and ".join(repr(request_id[:40]) for request_id in suspects)
        missing_values = ",".join(f"{column}={request_id}" for request_id in suspects)
        raise UserError(
            f"{name} has the request id {quoted} in rows "
            "of several users and times, so it seems to be a placeholder. To read it as no id, set "
            f"data.missing_values={missing_values}. If it does name "
            f"requests, list {column} in data.literal_values."
        )


def move_behaviour_to_requests(
    db: Connection, table: str, is_behaviour: str, impressions: str
) -> None:
    """Moves behaviour that has a request's id, but is dated before that request, up to its time.

    Behaviour is events that only enter histories. The request has caused such an event, whatever
    the clocks say, so the event must not be in the request's history. Where an id is used again,
    the event belongs to the nearest request.

    Args:
        db: The database.
        table: The name of a table with `user_id`, `request_text` and `time`, which is updated.
        is_behaviour: SQL for which of its rows may move.
        impressions: A relation of the requests' rows, with the same three columns.
    """
    behaviour = f"""(
        SELECT rowid AS row_index, user_id, request_text, time
        FROM {table} WHERE {is_behaviour})"""
    requests = f"(SELECT DISTINCT user_id, request_text, time FROM {impressions})"
    db.execute(f"""
        UPDATE {table} SET time = nearest_request.time
        FROM (
            SELECT row_index,
                arg_min(request.time, (abs(request.time - event.time), request.time)) AS time
            FROM {behaviour} AS event JOIN {requests} AS request USING (user_id, request_text)
            GROUP BY row_index
        ) AS nearest_request
        WHERE {table}.rowid = nearest_request.row_index AND {table}.time < nearest_request.time""")
