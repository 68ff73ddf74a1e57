"""Requests: the rows that were shown together. They share a user, an id and a moment."""

from bst_jax.data.reading.sql import Connection, first_row
from bst_jax.data.reading.tables import Table
from bst_jax.settings import ColumnNames, DataSettings

LONGEST_PAUSE = 1800 * 10**6  # An id that comes back after a longer one is a new request's.
_PLACES = ("position", "display_position", "slot", "rank")


def request_columns(events: Table, data: DataSettings, required: bool = True) -> dict[str, str]:
    """SQL for `request` and, if a column gives each row's place in it, for `shown`."""
    name, key = data.columns.request, "data.columns.request"
    find = events.require if required and name != ColumnNames.request else events.find
    if not (name and (request := find(name, key))):
        return {}
    shown = next(filter(None, (events.find(place, key) for place in _PLACES)), None)
    return {"request": request} | ({"shown": shown} if shown else {})


def shows_lists(db: Connection) -> bool:
    """Whether training's requests have two rows or more. An id may also be that of a single row."""
    query = """SELECT count(*) >= 2 * count(DISTINCT hash(user_id, time, request_text))
        FROM split_events WHERE split = 0"""
    return first_row(db, query)[0]


def start_together(db: Connection, table: str) -> int:
    """Gives a request's rows the time of its first, so that none is in another's past.

    The table `moved` gets the `line` and the `lag` of the rows that were later. It counts them.
    """
    request = "user_id, request_text"
    own = f"OVER (PARTITION BY {request} ORDER BY time)"
    db.execute(f"""CREATE TABLE moved AS
        SELECT line, time - max(start) {own} AS lag FROM (
            SELECT rowid AS line, {request}, time,
                if(time - lag(time) {own} <= {LONGEST_PAUSE}, NULL, time) AS start
            FROM {table} SEMI JOIN (
                SELECT {request} FROM {table} GROUP BY ALL HAVING min(time) < max(time)
            ) USING ({request}))
        QUALIFY lag > 0""")
    db.execute(f"UPDATE {table} SET time = time - lag FROM moved WHERE {table}.rowid = line")
    return first_row(db, "SELECT count(*) FROM moved")[0]
