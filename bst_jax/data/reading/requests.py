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


def start_together(db: Connection, table: str, timed: bool = True, shown: str = "true") -> int:
    """Gives a request's rows the time of its first, so that none is in another's past.

    A request that begins while its user's last one goes on gets that time too, or it would see the
    later rows. Only the rows that are `shown` move. The table `moved` gets their `line` and `lag`,
    and their number is returned.
    """
    request, rows = "user_id, request_text", f"(SELECT rowid AS line, * FROM {table} WHERE {shown})"
    own = f"PARTITION BY {request} ORDER BY time"
    goes_on = f"time - lag(time) OVER ({own}) <= {LONGEST_PAUSE if timed else 2**62}"
    earlier = (
        "PARTITION BY user_id ORDER BY start RANGE BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING"
    )
    first = "max(mark) OVER (PARTITION BY user_id ORDER BY start)" if timed else "start"
    db.execute(f"""CREATE TABLE moved AS WITH
        spread AS (SELECT user_id FROM {rows} WHERE request_text IS NOT NULL
            GROUP BY {request} HAVING min(time) < max(time)),
        marked AS (SELECT line, {request}, time,
                if(request_text IS NOT NULL AND {goes_on}, NULL, time) AS mark
            FROM {rows} SEMI JOIN spread USING (user_id) WHERE time IS NOT NULL),
        started AS (SELECT line, user_id, time, max(mark) OVER ({own}) AS start FROM marked),
        apart AS (SELECT *, if(start <= max(time) OVER ({earlier}), NULL, start) AS mark
            FROM started)
        FROM (SELECT line, time - {first} AS lag
        FROM apart) WHERE lag > 0""")
    db.execute(f"UPDATE {table} SET time = time - lag FROM moved WHERE {table}.rowid = line")
    return first_row(db, "SELECT count(*) FROM moved")[0]
