"""A second log whose times are cut to a unit, from a second to a day.

Such a time lies before the event, perhaps before the request that caused it. So the event counts
from the end of that unit.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bst_jax.data.reading.sql import Connection

_SECOND = 10**6
_MINUTE = 60 * _SECOND
_HOUR = 60 * _MINUTE
_DAY = 24 * _HOUR
_UNITS = {  # the coarsest first
    count * size: f"{count} {name}s" if count > 1 else name
    for name, size, counts in (
        ("day", _DAY, (1,)),
        ("hour", _HOUR, (12, 8, 6, 4, 3, 2, 1)),
        ("minute", _MINUTE, (30, 20, 15, 10, 5, 3, 2, 1)),
        ("second", _SECOND, (30, 20, 15, 10, 5, 1)),
    )
    for count in counts
}
_ZONE_STEP = 15 * _MINUTE  # Every time zone is a multiple of this from UTC.
_CUT_SHARE = 0.9
_FEWEST_EVENTS = 10  # Fewer may share their time of day by chance.
_SAMPLE_ROWS = 20_000


class Cut(NamedTuple):
    """The unit to which a log's times are cut."""

    name: str
    unit: int  # microseconds
    offsets: list[int]  # of the units' starts from UTC's


def find_cut(db: Connection, events: str, impressions: str) -> Cut | None:
    """The unit of the `events`, or None if their times are as fine as the `impressions`' are."""
    times = _sample(db, events)
    for unit, name in _UNITS.items():
        if offsets := _starts(times, unit):
            is_shared = np.isin(_sample(db, impressions) % unit, offsets).mean() >= _CUT_SHARE
            return None if is_shared else Cut(name, unit, offsets)
    return None


def end_sql(unit: int, offsets: Sequence[int]) -> str:
    """SQL for the end of the unit of a `time` that is cut to it. Any other time stays."""
    is_cut = f"(time % {unit} + {unit}) % {unit} IN ({', '.join(map(str, offsets))})"
    return f"if({is_cut}, time + {unit - 1}, time)"


def _sample(db: Connection, relation: str) -> np.ndarray:
    query = f"SELECT time FROM {relation} WHERE time NOT NULL LIMIT {_SAMPLE_ROWS}"
    return np.asarray(db.execute(query).fetchnumpy()["time"])


def _starts(times: np.ndarray, unit: int) -> list[int]:
    """The offsets from UTC's units at which nearly all the times lie, if there are such."""
    if len(times) < _FEWEST_EVENTS and unit not in (_DAY, _HOUR, _MINUTE, _SECOND):
        return []
    zones = [[0]]
    if len(times) >= _FEWEST_EVENTS and unit >= _HOUR:
        offsets = range(0, unit, _ZONE_STEP)
        zones += [[offset] for offset in offsets]
        if unit == _DAY:  # Summer time moves a local midnight by an hour.
            zones += [[offset, (offset + _HOUR) % _DAY] for offset in offsets]
    remainders = times % unit
    on_grid = Counter(remainders[remainders % _ZONE_STEP == 0].tolist())
    counts = [sum(on_grid[start] for start in zone) for zone in zones]
    best = max(counts)
    return zones[counts.index(best)] if best and best >= _CUT_SHARE * len(times) else []
