"""A second log whose times are cut to a unit, from a second to a day.

Such a time lies before the event, perhaps before the request that caused it. So the event counts
from the end of that unit.
"""

from collections import Counter

from bst_jax.data.reading.sql import Connection

_SECOND = 10**6
_MINUTE = 60 * _SECOND
_HOUR = 60 * _MINUTE
_DAY = 24 * _HOUR
_UNITS = {
    "day": _DAY,
    "hour": _HOUR,
    "half hour": 30 * _MINUTE,
    "quarter of an hour": 15 * _MINUTE,
    "ten minutes": 10 * _MINUTE,
    "five minutes": 5 * _MINUTE,
    "minute": _MINUTE,
    "second": _SECOND,
}
_ZONE_STEP = 15 * _MINUTE  # Every time zone is a multiple of this from UTC.
_CUT_SHARE = 0.9
_FEWEST_EVENTS = 10  # Fewer may share their time of day by chance.
_SAMPLE_ROWS = 20_000


def end_of_unit(db: Connection, events: str, impressions: str) -> tuple[str, str] | None:
    """SQL for the `time` from which one of the `events` counts, and the name of their unit.

    It is None if their times are as fine as those of the `impressions`.
    """
    times = _sample(db, events)
    finer = _sample(db, impressions)
    for name, unit in _UNITS.items():
        starts = _starts(times, unit)
        if not starts:
            continue
        if _share_at(finer, unit, starts) >= _CUT_SHARE:
            return None
        is_cut = f"(time % {unit} + {unit}) % {unit} IN ({', '.join(map(str, starts))})"
        return f"if({is_cut}, time + {unit - 1}, time)", name
    return None


def _sample(db: Connection, relation: str) -> list[int]:
    query = f"SELECT time FROM {relation} WHERE time NOT NULL LIMIT {_SAMPLE_ROWS}"
    return [time for (time,) in db.execute(query).fetchall()]


def _starts(times: list[int], unit: int) -> list[int]:
    """The offsets from UTC's units at which nearly all the times lie, if there are such."""
    zones = [[0]]
    if len(times) >= _FEWEST_EVENTS:
        offsets = range(0, unit, _ZONE_STEP) if unit in (_HOUR, _DAY) else ()
        zones += [[offset] for offset in offsets]
        if unit == _DAY:  # Summer time moves a local midnight by an hour.
            zones += [[offset, (offset + _HOUR) % _DAY] for offset in offsets]
    remainders = Counter(time % unit for time in times)
    counts = [sum(remainders[start] for start in zone) for zone in zones]
    best = max(counts)
    return zones[counts.index(best)] if best and best >= _CUT_SHARE * len(times) else []


def _share_at(times: list[int], unit: int, starts: list[int]) -> float:
    return sum(time % unit in starts for time in times) / max(len(times), 1)
