"""The intervals' level, the detectable difference and the seeds needed, by simulation."""

from dataclasses import replace

import numpy as np
import pytest

from bst_jax.evaluation import statistics
from bst_jax.evaluation.row_metrics import mean_influence
from bst_jax.evaluation.statistics import (
    Difference,
    Estimate,
    Needs,
    Variance,
    difference,
    needs,
    pooled,
)
from bst_jax.reports.sweep_tables import remedy

REPEATS = 600
# Deviations of a seed's effect, of a user's, and of one user's under one seed.
NOISES = {
    "seeds": (1, 0, 0),
    "users": (0, 10, 0),
    "both together": (0, 0, 10),
    "all": (0.5, 3, 8),
}


@pytest.fixture(autouse=True)
def _quicker(monkeypatch):
    monkeypatch.setattr(statistics, "_SIMULATIONS", 3000)


def experiment(rng, noise, seeds=3, other_seeds=0, comparisons=1, skew=0.0, users=100):
    """Two settings with no true difference. `skew` gives a few users most of the weight."""
    weights = rng.lognormal(0, skew, users)

    def estimate(count):
        shapes = ((count, 1), users, (count, users))
        values = sum(rng.normal(0, size, shape) for size, shape in zip(noise, shapes, strict=True))
        means = values @ weights / weights.sum()
        influence = (values - means[:, None]) * weights / weights.sum()
        return Estimate(means, np.arange(users), influence)

    return difference(estimate(seeds), estimate(other_seeds or seeds), comparisons)


def share_found(differences, true=0.0):
    return np.mean(np.abs(np.array([d.mean for d in differences]) + true) > margins(differences))


def margins(differences):
    return np.array([found.margin for found in differences])


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize(
    "design", [{"seeds": 2}, {"seeds": 10}, {"other_seeds": 5}, {"seeds": 10, "skew": 1.2}]
)
def test_the_level_holds(noise, design):
    rng = np.random.default_rng(0)
    found = [experiment(rng, NOISES[noise], **design) for _ in range(2000)]
    assert share_found(found) < 0.065  # 0.05, and three times its sampling error.


def test_the_seeds_noise_is_counted_once():
    rng = np.random.default_rng(0)
    found = [experiment(rng, NOISES["both together"], seeds=10) for _ in range(2000)]
    assert share_found(found) > 0.025  # Counted twice, it would give under 0.01.


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize(("seeds", "comparisons"), [(2, 1), (3, 1), (5, 5), (10, 2)])
def test_a_repeat_finds_the_detectable_difference_four_times_in_five(noise, seeds, comparisons):
    rng = np.random.default_rng(0)
    first, repeats = (
        [experiment(rng, NOISES[noise], seeds, comparisons=comparisons) for _ in range(REPEATS)]
        for _ in range(2)
    )
    assert 0.75 < share_found(repeats, [found.detectable for found in first]) < 0.86


def test_the_pooled_interval_holds_its_level_and_is_narrower():
    rng = np.random.default_rng(0)
    logs = [[experiment(rng, NOISES[name], seeds=10) for name in NOISES] for _ in range(1000)]
    together = [pooled(own) for own in logs]
    assert 0.01 < share_found(together) < 0.065
    assert margins(together).mean() < 0.6 * np.mean([margins(own).mean() for own in logs])


def test_the_seeds_that_are_asked_for_find_the_gap():
    rng, noise, gap = np.random.default_rng(0), (2, 1, 3), 2.0
    asked = [needs(experiment(rng, noise, seeds=6), gap, periods=1).seeds for _ in range(41)]
    seeds = int(np.median(asked))
    assert seeds > 6
    assert 0.72 < share_found([experiment(rng, noise, seeds) for _ in range(REPEATS)], gap) < 0.88


def test_no_number_of_seeds_helps_where_the_users_set_the_bound():
    found = Difference(0, (Variance("seeds", 1e-9, 4), Variance("users", 1e-6, 5000)))
    wanted = needs(found, 0.001, periods=2)
    assert wanted.seeds is None
    assert wanted.periods in (16, 17)  # (1.96 + 0.84)² times as many.
    assert "No number of seeds can" in (sentence := remedy("b", wanted))
    assert f"at least {wanted.periods} periods" in sentence
    assert remedy("b", Needs(0.001, 12, 1)).startswith("About 12 seeds in all would find")


def test_an_open_comparison_never_asks_for_fewer_seeds_than_it_had():
    found = Difference(-0.00045, (Variance("seeds", 4.5e-8, 9), Variance("users", 4e-9, 5000)))
    assert found.low < -0.0009 < 0 < found.high and found.detectable < 0.0009
    assert needs(found, 0.0009, periods=1).seeds == 11


def test_one_seed_leaves_the_interval_unbounded():
    values = np.random.default_rng(0).normal(size=(2, 1, 50))
    sides = (Estimate.from_rows(map(mean_influence, own), np.arange(50)) for own in values)
    found = difference(*sides)
    assert found.margin == found.detectable == np.inf
    assert replace(found, variances=found.variances[1:]).margin < 1
