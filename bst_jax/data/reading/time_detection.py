"""This module infers the format of a log's times, for when `data.time_format` is not set.

It never guesses between two readings. `03/04/2024` may be in March or April, and `20240301` may be
a date or an epoch time. Unless other rows settle it, such a log is refused with the choices.
"""

from typing import NamedTuple

from bst_jax.core.errors import UserError
from bst_jax.data.reading.sql import Connection, first_row
from bst_jax.data.reading.tables import Table
from bst_jax.data.reading.time_formats import (
    DATE_ORDERS,
    IN_VALID_RANGE,
    epoch_unit,
    parse_time_sql,
)
from bst_jax.settings import DataSettings

_SAMPLE_ROWS = 100_000
# These are dates that look like numbers, such as 20240301 and 2403011030.
_COMPACT_PATTERNS = [
    f"{year}%m%d{clock}" for year in ("%Y", "%y") for clock in ("", "%H", "%H%M", "%H%M%S")
]
# A spreadsheet's counts of days lie here for the years 2000 to 2050.
_IN_SPREADSHEET_RANGE = "BETWEEN 36526 AND 55000"


class _TimeSample(NamedTuple):
    """A `_TimeSample` summarises the first cells of a time column that are not blank."""

    example: str
    cells: int
    numbers: int  # how many of the cells are numbers
    magnitude: float  # the median of those numbers' absolute values
    like_spreadsheet_days: bool  # whether all the numbers could be a spreadsheet's dates
    has_unclear_order: bool  # whether most cells start like 03/04/2024
    compact_patterns: list[str]  # those of _COMPACT_PATTERNS that every cell fits


def detect_time_format(
    db: Connection, table: Table, column: str, data: DataSettings, known: str, binding: bool
) -> str:
    """Returns the format of a table's times, or refuses them if they can be read in two ways.

    Args:
        db: The database.
        table: The table.
        column: SQL for the text of its times.
        data: The settings.
        known: The format of the log that a model was trained on, which settles unclear cases.
        binding: Whether a known order of day and month holds even if the dates contradict it.
    """
    sample = _sample_times(db, table, column)
    choices = ""
    if sample.has_unclear_order:
        if binding and known in DATE_ORDERS:
            return known
        orders = _possible_date_orders(db, table, column, data)
        if known in orders:
            return known
        if len(orders) == 1:
            return orders[0]
        choices = " or ".join(orders)
    elif sample.compact_patterns and known != "s":
        unit = epoch_unit(sample.magnitude)
        choices = f"'{sample.compact_patterns[0]}', or to {unit} for an epoch time"
    elif sample.like_spreadsheet_days and known != "s":
        choices = "spreadsheet for its days, or to s for seconds"
    if choices:
        raise UserError(
            f"{table.label}, column {data.columns.timestamp!r}, has times such as "
            f"{sample.example!r}, which can be read in two ways. Set data.time_format to {choices}."
        )
    is_mostly_numbers = sample.numbers >= max(sample.cells, 1) / 2
    return epoch_unit(sample.magnitude) if is_mostly_numbers else "iso"


def _sample_times(db: Connection, table: Table, column: str) -> _TimeSample:
    """Summarises the first times of the SQL `column`, in one query."""
    all_fit = ", ".join(f"bool_and({_fits_sql('cell', pattern)})" for pattern in _COMPACT_PATTERNS)
    example, cells, numbers, magnitude, like_spreadsheet_days, has_unclear_order, *fits = first_row(
        db,
        f"""WITH sampled_times AS (
            FROM (SELECT {column} AS cell FROM {table.relation})
            WHERE cell IS NOT NULL LIMIT {_SAMPLE_ROWS})
        SELECT
            first(cell),
            count(*),
            count(try_cast(cell AS DOUBLE)),
            median(abs(try_cast(cell AS DOUBLE))),
            bool_and(try_cast(cell AS DOUBLE) {_IN_SPREADSHEET_RANGE}),
            avg(regexp_matches(cell, '^\\d\\d?[-/.]\\d\\d?[-/.]\\d')::INT) > 0.5,
            {all_fit}
        FROM sampled_times""",
    )
    patterns = [pattern for pattern, fit in zip(_COMPACT_PATTERNS, fits, strict=True) if fit]
    return _TimeSample(
        example, cells, numbers, magnitude, like_spreadsheet_days, has_unclear_order, patterns
    )


def _fits_sql(text: str, pattern: str) -> str:
    """Returns SQL for whether the SQL `text` is a date in this one of _COMPACT_PATTERNS."""
    # Each code, such as `%m`, stands for two digits, except that `%Y` stands for four.
    if "%Y" in pattern:
        has_shape = f"strlen({text}) = {len(pattern) + 2} AND {text}[:2] IN ('19', '20')"
    else:
        has_shape = f"strlen({text}) = {len(pattern)}"
    survives_round_trip = f"strftime(try_strptime({text}, '{pattern}'), '{pattern}') = {text}"
    return f"CASE WHEN {has_shape} THEN {survives_round_trip} END IS TRUE"


def _possible_date_orders(
    db: Connection, table: Table, column: str, data: DataSettings
) -> list[str]:
    """Returns the orders of day, month and year in which the whole column's dates can be read."""
    readings = ", ".join(f"{parse_time_sql('date', order)} AS {order}" for order in DATE_ORDERS)
    # For each order, this gives the number of rows that it can read, and the time that they span.
    measures = ", ".join(
        f"""(SELECT [coalesce(sum(row_count), 0), coalesce(max({order}) - min({order}), 0)]
            FROM readings WHERE {order} {IN_VALID_RANGE})"""
        for order in DATE_ORDERS
    )
    results = first_row(
        db,
        f"""WITH
        dates AS (
            SELECT regexp_extract({column}, '^[-/.\\d]+') AS date, count(*) AS row_count
            FROM {table.relation}
            GROUP BY date),
        readings AS MATERIALIZED (SELECT row_count, {readings} FROM dates)
        SELECT {measures}""",
    )
    # A stray typo must not settle the order, so a rival has to fail far more often.
    min_rows = (1 - data.max_bad_fraction) * max(rows for rows, _ in results)
    spans = {}
    for order, (rows, span) in zip(DATE_ORDERS, results, strict=True):
        if rows >= min_rows:
            spans[order] = span
    # 25/03/24 could also be 24 March 2025, and nearly any date with a short year is as unclear. So
    # `year_first` stays a choice only if no other order makes the log span less time.
    if "year_first" in spans and spans["year_first"] > min(spans.values()):
        del spans["year_first"]
    return list(spans)
