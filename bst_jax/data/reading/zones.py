"""Time zones written as abbreviations, which DuckDB would drop or take for other places."""

import re

from bst_jax.core.errors import UserError
from bst_jax.data.reading.sql import Connection, literal

# Hours east of UTC. Those in _MEANINGS each name several zones.
_HOURS = {
    **{"UTC": 0, "GMT": 0, "WET": 0, "WEST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3},
    **{"EST": -5, "EDT": -4, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7, "HST": -10, "BRT": -3},
    **{"MSK": 3, "SAST": 2, "SGT": 8, "HKT": 8, "JST": 9, "KST": 9, "AEST": 10, "AEDT": 11},
    **{"AKST": -9, "AKDT": -8, "NZST": 12, "NZDT": 13},
}
_MEANINGS = {
    "BST": "+01:00 in Britain and +06:00 in Bangladesh",
    "CST": "-06:00 in North America, +08:00 in China and -05:00 in Cuba",
    "CDT": "-05:00 in North America and -04:00 in Cuba",
    "IST": "+05:30 in India, +01:00 in Ireland and +02:00 in Israel",
    "AST": "-04:00 on the Atlantic and +03:00 in Arabia",
    "GST": "+04:00 in the Gulf and -02:00 in South Georgia",
}
# After the clock. The date or, as Unix's `date` writes it, the year may follow.
_ZONED = r"(:\d\d(?:\.\d+)?(?: [AaPp][Mm])?) ([A-Z]{3,5}|[a-z]{3,5})((?: .*)?)$"


def without_zones(
    db: Connection, relation: str, column: str, stated: tuple, label: str
) -> tuple[str, str]:
    """SQL for the column's times without their abbreviations, and for the offsets of those."""
    zone = f"upper(regexp_extract({column}, '{_ZONED}', 2))"
    found = db.execute(
        f"SELECT DISTINCT {zone} AS zone FROM {relation} WHERE zone != ''"
        " AND try_strptime(zone, ['%a', '%b', '%B']) IS NULL"  # a day or a month
    ).fetchall()
    minutes = {name: 60 * hours for name, hours in _HOURS.items()} | dict(map(_offset, stated))
    if unclear := sorted(name for (name,) in found if name not in minutes):
        raise UserError(
            f"{label} has times in {' and '.join(unclear)}, which may stand for several zones. Say "
            f"which, in data.time_zones={','.join(f'{name}=OFFSET' for name in unclear)}, with an "
            "offset from UTC such as +01:00."
            + "".join(f" {name} is {_MEANINGS[name]}." for name in unclear if name in _MEANINGS)
        )
    if not found:
        return column, "0"
    cases = " ".join(f"WHEN {literal(name)} THEN {minutes[name] * 60}e6" for (name,) in found)
    return (
        f"regexp_replace({column}, '{_ZONED}', '\\1\\3')",
        f"CASE {zone} {cases} ELSE 0 END::BIGINT",
    )


def _offset(stated: object) -> tuple[str, int]:
    parts = re.fullmatch(r"([A-Z]+)=([-+]?)(\d\d?):?([0-5]\d)?", str(stated))
    if not parts:
        raise UserError(f"data.time_zones has {stated!r}. Write a zone like BST=+01:00.")
    return parts[1], int(f"{parts[2]}1") * (60 * int(parts[3]) + int(parts[4] or 0))
