"""Reading a log's times as microseconds since 1970, UTC."""

import contextlib
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa

from bst_jax.data.reading.sql import Connection, first_row, literal
from bst_jax.data.reading.tables import Table
from bst_jax.errors import UserError
from bst_jax.settings import DataSettings

MICROSECONDS = {"s": 1e6, "ms": 1e3, "us": 1.0, "ns": 1e-3}
SAMPLE_ROWS = 100_000
_IN_RANGE = "BETWEEN -30600000000000000 AND 95700000000000000"  # The years 1000 to 5000.
_DAYS_BEFORE_1970 = 25_569  # in a spreadsheet's count
_DATE_ORDERS = {"day_first": ("%d", "%m", "%Y"), "month_first": ("%m", "%d", "%Y")}
_CLOCKS = (" %H:%M:%S", " %H:%M", "", " %H:%M:%S.%f", " %I:%M:%S %p", " %I:%M %p")
# Forms with a zone that a cast does not read.
_ZONED = ["%Y-%m-%dT%H:%M%z", "%Y-%m-%d %H:%M%z", "%Y-%m-%d %H:%M:%S %z", "%Y-%m-%d %H:%M:%S.%f %z"]
_DATE_AS_NUMBER = r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(\d\d){0,3}"


def with_times(
    db: Connection, table: Table, data: DataSettings, known: str = ""
) -> tuple[Table, str]:
    """The table with `time_text` and `time` (microseconds, or NULL), and the times' format.

    `known` is the format of the log that a model was trained on, which settles ambiguous dates.
    """
    column = table.require(data.columns.timestamp, "data.columns.timestamp")
    time_format = data.time_format or _detect_format(db, table, column, data, known)
    valid = f"parsed {_IN_RANGE}"
    if not data.time_format and time_format in ("ms", "us", "ns"):
        valid += " AND abs(parsed) >= 1e14"  # Seconds among milliseconds would pass for 1970.
    relation = f"""(SELECT *, CASE WHEN {valid} THEN parsed END AS time
        FROM (SELECT *, {_parse_sql("time_text", time_format)} AS parsed
              FROM (SELECT *, {column} AS time_text FROM {table.relation})))"""
    return replace(table, relation=relation), time_format


def _detect_format(
    db: Connection, table: Table, column: str, data: DataSettings, known: str
) -> str:
    example, rows, numbers, size, date_numbers, serials, day_or_month_first = first_row(
        db,
        f"""SELECT first(t), count(*), count(try_cast(t AS DOUBLE)),
            median(abs(try_cast(t AS DOUBLE))), bool_and(regexp_full_match(t, '{_DATE_AS_NUMBER}')),
            bool_and(try_cast(t AS DOUBLE) BETWEEN 36526 AND 55000),
            avg(regexp_matches(t, '^\\d\\d?[-/.]\\d\\d?[-/.]\\d')::INT) > 0.5
        FROM (FROM (SELECT {column} AS t FROM {table.relation})
              WHERE t IS NOT NULL LIMIT {SAMPLE_ROWS})""",
    )
    if day_or_month_first:
        if known in _DATE_ORDERS:
            return known
        counts = ", ".join(
            f"count(CASE WHEN {_parse_sql(column, order)} {_IN_RANGE} THEN 1 END)"
            for order in _DATE_ORDERS
        )
        by_day, by_month = first_row(db, f"SELECT {counts} FROM {table.relation}")
        # A stray typo must not settle the order, so one has to fail far more often.
        if abs(by_day - by_month) > data.max_bad_fraction * max(by_day, by_month):
            return "day_first" if by_day > by_month else "month_first"
    hints = {
        "'%Y%m%d', or s for seconds": date_numbers,
        "spreadsheet for its days, or s for seconds": serials,
        "day_first, month_first or '%d/%m/%y'": day_or_month_first,
    }
    if (hint := next((hint for hint in hints if hints[hint]), None)) and (
        known != "s" or day_or_month_first
    ):
        raise UserError(
            f"{table.label}, column {data.columns.timestamp!r}, has times such as {example!r}, "
            f"which can be read in two ways. Set data.time_format, for example to {hint}."
        )
    return _unit_of(size) if numbers * 2 >= max(rows, 1) else "iso"


def _unit_of(size: float) -> str:
    # 1e11 is the year 5138 in seconds, and 1973 in milliseconds.
    return "s" if size < 1e11 else "ms" if size < 1e14 else "us" if size < 1e17 else "ns"


def _parse_sql(column: str, time_format: str) -> str:
    """SQL for microseconds, or NULL if the text is no time."""
    iso = f"epoch_us(try_cast({column} AS TIMESTAMPTZ))"  # Typed timestamps read like this too.
    if time_format in MICROSECONDS:
        time = f"try_cast(try_cast({column} AS DOUBLE) * {MICROSECONDS[time_format]:e} AS BIGINT)"
    elif time_format == "spreadsheet":
        days = f"(try_cast({column} AS DOUBLE) - {_DAYS_BEFORE_1970})"
        time = f"try_cast({days} * 86400 AS BIGINT) * 1000000"
    elif time_format == "iso":
        time = f"epoch_us(try_strptime({column}, {_ZONED}))"
    elif time_format in _DATE_ORDERS:
        dates = [mark.join(_DATE_ORDERS[time_format]) for mark in "/-."]
        patterns = [date + clock for date in dates for clock in _CLOCKS]
        time = f"epoch_us(try_strptime({column}, {patterns}))"
    elif "%" in time_format:
        time = f"epoch_us(try_strptime({column}, {literal(time_format)}))"
    else:
        raise UserError(
            f"data.time_format cannot be {time_format!r}. Use s, ms, us, ns, iso, day_first, "
            "month_first, spreadsheet, or a pattern such as '%d/%m/%Y %H:%M'."
        )
    return f"coalesce({iso}, {time})" if time_format == "iso" else f"coalesce({time}, {iso})"


def parse_instant(text: str, key: str, time_format: str) -> int:
    """A time in a config: an ISO date, an epoch time, or one in the log's stated format."""
    with contextlib.suppress(ValueError):
        if "%" in time_format:
            return _microseconds(datetime.strptime(text, time_format))
        if time_format == "spreadsheet" and abs(float(text)) < 1e6:
            return round((float(text) - _DAYS_BEFORE_1970) * 86400) * 10**6
    try:
        if text.lstrip("-").replace(".", "", 1).isdecimal():
            unit = _unit_of(abs(float(text)))
            # A number too small to be an epoch time can only be in the log's own unit.
            if abs(float(text)) < 1e8 and time_format in MICROSECONDS:
                unit = time_format
            return round(float(text) * MICROSECONDS[unit])
        return _microseconds(datetime.fromisoformat(text))
    except ValueError:
        raise UserError(
            f"{key} cannot be {text!r}. Give an epoch time, or a date such as 2024-03-01T10:00Z."
        ) from None


def _microseconds(moment: datetime) -> int:
    return round(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * 1e6)


def describe(time: int) -> str:
    return str(np.datetime64(int(time), "us").astype("datetime64[s]")).replace("T", " ")


def in_own_unit(time: np.ndarray, time_format: str) -> pa.Array:
    """Times as the log has them: its numbers, or timestamps where it has dates."""
    if time_format not in MICROSECONDS:
        return pa.array(time, pa.timestamp("us"))
    if time_format == "ns":
        return pa.array(time * 1000)
    unit = int(MICROSECONDS[time_format])
    return pa.array(time / unit if (time % unit).any() else time // unit)
