"""This module reads time zones that are written as abbreviations, as in `2024-03-01 10:00 PST`.

DuckDB would drop such a zone, or take it for another region. So `times.with_times` parses the time
without it, and subtracts the zone's offset from UTC.
"""

import re

from bst_jax.core.errors import UserError
from bst_jax.data.reading.sql import Connection, literal

# The SQL for the offset of a column without any abbreviation.
NO_OFFSET = "0"

_HOURS_EAST_OF_UTC = {
    **{"UTC": 0, "GMT": 0, "WET": 0, "WEST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3},
    **{"EST": -5, "EDT": -4, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7, "HST": -10, "BRT": -3},
    **{"MSK": 3, "SAST": 2, "SGT": 8, "HKT": 8, "JST": 9, "KST": 9, "AEST": 10, "AEDT": 11},
    **{"AKST": -9, "AKDT": -8, "NZST": 12, "NZDT": 13},
}
# Each of these names several zones, so the user has to say which in data.time_zones.
_AMBIGUOUS = {
    "BST": "+01:00 in Britain and +06:00 in Bangladesh",
    "CST": "-06:00 in North America, +08:00 in China and -05:00 in Cuba",
    "CDT": "-05:00 in North America and -04:00 in Cuba",
    "IST": "+05:30 in India, +01:00 in Ireland and +02:00 in Israel",
    "AST": "-04:00 on the Atlantic and +03:00 in Arabia",
    "GST": "+04:00 in the Gulf and -02:00 in South Georgia",
}
# The groups are the end of the clock, the abbreviation, and the rest. The rest may be the date or,
# as Unix's `date` writes it, the year.
_ZONE_AFTER_CLOCK = r"(:\d\d(?:\.\d+)?(?: [AaPp][Mm])?) ([A-Z]{3,5}|[a-z]{3,5})((?: .*)?)$"


def split_off_zones(
    db: Connection, relation: str, column: str, stated_zones: tuple, label: str
) -> tuple[str, str]:
    """Separates a column's times from their zones. It refuses a zone that is not known for sure.

    Args:
        db: The database.
        relation: The rows.
        column: The name of their column of times as text.
        stated_zones: The values of `data.time_zones`, such as `BST=+01:00`.
        label: What messages call the table.

    Returns:
        SQL for a time without its abbreviation, and SQL for its offset from UTC in microseconds.
    """
    zone = f"upper(regexp_extract({column}, '{_ZONE_AFTER_CLOCK}', 2))"
    # The name of a weekday or a month can stand there too. Parsing one is slow, so that test is
    # not in a WHERE clause, which DuckDB would apply to every row before the DISTINCT.
    words = db.execute(f"""
        SELECT word, try_strptime(word, ['%a', '%b', '%B']) IS NOT NULL
        FROM (SELECT DISTINCT {zone} AS word FROM {relation})""").fetchall()
    zones = [word for word, is_part_of_date in words if word and not is_part_of_date]

    offset_minutes = {name: 60 * hours for name, hours in _HOURS_EAST_OF_UTC.items()}
    offset_minutes.update(_parse_stated_zone(stated) for stated in stated_zones)
    unknown_zones = sorted(name for name in zones if name not in offset_minutes)
    if unknown_zones:
        raise _unknown_zones_error(label, unknown_zones)
    if not zones:
        return column, NO_OFFSET
    local_time = f"regexp_replace({column}, '{_ZONE_AFTER_CLOCK}', '\\1\\3')"
    cases = " ".join(f"WHEN {literal(name)} THEN {offset_minutes[name] * 60}e6" for name in zones)
    return local_time, f"CASE {zone} {cases} ELSE 0 END::BIGINT"


def _parse_stated_zone(stated: object) -> tuple[str, int]:
    """Parses a text such as `IST=+05:30` into the abbreviation and its minutes east of UTC."""
    match = re.fullmatch(r"([A-Z]+)=([-+]?)(\d\d?):?([0-5]\d)?", str(stated))
    if not match:
        raise UserError(f"data.time_zones has {stated!r}. Write a zone like BST=+01:00.")
    name, sign, hours, minutes = match.groups()
    offset = 60 * int(hours) + int(minutes or 0)
    return name, -offset if sign == "-" else offset


def _unknown_zones_error(label: str, zones: list[str]) -> UserError:
    """Returns the error that asks for these zones' offsets, with any meanings that they have."""
    setting = ",".join(f"{name}=OFFSET" for name in zones)
    meanings = "".join(f" {name} is {_AMBIGUOUS[name]}." for name in zones if name in _AMBIGUOUS)
    return UserError(
        f"{label} has times in {' and '.join(zones)}, which may stand for several zones. Say "
        f"which, in data.time_zones={setting}, with an offset from UTC such as +01:00.{meanings}"
    )
