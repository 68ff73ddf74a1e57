"""Assigning events to training, validation and test."""

from fractions import Fraction

import numpy as np

from bst_jax.data.reading.sql import Connection, first_row
from bst_jax.data.reading.times import parse_instant
from bst_jax.errors import UserError
from bst_jax.settings import SplitSettings

SPLITS = ("train", "valid", "test")


def assign_splits(db: Connection, split: SplitSettings, time_format: str, given: bool) -> None:
    """Makes `split_events`: the events, and in `split` their index in SPLITS."""
    if given:
        _take_given_splits(db, split)
    elif split.by == "user":
        from_end = "row_number() OVER (PARTITION BY user_id ORDER BY time DESC, position DESC)"
        index = f"greatest({2 + split.period} - ({from_end} - 1) // {split.last_events}, 0)"
        db.execute(f"""CREATE TABLE split_events AS
            SELECT * REPLACE (split::TINYINT AS split)
            FROM (SELECT *, {index} AS split FROM events) WHERE split <= 2""")
    else:
        valid_start, test_start, end = _cuts(db, split, time_format)
        index = f"(time >= {valid_start})::TINYINT + (time >= {test_start})::TINYINT"
        kept = "" if end is None else f"WHERE time < {end}"
        db.execute(f"CREATE VIEW split_events AS SELECT *, {index} AS split FROM events {kept}")


def _take_given_splits(db: Connection, split: SplitSettings) -> None:
    """Splits by the log's own column. Without validation rows, the last training rows serve."""
    if split.period:
        raise UserError("data.split.period must be 0, since the log brings its own splits.")
    db.execute("""CREATE TABLE split_events AS SELECT *, CASE
        WHEN lower(split_text) IN ('train', 'training') THEN 0
        WHEN lower(split_text) IN ('valid', 'validation', 'val', 'dev') THEN 1
        WHEN lower(split_text) = 'test' THEN 2 END::TINYINT AS split FROM events""")
    if odd := first_row(db, "SELECT split_text FROM split_events WHERE split IS NULL LIMIT 1"):
        raise UserError(f"data.columns.split holds {odd[0]!r}. Use train, valid or test.")
    train, valid = first_row(
        db, "SELECT count_if(split = 0), count_if(split = 1) FROM split_events"
    )
    if not valid:
        db.execute(f"""UPDATE split_events SET split = 1 WHERE position IN (
            SELECT position FROM split_events WHERE split = 0 ORDER BY time DESC, position DESC
            LIMIT {int(train * Fraction(str(split.valid_fraction)))})""")


def _cuts(db: Connection, split: SplitSettings, time_format: str) -> tuple[int, int, int | None]:
    """The times at which validation and test start, and test ends. Ties go to the later split."""
    dates_suffice = split.valid_start and split.test_start and not split.period
    rows = "LIMIT 0" if dates_suffice else ""
    time = np.asarray(db.execute(f"SELECT time FROM events {rows}").fetchnumpy()["time"])

    def cut(key: str, rows_before: Fraction) -> int:
        if split[key]:
            return parse_instant(split[key], f"data.split.{key}", time_format)
        row = max(int(rows_before), 0)
        time.partition(row)
        return int(time[row])

    # Exact fractions: in floating point, 1 − 0.1 − 0.2 falls a row short.
    before_test = (1 - Fraction(str(split.test_fraction))) * len(time)
    test_start = cut("test_start", before_test)
    if split.test_start:
        before_test = Fraction(int((time < test_start).sum()))
    valid_start = cut("valid_start", before_test - Fraction(str(split.valid_fraction)) * len(time))
    if valid_start > test_start:
        raise UserError("data.split.valid_start lies after the start of test. Move it earlier.")
    if split.period:
        return _earlier_cuts(np.sort(time), valid_start, test_start, split.period)
    return valid_start, test_start, None


def _earlier_cuts(
    time: np.ndarray, valid_start: int, test_start: int, period: int
) -> tuple[int, int, int]:
    """Moves both cuts back by `period` times the number of test rows, so no two tests overlap."""
    valid_row, test_row = time.searchsorted([valid_start, test_start])
    length = len(time) - test_row
    if not length or valid_row <= period * length:
        raise UserError(
            f"data.split.period is {period}, which leaves no rows for training or for test. Use "
            "fewer periods, or a smaller data.split.test_fraction."
        )
    valid_row, test_row = valid_row - period * length, test_row - period * length
    return int(time[valid_row]), int(time[test_row]), int(time[test_row + length])
