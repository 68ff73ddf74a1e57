"""A position bias says how users' attention falls with the position at which an item is shown.

This is the position-based click model. A user clicks an item if they notice it and want it, so

    P(click) = attention[position] · appeal

The literature also calls the attention a propensity. `position_fit.py` estimates it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bst_jax.core.batch import FIRST_CODE, UNKNOWN

NO_POSITION = np.inf  # This is the display position of a row that has none.


@dataclass(frozen=True)
class PositionBias:
    """A `PositionBias` is a log's attention by position, as estimated from its training rows.

    Positions are grouped into buckets. Near the top each has its own, and deep ones share theirs.
    """

    positions: Sequence[float]  # the first position of each bucket, from the top
    attention: Sequence[float]  # the attention in each bucket, as a multiple of the top's
    # The bias does not apply to these labels, since they are recorded only after a click.
    exempt_labels: Sequence[str] = ()

    @property
    def edges(self) -> Sequence[float]:
        """These are the positions at which one bucket ends and the next one starts."""
        return self.positions[1:]

    def buckets(self, positions: np.ndarray) -> np.ndarray:
        """Returns the bucket of each position. A row without one counts as shown at the top."""
        buckets = np.searchsorted(self.edges, positions, "right")
        return np.where(is_position(positions), buckets, 0)

    def at(self, positions: np.ndarray) -> np.ndarray:
        """Returns the attention at each position."""
        return np.take(self.attention, self.buckets(positions))

    def shares(self, positions: np.ndarray, list_sizes: np.ndarray) -> np.ndarray:
        """Returns each row's share of all the attention that a list of its size gets.

        With the attention 1, 0.5 and 0.5, the top row of a list of three has the share 0.5. The sum
        of an item's shares is in proportion to the clicks that its positions would lead one to
        expect. A row without a position gets an even share.
        """
        positions_from_top = self.positions[0] + np.arange(list_sizes.max(initial=0))
        list_attention = np.cumsum(self.at(positions_from_top))[list_sizes - 1]
        shares = np.minimum(self.at(positions) / list_attention, 1)
        return np.where(is_position(positions), shares, 1 / list_sizes)

    def codes(self, positions: np.ndarray) -> np.ndarray:
        """Returns the positions as a batch holds them: FIRST_CODE plus the bucket, or UNKNOWN."""
        codes = np.where(is_position(positions), FIRST_CODE + self.buckets(positions), UNKNOWN)
        return codes.astype(np.int32)


def is_position(numbers: np.ndarray) -> np.ndarray:
    """Returns False where a number stands for a missing position, as −1 and NO_POSITION do."""
    return np.isfinite(numbers) & (numbers >= 0)
