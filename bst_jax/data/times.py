"""Reading a log's times as microseconds since 1970, UTC."""

from datetime import UTC, datetime

import numpy as np
import pyarrow as pa

from bst_jax.data.sql import Connection, first_row, literal
from bst_jax.errors import UserError

MICROSECONDS = {"s": 1e6, "ms": 1e3, "us": 1.0, "ns": 1e-3}
SAMPLE_ROWS = 100_000
_DATE_AS_NUMBER = r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(\d{4}|\d{6})?"


def detect_format(db: Connection, relation: str, column: str, where: str) -> str:
    """The unit of epoch numbers, or "iso". `where` names the file and the column."""
    example, rows, numbers, size, date_numbers, day_or_month_first = first_row(
        db,
        f"""SELECT first(t), count(*), count(try_cast(t AS DOUBLE)),
            median(abs(try_cast(t AS DOUBLE))), bool_and(regexp_full_match(t, '{_DATE_AS_NUMBER}')),
            avg(regexp_matches(t, '^\\d\\d?[-/.]\\d\\d?[-/.]\\d')::INT) > 0.5
        FROM (SELECT {column} AS t FROM {relation} WHERE t IS NOT NULL LIMIT {SAMPLE_ROWS})""",
    )
    if date_numbers or day_or_month_first:
        hint = "'%Y%m%d', or s for seconds" if date_numbers else "'%d/%m/%Y %H:%M' or '%m/%d/%Y'"
        raise UserError(
            f"{where} has times such as {example!r}, which can be read in two ways. "
            f"Set data.time_format, for example to {hint}."
        )
    return _unit_of(size) if numbers * 2 >= max(rows, 1) else "iso"


def _unit_of(size: float) -> str:
    # 1e11 is the year 5138 in seconds, and 1973 in milliseconds.
    return "s" if size < 1e11 else "ms" if size < 1e14 else "us" if size < 1e17 else "ns"


def parse_sql(column: str, time_format: str) -> str:
    """SQL for microseconds: NULL if the text is no time, or lies outside the years 1000 to 5000."""
    if time_format in MICROSECONDS:
        time = f"try_cast(try_cast({column} AS DOUBLE) * {MICROSECONDS[time_format]:e} AS BIGINT)"
    elif time_format == "iso":
        time = f"epoch_us(try_cast({column} AS TIMESTAMPTZ))"
    elif "%" in time_format:
        time = f"epoch_us(try_strptime({column}, {literal(time_format)}))"
    else:
        raise UserError(
            f"data.time_format cannot be {time_format!r}. Use s, ms, us, ns, iso, or a pattern "
            "such as '%d/%m/%Y %H:%M'."
        )
    return f"CASE WHEN {time} BETWEEN -30600000000000000 AND 95700000000000000 THEN {time} END"


def parse_instant(text: str, key: str, time_format: str) -> int:
    """A time in a config: an ISO date, or a number in the log's unit."""
    try:
        if text.lstrip("-").replace(".", "", 1).isdecimal():
            unit = _unit_of(abs(float(text)))
            # A number too small to be an epoch time can only be in the log's own unit.
            if abs(float(text)) < 1e8 and time_format in MICROSECONDS:
                unit = time_format
            return round(float(text) * MICROSECONDS[unit])
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise UserError(
            f"{key} cannot be {text!r}. Give an epoch time, or a date such as 2024-03-01T10:00Z."
        ) from None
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
