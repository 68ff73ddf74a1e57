"""Which rows of `raw_events` are left out, and whether that is too many."""

import logging
from collections.abc import Sequence

from bst_jax.core.errors import UserError
from bst_jax.data.reading import strays
from bst_jax.data.reading.exclusions import Exclusion, way_to_keep
from bst_jax.data.reading.order_lines import repeats_are_blank
from bst_jax.data.reading.sql import Connection, first_row, literal
from bst_jax.data.reading.tables import Table
from bst_jax.data.reading.times import parse_instant
from bst_jax.settings import DataSettings

logger = logging.getLogger(__name__)
_OUTSIDE = "a time outside data.start and data.end"
_PLAUSIBLE_SHARE = 0.4  # of guests' rows, or of refunds


def kept_sql(data: DataSettings, time_format: str, exclusions: int) -> str:
    conditions = [f"{name} IS NOT NULL" for name in ("user_id", "item_id", "time", "label")]
    conditions += [f"excluded_{n} IS NOT TRUE" for n in range(exclusions)]
    for key, sign in (("start", ">="), ("end", "<")):
        if data[key]:
            conditions.append(f"time {sign} {parse_instant(data[key], f'data.{key}', time_format)}")
    return " AND ".join(conditions)


def warn_of_dropped(counts: dict[str, int], labels: Sequence[str], advise: bool = True) -> None:
    label = " and ".join([*labels[:3], f"{len(labels) - 3} more"] if labels[3:] else labels)
    for reason, count in counts.items():
        advice = way_to_keep(reason) if advise else ""
        if reason == strays.REASON:
            advice = " To keep them, set data.end to a time after them."
        logger.warning("Dropped %d row(s) with %s from %s.%s", count, reason, label, advice)


def count_dropped(
    db: Connection,
    kept: str,
    table: Table,
    data: DataSettings,
    exclusions: Sequence[Exclusion],
    is_history: bool,
) -> tuple[dict[str, int], list[int]]:
    """The dropped rows by reason, and the parts that hold them. Blank rows are not counted."""
    excluded = " ".join(
        f"WHEN excluded_{n} THEN {literal(own.reason)}" for n, own in enumerate(exclusions)
    )
    counts = db.execute(f"""
        SELECT CASE WHEN coalesce(user_id, item_id, bad_time) IS NULL AND time IS NULL THEN 'blank'
            {excluded} WHEN user_id IS NULL AND time IS NULL THEN 'no user and no time'
            WHEN user_id IS NULL THEN 'no user' WHEN item_id IS NULL THEN 'no item'
            WHEN time IS NULL THEN 'no valid time' WHEN label IS NULL THEN 'no label'
            ELSE '{_OUTSIDE}' END AS reason, count(*), min(bad_time), list(DISTINCT part)
        FROM raw_events WHERE ({kept}) IS NOT TRUE GROUP BY reason ORDER BY reason""").fetchall()
    ((left,),) = db.execute(f"SELECT count(*) FROM raw_events WHERE {kept}").fetchall()
    dropped = [row[:3] for row in counts if row[0] != "blank"]
    by_reason = {reason: count for reason, count, _ in dropped}
    parts = sorted({part for row in counts if row[0] != "blank" for part in row[3]})
    label = table.label_of(parts[0]) if len(parts) == 1 and left else table.label
    rows = left + sum(by_reason.values())
    if not rows:
        raise UserError(f"{label} has no rows. Set data.path to a log with events.")
    plausible = {reason for reason, n in by_reason.items() if n <= _PLAUSIBLE_SHARE * rows}
    meant = {_OUTSIDE}
    meant |= {e.reason for e in exclusions if is_history or not e.doubtful or e.reason in plausible}
    if "no user" in plausible and not is_history and _are_guests(db, data.max_bad_fraction * rows):
        meant.add("no user")
    bad = sum(count for reason, count in by_reason.items() if reason not in meant)
    may_be_empty = is_history and any(own.reason in by_reason for own in exclusions)
    if bad > data.max_bad_fraction * rows or not (left or may_be_empty):
        summary = ", ".join(
            f"{count:,} with {reason}" + (f" (such as {text[:40]!r})" if text else "")
            for reason, count, text in dropped
        )
        ways_on = "".join(
            f" To keep the rows with {own.reason}, list {own.column} in data.literal_values."
            for own in exclusions
            if own.doubtful and own.reason in by_reason.keys() - meant
        )
        raise UserError(
            f"{label}: of the log's {rows:,} rows, there are {summary}. Check data.columns and "
            "data.time_format, or raise data.max_bad_fraction to drop such rows. Words such as NA "
            f"and null count as missing, unless data.literal_values lists them.{ways_on}"
        )
    return by_reason, parts


def _are_guests(db: Connection, few: float) -> bool:
    """Whether the rows without a user had none, and did not lose it to the file's layout."""
    parts = f"FROM raw_events GROUP BY part HAVING count(user_id) = 0 AND count(*) > {few}"
    return not first_row(db, f"SELECT part {parts}") and not repeats_are_blank(db)


def drop_repeats(db: Connection, kept: str, labels: list[str]) -> dict[str, int]:
    """Keeps the first of the rows that share their user, item, time, labels and action."""
    same = ", ".join(["user_id, item_id, time, label", *labels])
    (count,) = first_row(
        db,
        f"""DELETE FROM raw_events WHERE {kept}
        AND rowid NOT IN (SELECT min(rowid) FROM raw_events WHERE {kept} GROUP BY {same})""",
    )
    return {"an earlier copy": count} if count else {}
