"""Assigning events to training, validation and test."""

from fractions import Fraction

import numpy as np
from ml_collections import ConfigDict

from bst_jax.data.sql import Connection
from bst_jax.data.times import parse_instant
from bst_jax.errors import UserError

SPLITS = ("train", "valid", "test")


def assign_splits(db: Connection, split: ConfigDict, time_format: str) -> None:
    """Makes `split_events`: the events, and in `split` their index in SPLITS."""
    if split.by == "user":
        from_end = "row_number() OVER (PARTITION BY user_id ORDER BY time DESC, position DESC)"
        index = f"greatest(2 - ({from_end} - 1) // {split.last_events}, 0)"
        db.execute(f"CREATE TABLE split_events AS SELECT *, {index}::TINYINT AS split FROM events")
    else:
        valid_start, test_start = _cuts(db, split, time_format)
        index = f"(time >= {valid_start})::TINYINT + (time >= {test_start})::TINYINT"
        db.execute(f"CREATE VIEW split_events AS SELECT *, {index} AS split FROM events")


def _cuts(db: Connection, split: ConfigDict, time_format: str) -> tuple[int, int]:
    """The times at which validation and test start. Ties go to the later split."""
    time = np.asarray(db.execute("SELECT time FROM events").fetchnumpy()["time"])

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
    return valid_start, test_start
