"""Requests: the rows that were shown together. They share a user, an id and a moment."""

from bst_jax.core.errors import UserError
from bst_jax.data.reading.exclusions import PLACEHOLDER, Exclusion
from bst_jax.data.reading.spelling import is_literal
from bst_jax.data.reading.sql import Connection, first_row, literal
from bst_jax.data.reading.tables import Column, Table
from bst_jax.settings import ColumnNames, DataSettings

LONGEST_PAUSE = 1800 * 10**6  # An id that comes back after a longer one is a new request's.
_FEWEST_SHARING_USERS = 3  # of a placeholder
_MOST_PLACEHOLDERS = 5  # More shared ids are numbers that start again for each user.
_TIMES_AS_OFTEN = 5  # as other ids' rows, a placeholder's lie after their request's start
_POSITION_NAMES = ("position", "display_position", "slot", "rank")


def request_columns(
    events: Table, data: DataSettings, required: bool = True, otherwise: str = ""
) -> dict[str, str]:
    """SQL for `request` and, if a column gives each row's place in it, for `shown`.

    `otherwise` is SQL for the request of a table that lacks the column.
    """
    request = request_sql(events, data, required) or otherwise
    if not (request and data.columns.request):
        return {}
    position = position_column(events, data, required)
    return {"request": request} | ({"shown": position.text} if position else {})


def request_sql(events: Table, data: DataSettings, required: bool = True) -> str | None:
    """SQL for the request's id, if the table has one. A placeholder such as `(not set)` is none."""
    name = data.columns.request
    is_stated = name != ColumnNames.request
    find = events.require_column if required and is_stated else events.column
    if not (name and (column := find(name, "data.columns.request"))):
        return None
    placeholder = Exclusion(name, f"{PLACEHOLDER}|-1", [*map(str, data.literal_values)], "")
    return f"if({placeholder.sql(column)}, NULL, {column.text})"


def position_column(events: Table, data: DataSettings, required: bool = True) -> Column | None:
    name = data.columns.position
    key = "data.columns.position"
    if name == ColumnNames.position:
        return next(filter(None, (events.column(usual, key) for usual in _POSITION_NAMES)), None)
    if not name:
        return None
    return events.require_column(name, key) if required else events.column(name, key)


def shows_lists(db: Connection) -> bool:
    """Whether training's requests have two rows or more on average. An id may be a single row's."""
    query = """SELECT count(*) >= 2 * count(DISTINCT hash(user_id, time, request_text))
        FROM split_events WHERE split = 0"""
    return first_row(db, query)[0]


def start_together(db: Connection, table: str, timed: bool = True, shown: str = "true") -> int:
    """Gives a request's rows the time of its first, so that none is in another's past.

    A request that begins while its user's last one goes on gets that time too, or it would see the
    later rows. Only the rows that are `shown` move. The table `moved` gets their `line` and
    `shift`, and their number is returned.
    """
    rows = f"(SELECT rowid AS line, * FROM {table} WHERE {shown})"
    in_request = "PARTITION BY user_id, request_text ORDER BY time"
    goes_on = f"time - lag(time) OVER ({in_request}) <= {LONGEST_PAUSE if timed else 2**62}"
    by_start = "PARTITION BY user_id ORDER BY start"
    earlier = f"{by_start} RANGE BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING"
    shared_start = f"max(free_start) OVER ({by_start})" if timed else "start"
    db.execute(f"""CREATE TABLE moved AS WITH
        -- Only these users have a request whose rows differ in their time.
        spread AS (SELECT user_id FROM {rows} WHERE request_text IS NOT NULL
            GROUP BY user_id, request_text HAVING min(time) < max(time)),
        -- A row that begins a request has an opening, and the others take the latest one.
        opened AS (SELECT line, user_id, request_text, time,
                if(request_text IS NOT NULL AND {goes_on}, NULL, time) AS opening
            FROM {rows} SEMI JOIN spread USING (user_id) WHERE time IS NOT NULL),
        started AS (SELECT line, user_id, time, max(opening) OVER ({in_request}) AS start
            FROM opened),
        -- A start is free if no earlier request goes on then. The others take the latest free one.
        freed AS (SELECT *, if(start <= max(time) OVER ({earlier}), NULL, start) AS free_start
            FROM started)
        FROM (SELECT line, time - {shared_start} AS shift FROM freed) WHERE shift > 0""")
    db.execute(f"UPDATE {table} SET time = time - shift FROM moved WHERE {table}.rowid = line")
    return first_row(db, "SELECT count(*) FROM moved")[0]


def refuse_shared_id(db: Connection, name: str, data: DataSettings) -> None:
    """Refuses a request id that behaves like a placeholder, once `start_together` has run.

    Several users have it, and its rows lie apart in time far more often than other ids' rows do.
    """
    if is_literal(data.columns.request, data):
        return
    suspects = db.execute(f"""SELECT request_text
        FROM raw_events WHERE is_impression AND request_text IN (
            SELECT request_text FROM raw_events JOIN moved ON raw_events.rowid = line)
        GROUP BY request_text HAVING count(DISTINCT user_id) >= {_FEWEST_SHARING_USERS}
        ORDER BY count(*) DESC, request_text LIMIT {_MOST_PLACEHOLDERS + 1}""").fetchall()
    ids = [text for (text,) in suspects]
    if not 0 < len(ids) <= _MOST_PLACEHOLDERS:
        return
    is_suspect = f"request_text IN ({', '.join(map(literal, ids))})"
    share, usual = first_row(
        db,
        f"""SELECT avg((shift NOT NULL)::INT) FILTER ({is_suspect}),
            coalesce(avg((shift NOT NULL)::INT) FILTER (NOT {is_suspect}), 0)
        FROM raw_events LEFT JOIN moved ON raw_events.rowid = line WHERE is_impression""",
    )
    if share > _TIMES_AS_OFTEN * usual:
        column = data.columns.request
        raise UserError(
            f"{name} has the request id {' and '.join(repr(text[:40]) for text in ids)} in rows "
            "of several users and times, so it seems to be a placeholder. To read it as no id, set "
            f"data.missing_values={','.join(f'{column}={text}' for text in ids)}. If it does name "
            f"requests, list {column} in data.literal_values."
        )


def hide_from_requests(db: Connection, table: str, is_behaviour: str, impressions: str) -> None:
    """Moves behaviour that carries a request's id, and is dated before it, up to its time.

    The request has caused it, whatever the clocks say. Where an id is used again, the event belongs
    to the nearest request.
    """
    db.execute(f"""UPDATE {table} SET time = nearest.time FROM (
        SELECT line, arg_min(request.time, (abs(request.time - event.time), request.time)) AS time
        FROM (SELECT rowid AS line, * FROM {table} WHERE {is_behaviour}) AS event
        JOIN (SELECT DISTINCT user_id, request_text, time FROM {impressions}) AS request
            USING (user_id, request_text)
        GROUP BY line) AS nearest WHERE {table}.rowid = line AND {table}.time < nearest.time""")
