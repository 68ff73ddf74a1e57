"""The period that a log covers, measured so that a few rows with a wrong date cannot move it."""

from typing import NamedTuple

import numpy as np

# So many baskets at either end may have a wrong date: this share of them, and at least this number.
STRAY_SHARE = 0.001
FEWEST_STRAYS = 3


class Period(NamedTuple):
    """Its start and its end are in microseconds. A few baskets may lie outside it."""

    start: int
    end: int

    @property
    def length(self) -> int:
        return self.end - self.start

    def ages(self, times: np.ndarray) -> np.ndarray:
        """Returns how far each time lies before the end, as a share of the length.

        A later time counts as the end itself, so it weighs no more than any other recent one.
        """
        return np.maximum(self.end - times, 0) / max(self.length, 1)


def period_of(basket_times: np.ndarray) -> Period:
    """Returns the period of these baskets, without the earliest and the latest few.

    It takes a time for each basket, since one order with a wrong date may have many rows.
    """
    count = len(basket_times)
    strays = max(int(STRAY_SHARE * count), FEWEST_STRAYS)
    strays = min(strays, count // 4)  # A tiny log keeps its middle half.
    in_order = np.sort(basket_times)
    return Period(int(in_order[strays]), int(in_order[count - 1 - strays]))
