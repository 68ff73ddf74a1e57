"""This module cuts examples into periods of time, and says which of them each round learns.

Periods start at multiples of `Plan.period` since 1970. The *present* of a period is the time of its
latest example. The round after it takes every example whose label is known by that present. With
periods of five minutes and a wait of one:

    period         examples            present   its round learns
    10:00-10:05    10:01  10:04:30     10:04:30  10:01
    10:05-10:10    10:06  10:09        10:09     10:04:30  10:06

A loaded model knows no later time than its latest example either. So it gets the same rounds as a
replay of the same events. All times are in microseconds.
"""

from typing import NamedTuple

import numpy as np

from bst_jax.data.store.events import EventStore
from bst_jax.learning.plan import Plan

END_OF_TIME = np.iinfo(np.int64).max  # A round with this present takes every label as known.


class Period(NamedTuple):
    """A `Period` is a span of time that has examples, with the round that follows it."""

    start: int
    stop: int
    present: int
    due_rows: np.ndarray  # the store's rows that the round learns, of this period or earlier ones


class Timetable(NamedTuple):
    """A `Timetable` holds the periods of some examples."""

    periods: list[Period]
    waiting_rows: np.ndarray  # the examples whose labels are not known by the last present

    def with_final_round(self) -> "Timetable":
        """Returns the timetable with a last round that learns the waiting rows, as training would.

        That round's period is empty.
        """
        if not len(self.waiting_rows):
            return self
        last = Period(END_OF_TIME, END_OF_TIME, END_OF_TIME, self.waiting_rows)
        return Timetable([*self.periods, last], self.waiting_rows[:0])


def timetable(
    store: EventStore,
    rows: np.ndarray,
    plan: Plan,
    waiting_rows: np.ndarray | None = None,
    present: int | None = None,
) -> Timetable:
    """Returns the periods of some examples, in the order of time.

    Args:
        store: The log.
        rows: The examples.
        plan: It gives the length of a period, and the wait for a label.
        waiting_rows: Earlier examples that are still to be learned. They make no period.
        present: The present, if it is known. It is the last period's, and later examples wait.
    """
    is_past = np.ones(len(rows), bool) if present is None else store.times.take(rows) <= present
    past_rows = rows[is_past]
    numbers, period_by_row = np.unique(
        store.times.take(past_rows) // plan.period, return_inverse=True
    )
    starts = numbers * plan.period
    stops = starts + plan.period
    presents = starts.copy()
    np.maximum.at(presents, period_by_row, store.logged_times(past_rows))
    # A request's rows all have its first time, though its last may be logged after the period.
    presents = np.minimum(presents, stops - 1)
    if present is not None:
        presents[-1:] = present

    if waiting_rows is not None:
        rows = np.concatenate([waiting_rows, rows])
    round_by_row = presents.searchsorted(store.logged_times(rows) + plan.wait)
    order = np.argsort(round_by_row, kind="stable")
    edges = round_by_row[order].searchsorted(np.arange(1, len(presents) + 1))
    *due_rows, still_waiting = np.split(rows[order], edges)
    columns = zip(starts.tolist(), stops.tolist(), presents.tolist(), due_rows, strict=True)
    return Timetable([Period(*values) for values in columns], still_waiting)
