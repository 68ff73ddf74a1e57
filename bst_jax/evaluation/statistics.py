"""This module gives the interval of the difference between two settings in a metric.

A measured difference is uncertain for two independent reasons: other seeds would train other
models, and another sample of users would test them differently. Each reason gives one `Variance`,
and a `Difference` combines them. The module also says how many more seeds would decide a question.

A user's influence on a metric is how far, to first order, the metric would fall without their rows.
In the names of arrays, S counts seeds, U users and R rows.

A *setting* is one choice of config values, and is trained once for each seed. It may be tested on
several *periods*, which are separate stretches of the log.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
import scipy

from bst_jax.evaluation.row_metrics import Influence

CONFIDENCE = 0.95  # the chance that an interval holds the true value
POWER = 0.8  # A difference is detectable if an experiment finds it with this chance.
_SIMULATIONS = 40_000  # This many simulated experiments give `detectable` to about 1%.

MAX_SEEDS = 10_000  # `needs` searches only below this many seeds, and below MAX_PERIODS.
MAX_PERIODS = 100
MANY_SEEDS = 30  # Beyond this many seeds, it is worth suggesting more periods of the log.


class Variance(NamedTuple):
    """A `Variance` is one independent part of the variance of a difference."""

    source: Literal["seeds", "users", "attention"]  # The last is from estimating position bias.
    value: float
    degrees: float  # its degrees of freedom; 0 with one seed or one user, where it is unknown


@dataclass(frozen=True)
class Difference:
    """A `Difference` is one setting's metric minus another's, with its uncertainty."""

    mean: float
    variances: tuple[Variance, ...]
    comparisons: int = 1  # how many intervals must all hold together, by Bonferroni's rule
    sign: int = 1  # −1 for a metric in which lower is better

    @property
    def bounded(self) -> bool:
        """Whether every part of the variance could be estimated, so that there is an interval."""
        return all(variance.degrees for variance in self.variances)

    @property
    def margin(self) -> float:
        """Half the width of Banerjee's interval: √Σ t(degrees)² · variance, over the variances.

        Here t is Student's quantile for the confidence level. It holds even with two seeds.
        """
        if not self.bounded:
            return math.inf
        terms = (self._t_quantile(variance) ** 2 * variance.value for variance in self.variances)
        return math.sqrt(sum(terms))

    @property
    def low(self) -> float:
        """The lower end of the interval."""
        return self.mean - self.margin

    @property
    def high(self) -> float:
        """The upper end of the interval."""
        return self.mean + self.margin

    @property
    def interval(self) -> list[float] | None:
        """The interval as metrics.json holds it: [low, high], or None if it is unbounded."""
        return [self.low, self.high] if self.bounded else None

    @property
    def gain(self) -> tuple[float, float]:
        """The ends of the interval, signed so that higher is better."""
        mean_gain = self.sign * self.mean
        return mean_gain - self.margin, mean_gain + self.margin

    @property
    def detectable(self) -> float:
        """The smallest true difference that a repeat of the experiment would find with POWER.

        A repeat finds a difference d if d + its error > its margin. So this is the POWER quantile
        of margin − error, over simulated repeats. The variances are estimates, here and in the
        repeat, and with few seeds they are rough. So each simulation draws true variances that fit
        ours, and from those the repeat's error and margin.
        """
        if not self.bounded:
            return math.inf
        rng = np.random.default_rng(0)
        unit_errors = rng.normal(size=_SIMULATIONS)
        true_variances = np.zeros(_SIMULATIONS)
        squared_margins = np.zeros(_SIMULATIONS)
        for variance in self.variances:
            # An estimated variance is the true one times χ²(degrees) / degrees.
            ratios = rng.chisquare(variance.degrees, (2, _SIMULATIONS)) / variance.degrees
            our_ratios, repeat_ratios = ratios
            true_variances += variance.value / our_ratios
            t = self._t_quantile(variance)
            squared_margins += t**2 * variance.value / our_ratios * repeat_ratios
        errors = unit_errors * np.sqrt(true_variances)
        return float(np.quantile(np.sqrt(squared_margins) - errors, POWER))

    def verdict(self, equivalence_margin: float = 0.0) -> str:
        """Returns "better" or "worse" if the interval excludes 0.

        Otherwise it returns "equivalent" if the interval lies within ± `equivalence_margin`, and
        "not distinguishable" if it does not.
        """
        low, high = self.gain
        if low > 0:
            return "better"
        if high < 0:
            return "worse"
        if -equivalence_margin < low and high < equivalence_margin:
            return "equivalent"
        return "not distinguishable"

    def _t_quantile(self, variance: Variance) -> float:
        tail = (1 - CONFIDENCE) / 2 / self.comparisons
        return scipy.special.stdtrit(variance.degrees, 1 - tail)


class Estimate(NamedTuple):
    """An `Estimate` is one setting's metric for each seed, with each user's influence on it."""

    values_S: np.ndarray
    users_U: np.ndarray  # the users' ids or numbers
    influence_SU: np.ndarray

    @classmethod
    def from_rows(cls, seeds: Iterable[Influence], users_R: np.ndarray) -> "Estimate":
        """Sums the rows' influences by user, since one user's rows are not independent.

        Args:
            seeds: For each seed, the metric's value and each row's influence on it.
            users_R: Each row's user.
        """
        users_U, user_indices_R = np.unique(users_R, return_inverse=True)
        values = []
        influences = []
        for value, influence_R in seeds:
            values.append(value)
            influences.append(np.bincount(user_indices_R, influence_R))
        return cls(np.array(values), users_U, np.stack(influences))

    @classmethod
    def over_periods(cls, periods: Sequence["Estimate"]) -> "Estimate":
        """Returns the mean over periods of the log. Each user's rows stay one cluster."""
        values_S: Any = np.mean([period.values_S for period in periods], axis=0)
        influences = np.hstack([period.influence_SU for period in periods]) / len(periods)
        users = np.concatenate([period.users_U for period in periods])
        return cls.from_rows(zip(values_S, influences, strict=True), users)

    def for_seeds(self, seeds: slice) -> "Estimate":
        """Returns the estimate of only some of the seeds."""
        return Estimate(self.values_S[seeds], self.users_U, self.influence_SU[seeds])

    def minus(self, other: "Estimate") -> "Estimate":
        """Returns the paired difference from an estimate of the same users and as many seeds."""
        influence_SU = self.influence_SU - other.influence_SU
        return Estimate(self.values_S - other.values_S, self.users_U, influence_SU)


def difference(
    estimate: Estimate, reference: Estimate, comparisons: int = 1, sign: int = 1
) -> Difference:
    """Returns `estimate` minus `reference`, which must be measured on the same users.

    If both have equally many seeds, the seeds are paired in their order, and the seeds' variance is
    that of the pairs' differences. Otherwise each side adds the variance of its seeds.
    """
    if len(estimate.values_S) == len(reference.values_S):
        samples = [estimate.minus(reference)]
    else:
        samples = [estimate, reference]
    seed_variances = [_variance_of_seeds(sample.values_S) for sample in samples]
    influence_U = estimate.influence_SU.mean(0) - reference.influence_SU.mean(0)
    user_variance = variance_of_users(influence_U, samples)
    mean = float(estimate.values_S.mean() - reference.values_S.mean())
    return Difference(mean, (*seed_variances, user_variance), comparisons, sign)


def interval_by_user(estimate: Estimate) -> list[float] | None:
    """Returns the interval of one trained model's figure: value ± t · √(the users' variance)."""
    variance = variance_of_users(estimate.influence_SU[0])
    return Difference(float(estimate.values_S[0]), (variance,)).interval


def pooled(differences: Sequence[Difference], comparisons: int = 1) -> Difference:
    """Returns the plain mean of n differences that share neither seeds nor users.

    Each of their variances enters it divided by n².
    """
    variances = []
    for one in differences:
        for variance in one.variances:
            variances.append(variance._replace(value=variance.value / len(differences) ** 2))
    mean = float(np.mean([one.mean for one in differences]))
    return Difference(mean, tuple(variances), comparisons, differences[0].sign)


def _variance_of_seeds(values_S: np.ndarray) -> Variance:
    """Returns the variance of the mean over S seeds: their sample variance / S."""
    seed_count = len(values_S)
    value = float(values_S.var(ddof=1)) / seed_count if seed_count > 1 else 0.0
    return Variance("seeds", value, seed_count - 1)


def variance_of_users(influence_U: np.ndarray, samples: Sequence[Estimate] = ()) -> Variance:
    """Returns the variance that comes from the sample of users, and that more seeds cannot remove.

        variance = max(Σ influence² − the seeds' noise, 0) · U / (U − 1)

    Args:
        influence_U: Each user's influence, as a mean over the seeds.
        samples: The estimates behind that mean. Each user's mean still holds some of the seeds'
            noise. The seeds' variance counts that already, so it is subtracted here.
    """
    user_count = len(influence_U)
    if user_count < 2:
        return Variance("users", 0.0, 0)
    squares_U = influence_U**2
    seed_noise = sum(
        sample.influence_SU.var(0, ddof=1).sum() / len(sample.values_S)
        for sample in samples
        if len(sample.values_S) > 1
    )
    value = max(squares_U.sum() - seed_noise, 0.0) * user_count / (user_count - 1)
    # These are Satterthwaite's degrees of freedom. They are few if a few users have most rows.
    spread = user_count * squares_U.var()
    satterthwaite = 2 * squares_U.sum() ** 2 / spread if spread else math.inf
    return Variance("users", float(value), float(min(user_count - 1, satterthwaite)))


class Needs(NamedTuple):
    """`Needs` gives two ways to make a gap detectable. Each is None if no number is enough."""

    gap: float  # the true difference to be found
    seeds: int | None  # the seeds that it takes, in the periods that were run
    periods: int | None  # the periods that it takes with MANY_SEEDS, if each brought new users


def needs(difference: Difference, gap: float, periods: int) -> Needs:
    """Returns the seeds, or the periods, that would make `gap` detectable.

    It assumes that the variances are as estimated in `difference`, which has `periods` periods.
    """

    def seeds_suffice(seed_count: int) -> bool:
        return _rescaled(difference, seed_count, 1).detectable <= gap

    def periods_suffice(period_count: int) -> bool:
        return _rescaled(difference, MANY_SEEDS, period_count / periods).detectable <= gap

    seeds_run = round(difference.variances[0].degrees) + 1
    return Needs(
        gap,
        seeds=_first_where(seeds_suffice, range(seeds_run + 1, MAX_SEEDS)),
        periods=_first_where(periods_suffice, range(periods, MAX_PERIODS)),
    )


def _first_where(suffices: Callable[[int], bool], candidates: range) -> int | None:
    """Returns the first candidate that suffices, by bisection: all later ones must suffice too."""
    index = bisect_left(candidates, True, key=suffices)
    return candidates[index] if index < len(candidates) else None


def _rescaled(difference: Difference, seed_count: int, data_factor: float) -> Difference:
    """Returns the difference as if from `seed_count` seeds and `data_factor` times the users."""

    def rescaled(variance: Variance) -> Variance:
        if variance.source == "users":
            return Variance("users", variance.value / data_factor, variance.degrees * data_factor)
        variance_of_one_seed = variance.value * (variance.degrees + 1)
        return Variance("seeds", variance_of_one_seed / seed_count / data_factor, seed_count - 1)

    return replace(difference, variances=tuple(map(rescaled, difference.variances)))
