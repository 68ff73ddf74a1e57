"""This module handles behaviour or clicks whose times are rounded down, to a unit such as a day.

Suppose that a purchase at 15:00 is logged with its date alone, and so at 00:00. It would then be in
the history of the request at 14:59 that caused it, and leak the label. So an event with such a time
counts from the end of its unit. `second_log` applies this.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bst_jax.data.reading.sql import Connection

# All times and lengths here are in microseconds.
_SECOND = 10**6
_MINUTE = 60 * _SECOND
_HOUR = 60 * _MINUTE
_DAY = 24 * _HOUR
# These are the units that are tried, such as "15 minutes", by their length. The coarsest is first.
_UNIT_NAMES = {
    count * length: f"{count} {name}s" if count > 1 else name
    for name, length, counts in (
        ("day", _DAY, (1,)),
        ("hour", _HOUR, (12, 8, 6, 4, 3, 2, 1)),
        ("minute", _MINUTE, (30, 20, 15, 10, 5, 3, 2, 1)),
        ("second", _SECOND, (30, 20, 15, 10, 5, 1)),
    )
    for count in counts
}
_ZONE_STEP = 15 * _MINUTE  # Every time zone's offset from UTC is a multiple of this.
_ROUNDED_SHARE = 0.9  # A log is rounded to a unit if this share of its times start such a unit.
_MIN_EVENTS = 10  # Fewer may share their time of day by chance.
_SAMPLE_ROWS = 20_000


class Resolution(NamedTuple):
    """A `Resolution` is the unit to which a log's times are rounded down.

    Attributes:
        name: The unit in words, such as "day".
        unit: Its length.
        offsets: How long after the start of a UTC unit the log's units start. For New York's days
            these are 4 and 5 hours, because of summer time.
    """

    name: str
    unit: int
    offsets: list[int]


def find_resolution(db: Connection, events: str, impressions: str) -> Resolution | None:
    """Returns the unit to which the `events` are rounded, unless the `impressions` are too.

    Both arguments are relations with a column `time`.
    """
    event_times = _sample_times(db, events)
    for unit, name in _UNIT_NAMES.items():
        offsets = _unit_offsets(event_times, unit)
        if not offsets:
            continue
        starts_unit = np.isin(_sample_times(db, impressions) % unit, offsets)
        if starts_unit.mean() >= _ROUNDED_SHARE:
            return None
        return Resolution(name, unit, offsets)
    return None


def unit_end_sql(unit: int, offsets: Sequence[int]) -> str:
    """Returns SQL that moves a `time` at the start of a unit to that unit's last microsecond.

    Any other time stays as it is.
    """
    remainder = f"(time % {unit} + {unit}) % {unit}"  # SQL's `%` is negative before 1970.
    starts_unit = f"{remainder} IN ({', '.join(map(str, offsets))})"
    return f"if({starts_unit}, time + {unit - 1}, time)"


def _sample_times(db: Connection, relation: str) -> np.ndarray:
    """Returns the first times of a relation."""
    query = f"SELECT time FROM {relation} WHERE time IS NOT NULL LIMIT {_SAMPLE_ROWS}"
    return np.asarray(db.execute(query).fetchnumpy()["time"])


def _unit_offsets(times: np.ndarray, unit: int) -> list[int]:
    """Returns the offsets within UTC's units at which nearly all the times lie, or else []."""
    has_enough_events = len(times) >= _MIN_EVENTS
    if not has_enough_events and unit not in (_DAY, _HOUR, _MINUTE, _SECOND):
        return []

    # Each candidate is the offsets of one time zone. UTC comes first, and so wins a tie.
    candidates = [[0]]
    if has_enough_events and unit >= _HOUR:
        offsets = range(0, unit, _ZONE_STEP)
        candidates += [[offset] for offset in offsets]
        if unit == _DAY:  # Summer time moves a local midnight by an hour.
            candidates += [[offset, (offset + _HOUR) % _DAY] for offset in offsets]

    remainders = times % unit
    times_by_offset = Counter(remainders[remainders % _ZONE_STEP == 0].tolist())

    def times_at(offsets: list[int]) -> int:
        return sum(times_by_offset[offset] for offset in offsets)

    best = max(candidates, key=times_at)
    count = times_at(best)
    return best if count and count >= _ROUNDED_SHARE * len(times) else []
