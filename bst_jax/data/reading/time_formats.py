"""This module defines the values of `data.time_format`, and the SQL that parses each of them.

    s, ms, us, ns                        an epoch time in that unit
    iso                                  ISO 8601, or a date whose month is named
    day_first, month_first, year_first   a date in that order, with `/`, `-` or `.`
    spreadsheet                          the days since 1900, as Excel counts them
    anything with a `%`                  a pattern for `strptime`

`time_detection` picks a format if the user states none, and `times` applies it.
"""

from bst_jax.core.errors import UserError
from bst_jax.data.reading.sql import literal

# The microseconds in each unit of an epoch time.
MICROSECONDS = {"s": 1e6, "ms": 1e3, "us": 1.0, "ns": 1e-3}
YEAR = 365 * 86_400 * 10**6  # in microseconds
# An SQL condition for microseconds that lie between the years 1000 and 5000.
IN_VALID_RANGE = "BETWEEN -30600000000000000 AND 95700000000000000"
SPREADSHEET_DAYS_BEFORE_1970 = 25_569
DATE_ORDERS = {"day_first": "%d/%m/%Y", "month_first": "%m/%d/%Y", "year_first": "%Y/%m/%d"}

# What may follow a date.
_CLOCKS = (" %H:%M:%S", " %H:%M", "", " %H:%M:%S.%f", " %I:%M:%S %p", " %I:%M %p")
# These ISO forms have an offset from UTC, and a cast does not read them.
_OFFSET_PATTERNS = [
    "%Y-%m-%dT%H:%M%z",
    "%Y-%m-%d %H:%M%z",
    "%Y-%m-%d %H:%M:%S %z",
    "%Y-%m-%d %H:%M:%S.%f %z",
]
# These are dates such as `1 Mar 2024` and `March 1, 2024`.
_NAMED_MONTH_PATTERNS = [
    date.replace("%b", month) + clock
    for date in ("%d %b %Y", "%d-%b-%Y", "%b %d, %Y", "%b %d %Y")
    for month in ("%b", "%B")
    for clock in _CLOCKS
]


def parse_time_sql(text: str, time_format: str) -> str:
    """Returns SQL that parses the SQL `text` as microseconds since 1970, or else gives NULL.

    Every format also accepts an ISO time. A column with a timestamp type, as in Parquet, reaches
    this SQL as text such as `2024-03-01 10:00:00`, whatever `data.time_format` says.
    """
    as_iso = f"epoch_us(try_cast({text} AS TIMESTAMPTZ))"
    if time_format == "iso":
        patterns = _OFFSET_PATTERNS + _NAMED_MONTH_PATTERNS
        return f"coalesce({as_iso}, epoch_us(try_strptime({text}, {patterns})))"

    if time_format in MICROSECONDS:
        time = f"try_cast(try_cast({text} AS DOUBLE) * {MICROSECONDS[time_format]:e} AS BIGINT)"
    elif time_format == "spreadsheet":
        days = f"(try_cast({text} AS DOUBLE) - {SPREADSHEET_DAYS_BEFORE_1970})"
        time = f"try_cast({days} * 86400 AS BIGINT) * 1000000"
    elif time_format in DATE_ORDERS:
        time = f"epoch_us(try_strptime({text}, {_date_patterns(DATE_ORDERS[time_format])}))"
    elif "%" in time_format:
        time = f"epoch_us(try_strptime({text}, {literal(time_format)}))"
    else:
        raise UserError(
            f"data.time_format cannot be {time_format!r}. Use s, ms, us, ns, iso, day_first, "
            "month_first, year_first, spreadsheet, or a pattern such as '%d/%m/%Y %H:%M'."
        )
    return f"coalesce({time}, {as_iso})"


def epoch_unit(magnitude: float) -> str:
    """Returns the unit in which an epoch time of this magnitude is plausible."""
    # Each bound is the year 5138 in the unit that it returns, and 1973 in the next finer one.
    if magnitude < 1e11:
        return "s"
    if magnitude < 1e14:
        return "ms"
    if magnitude < 1e17:
        return "us"
    return "ns"


def _date_patterns(order: str) -> list[str]:
    """Returns the patterns for this order of a date, with each separator, year width and clock."""
    patterns = []
    for separator in "/-.":
        # The first pattern that fits is used, and `%Y` would read `24` as the year 24, not 2024.
        for year in ("%y", "%Y"):
            date = order.replace("/", separator).replace("%Y", year)
            patterns += [date + clock for clock in _CLOCKS]
    return patterns
