"""This file measures the period that a log covers, so that a few wrong dates cannot move it.

Recent popularity is relative to that period: an event's age is a share of its length.

A *basket* is one user's positive events at one timestamp.
"""

from typing import NamedTuple

import numpy as np

from bst_jax.data.batches.batcher import Batcher
from bst_jax.data.store.events import EventStore, evenly_sampled
from bst_jax.data.store.indexes import changes

# The baskets to ignore at each end, since their dates may be wrong: a share, and a minimum number.
OUTLIER_SHARE = 0.001
MIN_OUTLIERS = 3


class Period(NamedTuple):
    """A `Period` has a start and an end in microseconds. A few baskets may lie outside it."""

    start: int
    end: int

    @property
    def length(self) -> int:
        """This is the period's length in microseconds."""
        return self.end - self.start

    def ages(self, times: np.ndarray) -> np.ndarray:
        """Returns how far each time lies before the end, as a share of the length.

        A later time counts as the end itself, so it weighs no more than any other recent one.
        """
        return np.maximum(self.end - times, 0) / max(self.length, 1)


def robust_period(basket_times: np.ndarray) -> Period:
    """Returns the period of these baskets, without the earliest and the latest few.

    It takes a time for each basket, since one order with a wrong date may have many rows.
    """
    count = len(basket_times)
    outliers = max(int(OUTLIER_SHARE * count), MIN_OUTLIERS)
    outliers = min(outliers, count // 4)  # A tiny log keeps its middle half.
    sorted_times = np.sort(basket_times)
    return Period(start=int(sorted_times[outliers]), end=int(sorted_times[count - 1 - outliers]))


def training_precedes_validation(batcher: Batcher) -> bool:
    """Returns whether all users' training events end before validation starts.

    Only then is recent popularity safe to use. Otherwise it would count other users' later events.
    """
    if batcher.data.split.by != "time":
        return False
    # A split column that came with the log need not follow the clock, so the times are checked.
    store = batcher.store
    return _period_of(store, store.train_rows).end <= _period_of(store, store.valid_rows).start


def _period_of(store: EventStore, rows: np.ndarray) -> Period:
    """Returns the period of these rows' baskets, from a sample if there are many."""
    rows = evenly_sampled(rows)
    times = store.times.take(rows)
    return robust_period(times[changes(store.users.take(rows), times)])
