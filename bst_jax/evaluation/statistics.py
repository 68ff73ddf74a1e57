"""The difference of two settings in a metric: its interval, and the seeds that would decide it."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy.special import stdtrit

from bst_jax.evaluation.row_metrics import Influence

CONFIDENCE = 0.95
POWER = 0.8
_REPEATS = 40_000  # simulated for `detectable`, which they fix to about 1%


class Variance(NamedTuple):
    """One independent part of a difference's variance."""

    source: Literal["seeds", "users", "attention"]
    value: float
    degrees: float  # of freedom; 0 with one seed or one user, which leave the value unknown


@dataclass(frozen=True)
class Difference:
    mean: float
    variances: tuple[Variance, ...]
    comparisons: int = 1  # Bonferroni's rule spreads the level over them.
    sign: int = 1  # −1 where lower is better

    @property
    def bounded(self) -> bool:
        return all(part.degrees for part in self.variances)

    @property
    def margin(self) -> float:
        """Half of Banerjee's interval, √Σ t²(degrees) · variance. It holds even with two seeds."""
        if not self.bounded:
            return math.inf
        return math.sqrt(sum(self._t(part) ** 2 * part.value for part in self.variances))

    @property
    def low(self) -> float:
        return self.mean - self.margin

    @property
    def high(self) -> float:
        return self.mean + self.margin

    @property
    def interval(self) -> list[float] | None:
        """As metrics.json has it."""
        return [self.low, self.high] if self.bounded else None

    @property
    def gain(self) -> tuple[float, float]:
        """The interval, turned so that higher is better."""
        return self.sign * self.mean - self.margin, self.sign * self.mean + self.margin

    @property
    def detectable(self) -> float:
        """The true difference that a repeat of the experiment would find with POWER.

        The variances are estimates, here and in the repeat, and with few seeds they are rough. So
        it draws true variances that fit ours, and from those the repeat's error and margin.
        """
        if not self.bounded:
            return math.inf
        rng = np.random.default_rng(0)
        error = rng.normal(size=_REPEATS)
        variance, squared_margin = np.zeros((2, _REPEATS))
        for part in self.variances:
            ours, repeated = rng.chisquare(part.degrees, (2, _REPEATS)) / part.degrees
            variance += part.value / ours
            squared_margin += self._t(part) ** 2 * part.value / ours * repeated
        return float(np.quantile(np.sqrt(squared_margin) - error * np.sqrt(variance), POWER))

    def verdict(self, equivalence_margin: float = 0.0) -> str:
        low, high = self.gain
        if low > 0:
            return "better"
        if high < 0:
            return "worse"
        within = -equivalence_margin < low and high < equivalence_margin
        return "equivalent" if within else "not distinguishable"

    def _t(self, part: Variance) -> float:
        return stdtrit(part.degrees, 1 - (1 - CONFIDENCE) / 2 / self.comparisons)


class Estimate(NamedTuple):
    """One setting's metric for each of S seeds, and how far each of U users moves it."""

    values_S: np.ndarray
    users_U: np.ndarray
    influence_SU: np.ndarray

    @classmethod
    def of(cls, seeds: Iterable[Influence], users_R: np.ndarray) -> "Estimate":
        """A user's rows are one cluster."""
        users_U, places = np.unique(users_R, return_inverse=True)
        by_user = [(value, np.bincount(places, by_row)) for value, by_row in seeds]
        values, influences = zip(*by_user, strict=True)
        return cls(np.array(values), users_U, np.stack(influences))

    @classmethod
    def over_periods(cls, periods: Sequence["Estimate"]) -> "Estimate":
        """Their mean. A user's rows of all periods are one cluster."""
        values: Any = np.mean([period.values_S for period in periods], 0)
        influence = np.hstack([period.influence_SU for period in periods]) / len(periods)
        users = np.concatenate([period.users_U for period in periods])
        return cls.of(zip(values, influence, strict=True), users)


def difference(
    own: Estimate, reference: Estimate, comparisons: int = 1, sign: int = 1
) -> Difference:
    """Of two estimates from the same users. Equal numbers of seeds are paired, in their order."""
    sides = [own, reference]
    if len(own.values_S) == len(reference.values_S):
        influence = own.influence_SU - reference.influence_SU
        sides = [Estimate(own.values_S - reference.values_S, own.users_U, influence)]
    by_user = own.influence_SU.mean(0) - reference.influence_SU.mean(0)
    of_seeds = (_of_seeds(side.values_S) for side in sides)
    variances = (*of_seeds, variance_of_users(by_user, sides))
    mean = float(own.values_S.mean() - reference.values_S.mean())
    return Difference(mean, variances, comparisons, sign)


def interval_by_user(estimate: Estimate) -> list[float] | None:
    """Of one trained model's figure."""
    variance = variance_of_users(estimate.influence_SU[0])
    return Difference(float(estimate.values_S[0]), (variance,)).interval


def pooled(differences: Sequence[Difference], comparisons: int = 1) -> Difference:
    """The plain mean of differences that share neither seeds nor users."""
    parts = (part for each in differences for part in each.variances)
    variances = tuple(part._replace(value=part.value / len(differences) ** 2) for part in parts)
    mean = float(np.mean([each.mean for each in differences]))
    return Difference(mean, variances, comparisons, differences[0].sign)


def _of_seeds(values_S: np.ndarray) -> Variance:
    seeds = len(values_S)
    return Variance("seeds", float(values_S.var(ddof=1)) / seeds if seeds > 1 else 0.0, seeds - 1)


def variance_of_users(influence_U: np.ndarray, sides: Sequence[Estimate] = ()) -> Variance:
    """What would be left with endless seeds.

    Each user's influence also holds the seeds' noise, which the seeds' variance counts already.
    """
    users, squares = len(influence_U), influence_U**2
    if users < 2:
        return Variance("users", 0.0, 0)
    noisy = (side.influence_SU for side in sides if len(side.values_S) > 1)
    noise = sum(influence.var(0, ddof=1).sum() / len(influence) for influence in noisy)
    value = max(squares.sum() - noise, 0.0) * users / (users - 1)
    # Satterthwaite's degrees of freedom, which are few if a few users have most of the rows.
    spread = users * squares.var()
    degrees = min(users - 1, 2 * squares.sum() ** 2 / spread if spread else math.inf)
    return Variance("users", float(value), float(degrees))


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
