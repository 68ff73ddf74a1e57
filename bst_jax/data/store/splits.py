"""Assigning events to training, validation and test."""

from fractions import Fraction

import numpy as np

from bst_jax.core.errors import UserError
from bst_jax.data.reading.sql import Connection, first_row
from bst_jax.data.reading.times import parse_instant
from bst_jax.settings import DataSettings, SplitSettings

SPLITS = ("train", "valid", "test")
TRAIN = SPLITS.index("train")
_NEVER = 2**63 - 1
_HISTOGRAM_BITS = 12


def assign_splits(
    db: Connection,
    data: DataSettings,
    time_format: str,
    extras: list[str],
    trained_until: int | None,
) -> None:
    """Makes `split_events`: the events, and in `split` their index in SPLITS.

    An update has a `trained_until`. It holds out only rows that the earlier run cannot know.
    """
    split, is_update, given = data.split, trained_until is not None, "split" in extras
    by_time, settled = split.by == "time" and not given, "false"
    if is_update:
        settled = f"(trained OR time < {trained_until})" if by_time else "trained"
    db.execute(f"CREATE VIEW unsplit AS FROM events WHERE NOT {settled}")
    by_row = "file_order" in (split.ties, data.same_time) and "request" not in extras
    if given:
        _take_given_splits(db, split, by_row)
    elif split.by == "user":
        _split_by_user(db, split, by_row)
    elif is_update and not (split.valid_start or split.test_start or split.period):
        _split_new_events(db, split)
    else:
        valid_start, test_start, end = _cuts(db, split, time_format)
        index = f"(time >= {valid_start})::TINYINT + (time >= {test_start})::TINYINT"
        kept = "" if end is None else f"WHERE time < {end}"
        db.execute(f"CREATE VIEW assigned AS SELECT *, {index} AS split FROM unsplit {kept}")
    db.execute(f"""CREATE VIEW split_events AS
        FROM assigned UNION ALL SELECT *, 0::TINYINT FROM events WHERE {settled}""")


def train_on_all(db: Connection) -> None:
    """Moves the held-out events to training. The others count as `trained`."""
    db.execute("ALTER VIEW split_events RENAME TO held_out")
    db.execute("""CREATE VIEW split_events AS
        SELECT COLUMNS(lambda c: c NOT IN ('split', 'trained')),
        split = 0 AS trained, 0::TINYINT AS split FROM held_out""")


def wants_test(split: SplitSettings) -> bool:
    return bool(split.test_fraction or split.test_start)


def _split_by_user(db: Connection, split: SplitSettings, by_row: bool) -> None:
    order = "time DESC, position DESC" if by_row else "time DESC"
    from_end = f"dense_rank() OVER (PARTITION BY user_id ORDER BY {order})"
    last = 2 if wants_test(split) else 1
    index = f"greatest({last + split.period} - ({from_end} - 1) // {split.last_events}, 0)"
    db.execute(f"""CREATE TABLE assigned AS SELECT * REPLACE (split::TINYINT AS split)
        FROM (SELECT *, {index} AS split FROM unsplit) WHERE split <= {last}""")


def _split_new_events(db: Connection, split: SplitSettings) -> None:
    """By time, and within an instant by user, since a day's events may all have one date.

    They may be few, so a held-out split grows until it has both labels.
    """
    db.execute("""CREATE TABLE placed AS
        SELECT *, rank() OVER (ORDER BY time, md5(user_id)) AS place FROM unsplit""")
    (count,) = first_row(db, "SELECT count(*) FROM placed")

    def start(fraction: float, stop: int) -> int:
        lasts = f"SELECT max(place) AS last FROM placed WHERE place < {stop} GROUP BY label"
        (with_both,) = first_row(db, f"SELECT coalesce(min(last), {stop}) FROM ({lasts})")
        return min(stop - int(Fraction(str(fraction)) * count), with_both)

    test = start(split.test_fraction, count + 1) if split.test_fraction else count + 1
    index = f"(place >= {start(split.valid_fraction, test)})::TINYINT + (place >= {test})::TINYINT"
    db.execute(f"CREATE VIEW assigned AS SELECT * EXCLUDE (place), {index} AS split FROM placed")


def _take_given_splits(db: Connection, split: SplitSettings, by_row: bool) -> None:
    """Splits by the log's own column. Without validation rows, the last training rows serve."""
    if split.period:
        raise UserError("data.split.period must be 0, since the log brings its own splits.")
    db.execute("""CREATE TABLE assigned AS SELECT *, CASE
        WHEN lower(split_text) IN ('train', 'training') THEN 0
        WHEN lower(split_text) IN ('valid', 'validation', 'val', 'dev') THEN 1
        WHEN lower(split_text) = 'test' THEN 2 END::TINYINT AS split FROM unsplit""")
    if odd := first_row(db, "SELECT split_text FROM assigned WHERE split IS NULL LIMIT 1"):
        raise UserError(f"data.columns.split holds {odd[0]!r}. Use train, valid or test.")
    train, valid = first_row(
        db, "SELECT count(*) FILTER (split = 0), count(*) FILTER (split = 1) FROM assigned"
    )
    if not valid:
        order = "position DESC" if by_row else "md5(user_id)"
        db.execute(f"""UPDATE assigned SET split = 1 WHERE position IN (
            SELECT position FROM assigned WHERE split = 0 QUALIFY rank() OVER
            (ORDER BY time DESC, {order}) <= {int(train * Fraction(str(split.valid_fraction)))})""")


def _cuts(db: Connection, split: SplitSettings, time_format: str) -> tuple[int, int, int | None]:
    """The times at which validation and test start, and test ends. Ties go to the later split."""
    count = _rows_before(db, _NEVER)

    def cut(key: str, rows_before: Fraction) -> int:
        if split[key]:
            return parse_instant(split[key], f"data.split.{key}", time_format)
        return _time_of_row(db, max(int(rows_before), 0))

    # Exact fractions: in floating point, 1 − 0.1 − 0.2 falls a row short.
    before_test = (1 - Fraction(str(split.test_fraction))) * count
    test_start = cut("test_start", before_test)
    if split.test_start:
        before_test = Fraction(_rows_before(db, test_start))
    valid_start = cut("valid_start", before_test - Fraction(str(split.valid_fraction)) * count)
    if valid_start > test_start:
        raise UserError("data.split.valid_start lies after the start of test. Move it earlier.")
    if split.period:
        return _earlier_cuts(db, valid_start, test_start, split.period)
    return valid_start, test_start, None


def _earlier_cuts(
    db: Connection, valid_start: int, test_start: int, period: int
) -> tuple[int, int, int]:
    """Moves both cuts back by `period` times the number of test rows, so no two tests overlap."""
    valid_row, test_row, count = (_rows_before(db, t) for t in (valid_start, test_start, _NEVER))
    length = count - test_row
    if not length or valid_row <= period * length:
        raise UserError(
            f"data.split.period is {period}, which leaves no rows for training or for test. Use "
            "fewer periods, or a smaller data.split.test_fraction."
        )
    valid, test, end = (
        _time_of_row(db, row - period * length) for row in (valid_row, test_row, count)
    )
    return valid, test, end


def _rows_before(db: Connection, time: int) -> int:
    return first_row(db, f"SELECT count(*) FROM unsplit WHERE time < {time}")[0]


def _time_of_row(db: Connection, row: int) -> int:
    """In the order of time. It narrows a histogram, so that no column is sorted or held whole."""
    low, high, count = first_row(db, "SELECT min(time), max(time), count(*) FROM unsplit")
    if row >= count:
        return _NEVER
    while low < high:
        shift = max((high - low).bit_length() - _HISTOGRAM_BITS, 0)
        bins = db.execute(f"""SELECT count(*) AS size, min(time) AS low, max(time) AS high
            FROM unsplit WHERE time BETWEEN {low} AND {high}
            GROUP BY (time - ({low})) >> {shift} ORDER BY low""").fetchnumpy()
        own = int(np.cumsum(bins["size"]).searchsorted(row, "right"))
        row -= int(np.sum(bins["size"][:own]))
        low, high = int(bins["low"][own]), int(bins["high"][own])
    return low
