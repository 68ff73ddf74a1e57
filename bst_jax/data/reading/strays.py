"""This module finds strays: the few rows that are dated far after the rest of their log.

A model takes the log's latest time for the present, and the splits are cut by time. So one row that
a typo dates in 2042 would do harm, and `log.load_events` drops such rows from the main log.
"""

from typing import NamedTuple

import numpy as np

from bst_jax.data.reading.sql import Connection

# Why strays are dropped. It completes the phrase "rows with ...".
REASON = "a time far after the rest of the log"
# Strays are at most this share of a log's rows, or else a single row.
STRAY_SHARE = 0.005
_MIN_ROWS = 50
_HOUR = 3600 * 10**6  # in microseconds
_MIN_GAP_HOURS = 24
_TIMES_THE_USUAL_GAP = 10


class Strays(NamedTuple):
    """`Strays` are the rows from the time `start` on, of which there are `rows`."""

    start: int
    rows: int


def find_late_strays(db: Connection, is_valid: str) -> Strays | None:
    """Finds the strays among the rows of `raw_events` that meet the SQL `is_valid`.

    Strays follow a gap without events. It is longer than a day, and over ten times as long as the
    longest gap in the later half of the other rows.
    """
    by_hour = db.execute(f"""
        SELECT floor(time / {_HOUR})::BIGINT AS hour, count(*) AS row_count
        FROM raw_events
        WHERE {is_valid}
        GROUP BY hour
        ORDER BY hour""").fetchnumpy()
    # Each array has an entry for each of the H hours that have any rows.
    hours_H = np.asarray(by_hour["hour"])
    rows_H = np.asarray(by_hour["row_count"])
    total_rows = rows_H.sum()
    if len(hours_H) < 3 or total_rows < _MIN_ROWS:
        return None
    remaining_rows_H = np.cumsum(rows_H[::-1])[::-1]  # in this hour and all later ones
    gap_before_H = np.diff(hours_H, prepend=hours_H[0])

    is_tail_H = remaining_rows_H <= max(STRAY_SHARE * total_rows, 1)
    is_later_half_H = remaining_rows_H <= total_rows / 2
    usual_gaps = gap_before_H[is_later_half_H & ~is_tail_H]
    if not len(usual_gaps):
        return None
    max_gap = max(_MIN_GAP_HOURS, _TIMES_THE_USUAL_GAP * usual_gaps.max())
    starts_strays_H = is_tail_H & (gap_before_H > max_gap)
    if not starts_strays_H.any():
        return None
    first = starts_strays_H.argmax()
    return Strays(start=int(hours_H[first]) * _HOUR, rows=int(remaining_rows_H[first]))
