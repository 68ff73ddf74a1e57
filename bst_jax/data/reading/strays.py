"""Finding the few rows whose time is wrong by so much that they would set the log's clock."""

import numpy as np

from bst_jax.data.reading.sql import Connection

REASON = "a time far after the rest of the log"
STRAY_SHARE = 0.005  # A log may have so many stray rows, or else one.
_FEWEST_ROWS = 50
_HOUR = 3600 * 10**6
_SHORTEST_SILENCE = 24  # hours
_TIMES_THE_USUAL = 10


def late_strays(db: Connection, kept: str) -> tuple[int, int] | None:
    """The time from which the rows of `raw_events` are strays, and their number.

    They follow a silence of over a day, and of ten times the longest one in the log's later half.
    """
    found = db.execute(f"""SELECT floor(time / {_HOUR})::BIGINT AS hour, count(*) AS size
        FROM raw_events WHERE {kept} GROUP BY hour ORDER BY hour""").fetchnumpy()
    hours = np.asarray(found["hour"])
    rows_from = np.cumsum(np.asarray(found["size"])[::-1])[::-1]  # each hour's and the later ones
    if len(hours) < 3 or rows_from[0] < _FEWEST_ROWS:
        return None
    silences = np.diff(hours, prepend=hours[0])  # before each hour
    is_tail = rows_from <= max(STRAY_SHARE * rows_from[0], 1)
    usual = silences[~is_tail & (rows_from <= rows_from[0] / 2)]
    if not len(usual):
        return None
    is_stray = is_tail & (silences > max(_SHORTEST_SILENCE, _TIMES_THE_USUAL * usual.max()))
    if not is_stray.any():
        return None
    first = is_stray.argmax()
    return int(hours[first]) * _HOUR, int(rows_from[first])
