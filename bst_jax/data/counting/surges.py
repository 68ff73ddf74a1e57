"""A *surge* is a recent rise in an item's popularity that is far larger than chance can explain.

The *second stage*, which re-ranks the next-item network's candidates by counts, is fitted on the
validation split. Unless that split holds a surge, the second stage cannot learn what one means. It
may even rank a new best seller lower, since it has never seen such counts. So a surge is estimated
from the counts alone, and sets a floor under the item's score.
"""

from collections.abc import Iterable

import numpy as np

from bst_jax.data.counting.known_baskets import KnownBaskets

# A recent count is lowered by this many standard errors. The margin is wide, since among the many
# items of a catalogue some will always be lucky.
STANDARD_ERRORS = 3.0


def estimate_surges(known: KnownBaskets, half_lives: Iterable[float]) -> np.ndarray:
    """Returns how far each item's recent share of the events surely exceeds its overall share.

    It is 0 for most items. Each item gets the largest excess under any of the half-lives, which
    are shares of the time that the log covers: in a log of 80 days, 1 / 8 stands for 10 days.
    """
    counts = known.counts()
    overall_shares = counts / counts.sum()
    ages = known.period.ages(known.times)
    is_latest = _is_latest_of_its_user_and_item(known)
    surges = np.zeros(len(counts))
    for half_life in half_lives:
        weights = 0.5 ** (ages / half_life)
        # A user counts once for an item, so that no single user can make a surge.
        recent_counts = _lower_bounds(known, weights * is_latest)
        surges = np.maximum(surges, recent_counts / weights.sum() - overall_shares)
    return surges


def _lower_bounds(known: KnownBaskets, weights: np.ndarray) -> np.ndarray:
    """Returns a lower confidence bound for each item's sum of these weights of the events.

    The events are taken as Poisson counts. A sum's square root is then nearly normal.
    """
    sums = known.counts(weights)
    variances = known.counts(weights**2)
    errors_of_roots = np.sqrt(variances / np.where(sums > 0, sums, 1)) / 2
    return np.maximum(np.sqrt(sums) - STANDARD_ERRORS * errors_of_roots, 0) ** 2


def _is_latest_of_its_user_and_item(known: KnownBaskets) -> np.ndarray:
    """Returns, for each event, whether it is the last that its user has with its item."""
    pairs = known.users.astype(np.int64) * len(known.codes) + known.items
    # A user's events are in the order of time, so a pair's first from the end is its latest.
    _, from_end = np.unique(pairs[::-1], return_index=True)
    is_latest = np.zeros(len(pairs), bool)
    is_latest[len(pairs) - 1 - from_end] = True
    return is_latest
