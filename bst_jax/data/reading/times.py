"""This module converts between users' times and ours, which are microseconds since 1970 in UTC.

`with_times` parses a table's column of times, and `parse_timestamp` a single time in a config.
`format_time` and `in_log_unit` convert back, for messages and for output files.
"""

import contextlib
import re
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa

from bst_jax.core.errors import UserError
from bst_jax.data.reading.sql import Connection
from bst_jax.data.reading.tables import Table
from bst_jax.data.reading.time_detection import detect_time_format
from bst_jax.data.reading.time_formats import (
    IN_VALID_RANGE,
    MICROSECONDS,
    SPREADSHEET_DAYS_BEFORE_1970,
    epoch_unit,
    parse_time_sql,
)
from bst_jax.data.reading.zones import NO_OFFSET, split_off_zones
from bst_jax.settings import DataSettings

# This range starts in 1990, and ends short of the common placeholder 2**31 - 1 seconds.
_IN_RECENT_RANGE = "BETWEEN 6.3e14 AND 2.147e15"


def with_times(
    db: Connection, table: Table, data: DataSettings, known: str = "", binding: bool = True
) -> tuple[Table, str]:
    """Adds `time_text` and `time` to a table's relation. `time` is NULL if it does not parse.

    Args:
        db: The database.
        table: The table, which needs the column `data.columns.timestamp`.
        data: The settings.
        known: The format of the log that a model was trained on, which settles ambiguous dates.
        binding: Whether `known` holds even for dates that can only have another order. If not,
            they are read in that other order.

    Returns:
        The new table, and the format in which its times are read.
    """
    column = table.require(data.columns.timestamp, "data.columns.timestamp")
    time_format = data.time_format or detect_time_format(db, table, column, data, known, binding)
    with_text = f"(SELECT *, {column} AS time_text FROM {table.relation})"

    pattern = time_format
    local_time = "time_text"
    utc_offset = NO_OFFSET
    # A pattern may hold a zone's abbreviation as plain text, as '%H:%M UTC' does.
    pattern_has_zone = "%" in time_format and re.search(r"(?<!%)[A-Z]{3}", time_format)
    if time_format not in MICROSECONDS and not pattern_has_zone:
        local_time, utc_offset = split_off_zones(
            db, with_text, "time_text", data.time_zones, table.label
        )
        if utc_offset != NO_OFFSET:
            pattern = time_format.replace(" %Z", "")
    parsed = f"{parse_time_sql(local_time, pattern)} - {utc_offset}"

    is_valid = f"parsed {IN_VALID_RANGE}"
    fallback = "NULL"
    if not data.time_format and time_format in MICROSECONDS:
        # Where the unit was only inferred, some rows may have another.
        fallback = _in_any_unit_sql("try_cast(time_text AS DOUBLE)")
        if time_format != "s":  # Seconds among milliseconds would pass for times in 1970.
            is_valid += " AND abs(parsed) >= 1e14"
    relation = f"""(
        SELECT *, CASE WHEN {is_valid} THEN parsed ELSE {fallback} END AS time
        FROM (SELECT *, {parsed} AS parsed FROM {with_text}))"""
    return replace(table, relation=relation), time_format


def _in_any_unit_sql(number: str) -> str:
    """Returns SQL that reads an epoch time in whichever unit makes it recent. At most one does."""
    cases = (
        f"WHEN {number} * {unit:e} {_IN_RECENT_RANGE} THEN ({number} * {unit:e})::BIGINT"
        for unit in MICROSECONDS.values()
    )
    return f"CASE {' '.join(cases)} END"


def parse_timestamp(text: str, key: str, time_format: str) -> int:
    """Parses one time that a user gives, and returns it in microseconds.

    Args:
        text: An ISO date, an epoch time, or a time in the log's `%` pattern or spreadsheet days.
            The default zone is UTC.
        key: The config key or the argument that holds it, for the error message.
        time_format: The format of the log's times.
    """
    with contextlib.suppress(ValueError):
        if "%" in time_format:
            return _to_microseconds(datetime.strptime(text, time_format))
        if time_format == "spreadsheet" and abs(float(text)) < 1e6:
            seconds = round((float(text) - SPREADSHEET_DAYS_BEFORE_1970) * 86400)
            return seconds * 10**6
    try:
        is_number = text.lstrip("-").replace(".", "", 1).isdecimal()
        # Unless the log's own times are numbers, 20240301 is a date, and not a second of 1970.
        is_compact_date = len(text) == 8 and text.isdecimal() and time_format not in MICROSECONDS
        if is_compact_date or not is_number:
            return _to_microseconds(datetime.fromisoformat(text))
        number = float(text)
        # A number too small to be an epoch time can only be in the log's unit.
        is_in_log_unit = abs(number) < 1e8 and time_format in MICROSECONDS
        unit = time_format if is_in_log_unit else epoch_unit(abs(number))
        return int(np.int64(round(number * MICROSECONDS[unit])))  # Times must fit into 64 bits.
    except (ValueError, OverflowError):
        raise UserError(
            f"{key} cannot be {text!r}. Give an epoch time, or a date such as 2024-03-01T10:00Z."
        ) from None


def _to_microseconds(moment: datetime) -> int:
    """Returns the microseconds since 1970. A time without a zone is taken to be in UTC."""
    with_zone = moment.replace(tzinfo=moment.tzinfo or UTC)
    return round(with_zone.timestamp() * 1e6)


def in_microseconds(seconds: float) -> int:
    """Converts a duration in seconds."""
    return round(seconds * 10**6)


def iso_time(time: int) -> str:
    """Formats a time in microseconds for a file, as in `2024-03-01T10:00:00`. It is in UTC."""
    return format_time(time).replace(" ", "T")


def format_time(time: int) -> str:
    """Formats a time in microseconds for a message, as in `2024-03-01 10:00:00`. It is in UTC."""
    to_the_second = np.datetime64(int(time), "us").astype("datetime64[s]")
    return str(to_the_second).replace("T", " ")


def in_log_unit(time: np.ndarray, time_format: str) -> pa.Array:
    """Converts microseconds to the log's form: numbers in its unit, or timestamps for its dates."""
    if time_format not in MICROSECONDS:
        return pa.array(time, pa.timestamp("us"))
    if time_format == "ns":
        return pa.array(time * 1000)
    unit = int(MICROSECONDS[time_format])
    has_fractions = (time % unit).any()
    return pa.array(time / unit if has_fractions else time // unit)
