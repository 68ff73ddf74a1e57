"""How many seeds or periods it would take to find a given difference."""

from bisect import bisect_left
from dataclasses import replace
from typing import NamedTuple

from bst_jax.analysis.statistics import Difference, Variance

MOST_SEEDS, MOST_PERIODS = 10_000, 100
MANY_SEEDS = 30  # Past these, more periods are worth a word.


class Needs(NamedTuple):
    """Each is None where no number is enough."""

    gap: float
    seeds: int | None  # in the periods that were run
    periods: int | None  # with MANY_SEEDS seeds, if each new period brought new users


def needs(difference: Difference, gap: float, periods: int) -> Needs:
    """What more would make `gap` detectable, if the variances are as estimated."""
    run = round(difference.variances[0].degrees) + 1
    seeds, counts = range(run + 1, MOST_SEEDS), range(periods, MOST_PERIODS)
    enough = bisect_left(seeds, True, key=lambda n: _scaled(difference, n, 1).detectable <= gap)
    longer = bisect_left(
        counts, True, key=lambda n: _scaled(difference, MANY_SEEDS, n / periods).detectable <= gap
    )
    return Needs(gap, next(iter(seeds[enough:]), None), next(iter(counts[longer:]), None))


def _scaled(difference: Difference, seeds: int, more_rows: float) -> Difference:
    def scaled(part: Variance) -> Variance:
        if part.source == "users":
            return Variance("users", part.value / more_rows, part.degrees * more_rows)
        return Variance("seeds", part.value * (part.degrees + 1) / seeds / more_rows, seeds - 1)

    return replace(difference, variances=tuple(map(scaled, difference.variances)))
