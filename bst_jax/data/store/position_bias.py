"""How users' attention falls with the position at which an item is shown.

This is the position-based click model: a user clicks an item if they notice it and want it, so
P(click) = attention[position] · appeal. The literature also calls the attention a propensity.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bst_jax.core.batch import FIRST_CODE, UNKNOWN

NO_POSITION = np.inf  # the position of a row that has none, in the store's array `shown`


@dataclass(frozen=True)
class PositionBias:
    """A log's attention by position, as estimated from its training rows.

    Positions are grouped into buckets. Near the top each has its own, and deep ones share theirs.
    """

    positions: Sequence[float]  # the first of each bucket, from the top
    attention: Sequence[float]  # in each bucket, as a multiple of the top's
    exempt_labels: Sequence[str] = ()  # which are recorded only after a click

    @property
    def edges(self) -> Sequence[float]:
        return self.positions[1:]

    def buckets(self, positions: np.ndarray) -> np.ndarray:
        """The bucket of each position. A row without one counts as shown at the top."""
        buckets = np.searchsorted(self.edges, positions, "right")
        return np.where(is_position(positions), buckets, 0)

    def at(self, positions: np.ndarray) -> np.ndarray:
        return np.take(self.attention, self.buckets(positions))

    def shares(self, positions: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Each row's share of the attention that a list of its size gets.

        The sum of an item's shares is in proportion to the clicks that its positions would lead
        one to expect. A row without a position gets an even share.
        """
        depths = np.arange(sizes.max(initial=0))
        totals = np.cumsum(self.at(self.positions[0] + depths))
        shares = np.minimum(self.at(positions) / totals[sizes - 1], 1)
        return np.where(is_position(positions), shares, 1 / sizes)

    def codes(self, positions: np.ndarray) -> np.ndarray:
        """The positions as a batch holds them, coded as a numeric feature's buckets are."""
        codes = np.where(is_position(positions), FIRST_CODE + self.buckets(positions), UNKNOWN)
        return codes.astype(np.int32)


def is_position(numbers: np.ndarray) -> np.ndarray:
    """False where a number stands for a missing position, as −1 often does."""
    return np.isfinite(numbers) & (numbers >= 0)
