"""Time zones written as abbreviations, which DuckDB would drop or take for other places."""

import re

from bst_jax.data.reading.sql import Connection, literal
from bst_jax.errors import UserError

# Hours east of UTC. BST, CST, CDT, IST, AST and GST each name several zones, so they are left out.
_HOURS = {
    **{"UTC": 0, "GMT": 0, "WET": 0, "WEST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3},
    **{"EST": -5, "EDT": -4, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7, "HST": -10, "BRT": -3},
    **{"MSK": 3, "SAST": 2, "SGT": 8, "HKT": 8, "JST": 9, "KST": 9, "AEST": 10, "AEDT": 11},
    **{"AKST": -9, "AKDT": -8, "NZST": 12, "NZDT": 13},
}
# After the clock, and before the year in the form of Unix's `date`.
_ZONED = r"(:\d\d(?:\.\d+)?(?: [AP]M)?) ([A-Z]{3,5})((?: \d{4})?)$"


def without_zones(
    db: Connection, relation: str, column: str, stated: tuple, label: str
) -> tuple[str, str]:
    """SQL for the column's times without their abbreviations, and for the offsets of those."""
    zone = f"regexp_extract({column}, '{_ZONED}', 2)"
    found = db.execute(
        f"SELECT DISTINCT {zone} AS zone FROM {relation} WHERE zone != ''"
    ).fetchall()
    minutes = {name: 60 * hours for name, hours in _HOURS.items()} | dict(map(_offset, stated))
    if unclear := sorted(name for (name,) in found if name not in minutes):
        raise UserError(
            f"{label} has times in {' and '.join(unclear)}, which may stand for several zones. Say "
            f"which, as in data.time_zones={','.join(f'{name}=+01:00' for name in unclear)}."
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
