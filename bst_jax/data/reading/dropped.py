"""This module decides which rows of `raw_events` are dropped, and refuses a log that loses many.

A dropped row stays in `raw_events`, and the views leave it out by the condition of `is_valid_sql`.
Some drops are intended, such as those of refunds or of rows before `data.start`. The others suggest
that the log is misread, so they may only make up `data.max_bad_fraction` of its rows.
"""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from bst_jax.core.errors import UserError
from bst_jax.data.reading import strays
from bst_jax.data.reading.exclusions import Exclusion, advice_for_keeping
from bst_jax.data.reading.order_lines import blanks_repeat_user_above
from bst_jax.data.reading.sql import Connection, first_row, literal
from bst_jax.data.reading.tables import Table
from bst_jax.data.reading.times import parse_timestamp
from bst_jax.settings import DataSettings

logger = logging.getLogger(__name__)

# Each reason completes the phrase "rows with ...".
_OUTSIDE_PERIOD = "a time outside data.start and data.end"
_NO_USER = "no user"
_BLANK = "blank"  # A blank row is neither counted nor reported.
# Guests' rows, or refunds, can plausibly make up this share of a log.
_PLAUSIBLE_SHARE = 0.4


class _DroppedRows(NamedTuple):
    """These are the rows that were dropped for one reason."""

    reason: str
    rows: int
    bad_time: str | None  # an example of a time among them that did not parse
    parts: list[int]  # the indexes of the files that hold them


def exclusion_column(index: int) -> str:
    """Returns the name of the column of `raw_events` that says where an exclusion applies."""
    return f"excluded_{index}"


def is_valid_sql(data: DataSettings, time_format: str, exclusions: int) -> str:
    """Returns SQL for whether a row is valid: complete, not excluded, and within the period.

    Args:
        data: The settings, whose `start` and `end` bound the period.
        time_format: The format of the log's times, in which those two may be written.
        exclusions: The number of `excluded_N` columns that the rows have.
    """
    conditions = [f"{name} IS NOT NULL" for name in ("user_id", "item_id", "time", "label")]
    conditions += [f"{exclusion_column(index)} IS NOT TRUE" for index in range(exclusions)]
    if data.start:
        conditions.append(f"time >= {parse_timestamp(data.start, 'data.start', time_format)}")
    if data.end:
        conditions.append(f"time < {parse_timestamp(data.end, 'data.end', time_format)}")
    return " AND ".join(conditions)


def warn_of_dropped(counts: dict[str, int], labels: Sequence[str], advise: bool = True) -> None:
    """Logs a warning for each reason for which rows were dropped.

    Args:
        counts: The number of dropped rows, by reason.
        labels: The names of the files that held them.
        advise: Whether to say how excluded rows could be kept.
    """
    names = list(labels[:3])
    if len(labels) > 3:
        names.append(f"{len(labels) - 3} more")
    files = " and ".join(names)
    for reason, count in counts.items():
        advice = advice_for_keeping(reason) if advise else ""
        if reason == strays.REASON:
            advice = " To keep them, set data.end to a time after them."
        logger.warning("Dropped %d row(s) with %s from %s.%s", count, reason, files, advice)


def count_dropped(
    db: Connection,
    is_valid: str,
    table: Table,
    data: DataSettings,
    exclusions: Sequence[Exclusion],
    is_history: bool,
) -> tuple[dict[str, int], list[int]]:
    """Counts the rows that fail the SQL `is_valid`, and refuses the log if they are too many.

    Returns:
        The number of dropped rows by reason, and the indexes of the files that hold them.
    """
    groups = _group_invalid_rows(db, is_valid, exclusions)
    (loaded_rows,) = first_row(db, "SELECT count(*) FROM raw_events")
    valid_rows = loaded_rows - sum(group.rows for group in groups)
    groups = [group for group in groups if group.reason != _BLANK]
    counts = {group.reason: group.rows for group in groups}
    parts = sorted({part for group in groups for part in group.parts})

    label = table.part_label(parts[0]) if len(parts) == 1 and valid_rows else table.label
    rows = valid_rows + sum(counts.values())
    if not rows:
        raise UserError(f"{label} has no rows. Set data.path to a log with events.")

    intended = _intended_reasons(db, data, counts, rows, exclusions, is_history)
    bad_rows = sum(count for reason, count in counts.items() if reason not in intended)
    # A history that is given to a trained model may well consist of a single refund.
    may_be_empty = is_history and any(rule.reason in counts for rule in exclusions)
    if bad_rows > data.max_bad_fraction * rows or not (valid_rows or may_be_empty):
        doubted = [
            rule
            for rule in exclusions
            if rule.doubtful and rule.reason in counts and rule.reason not in intended
        ]
        raise _too_many_dropped_error(label, rows, groups, doubted)
    return counts, parts


def drop_repeats(db: Connection, is_valid: str, other_columns: list[str]) -> dict[str, int]:
    """Deletes each valid row that repeats an earlier one, and returns their number by reason.

    A repeat has the same user, item, time and label, and the same values in `other_columns`.
    """
    compared = ", ".join(["user_id", "item_id", "time", "label", *other_columns])
    first_copies = f"SELECT min(rowid) FROM raw_events WHERE {is_valid} GROUP BY {compared}"
    (count,) = first_row(
        db, f"DELETE FROM raw_events WHERE {is_valid} AND rowid NOT IN ({first_copies})"
    )
    return {"an earlier copy": count} if count else {}


def _group_invalid_rows(
    db: Connection, is_valid: str, exclusions: Sequence[Exclusion]
) -> list[_DroppedRows]:
    """Groups the rows that are not valid by the first reason that applies to them."""
    exclusion_cases = " ".join(
        f"WHEN {exclusion_column(index)} THEN {literal(rule.reason)}"
        for index, rule in enumerate(exclusions)
    )
    rows = db.execute(f"""
        SELECT
            CASE
                WHEN coalesce(user_id, item_id, bad_time) IS NULL AND time IS NULL THEN '{_BLANK}'
                {exclusion_cases}
                WHEN user_id IS NULL AND time IS NULL THEN 'no user and no time'
                WHEN user_id IS NULL THEN '{_NO_USER}'
                WHEN item_id IS NULL THEN 'no item'
                WHEN time IS NULL THEN 'no valid time'
                WHEN label IS NULL THEN 'no label'
                ELSE '{_OUTSIDE_PERIOD}'
            END AS reason,
            count(*), min(bad_time), list(DISTINCT part)
        FROM raw_events
        WHERE ({is_valid}) IS NOT TRUE
        GROUP BY reason
        ORDER BY reason""").fetchall()
    return [_DroppedRows(*row) for row in rows]


def _intended_reasons(
    db: Connection,
    data: DataSettings,
    counts: dict[str, int],
    rows: int,
    exclusions: Sequence[Exclusion],
    is_history: bool,
) -> set[str]:
    """Returns the reasons for a drop that are not a sign of a misread log."""
    plausible = {reason for reason, count in counts.items() if count <= _PLAUSIBLE_SHARE * rows}
    intended = {_OUTSIDE_PERIOD}
    for rule in exclusions:
        if is_history or not rule.doubtful or rule.reason in plausible:
            intended.add(rule.reason)
    if _NO_USER in plausible and not is_history and _are_guests(db, data.max_bad_fraction * rows):
        intended.add(_NO_USER)
    return intended


def _are_guests(db: Connection, max_bad_rows: float) -> bool:
    """Says whether the rows without a user seem to be guests' rows.

    They do not if a whole file has no users, or if a blank means "the same user as above".
    """
    file_without_users = first_row(
        db,
        f"""SELECT part FROM raw_events
        GROUP BY part HAVING count(user_id) = 0 AND count(*) > {max_bad_rows}""",
    )
    return not file_without_users and not blanks_repeat_user_above(db)


def _too_many_dropped_error(
    label: str, rows: int, groups: list[_DroppedRows], doubted: list[Exclusion]
) -> UserError:
    """Returns the error that lists the drops. The `doubted` rules excluded implausibly many."""
    descriptions = []
    for group in groups:
        example = f" (such as {group.bad_time[:40]!r})" if group.bad_time else ""
        descriptions.append(f"{group.rows:,} with {group.reason}{example}")
    advice = "".join(
        f" To keep the rows with {rule.reason}, list {rule.column} in data.literal_values."
        for rule in doubted
    )
    return UserError(
        f"{label}: of the log's {rows:,} rows, there are {', '.join(descriptions)}. Check "
        "data.columns and data.time_format, or raise data.max_bad_fraction to drop such rows. "
        "Words such as NA and null count as missing, unless data.literal_values lists them."
        f"{advice}"
    )
