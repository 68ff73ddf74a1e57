"""The intervals, on simulated scores whose true difference is known."""

import numpy as np
import pytest
from scipy.special import ndtr

from bst_jax.evaluation.findings import Findings, Result
from bst_jax.evaluation.row_metrics import auc, auc_influence
from bst_jax.evaluation.statistics import Difference, Estimate, Variance, difference
from bst_jax.reports import latex, sweep_tables
from bst_jax.reports import latex as paper_table
from bst_jax.reports.sweep_tables import bounds


def known(mean, margin):
    """A difference with this interval."""
    unit = Difference(0, (Variance("users", 1, 1000),)).margin
    return Difference(mean, (Variance("users", (margin / unit) ** 2, 1000),))


def experiment(rng, gain=0.0, seed_noise=0.0, user_noise=0.0, seeds=3, comparisons=1, periods=1):
    """Positives score `skill` higher. Skill varies by seed and by user, alike in all periods."""
    users = np.repeat(np.arange(60), 12)
    skills = [
        skill + rng.normal(0, seed_noise, (seeds, 1)) + rng.normal(0, user_noise, 60)[users]
        for skill in (1 + gain, 1)
    ]

    def period():
        labels, shared = rng.integers(0, 2, len(users)), rng.normal(size=len(users))
        scores = [labels * skill + shared + rng.normal(0, 0.1, skill.shape) for skill in skills]
        return [
            Estimate.from_rows((auc_influence(labels, s) for s in own), users) for own in scores
        ]

    sides = zip(*(period() for _ in range(periods)), strict=True)
    return difference(*map(Estimate.over_periods, sides), comparisons)


@pytest.mark.parametrize(
    ("seed_noise", "user_noise", "seeds"),
    [(0, 0, 3), (0.3, 0, 3), (0, 0.5, 3), (0.1, 0.5, 3), (0.2, 0.5, 2)],
)
def test_no_true_difference_is_rarely_found(seed_noise, user_noise, seeds):
    rng = np.random.default_rng(0)
    found = [experiment(rng, 0, seed_noise, user_noise, seeds).verdict() for _ in range(400)]
    assert found.count("not distinguishable") / 400 > 0.925  # 0.95, less its sampling error.


def test_periods_that_share_their_users_and_seeds_keep_the_level():
    rng = np.random.default_rng(0)
    found = [experiment(rng, 0, 0.03, 0.5, seeds=5, periods=4).verdict() for _ in range(300)]
    assert found.count("not distinguishable") / 300 > 0.92


def test_more_periods_narrow_the_interval():
    rng = np.random.default_rng(0)
    one, four = (
        np.mean([experiment(rng, gain=0.4, seeds=10, periods=n).margin for _ in range(10)])
        for n in (1, 4)
    )
    assert four == pytest.approx(one / 2, rel=0.15)


@pytest.mark.parametrize(
    ("mean", "margin", "verdict"),
    [
        (0.5, 1, "equivalent"),
        (1.5, 1.6, "not distinguishable"),
        (-1.5, 1.6, "not distinguishable"),
        (0.5, 0.4, "better"),
        (-0.5, 0.4, "worse"),
        (0, np.inf, "not distinguishable"),
    ],
)
def test_equivalence_needs_the_whole_interval_inside_the_margin(mean, margin, verdict):
    assert known(mean, margin).verdict(equivalence_margin=2) == verdict


def test_a_true_difference_is_covered_and_found():
    rng = np.random.default_rng(0)
    found = [experiment(rng, gain=0.4, seed_noise=0.02) for _ in range(100)]
    true = ndtr(1.4 / np.sqrt(2.02)) - ndtr(1 / np.sqrt(2.02))
    assert np.mean([abs(d.mean - true) < d.margin for d in found]) >= 0.93
    assert [d.verdict() for d in found].count("better") > 95
    assert experiment(rng, gain=-0.4).verdict() == "worse"


def test_a_repeat_finds_the_detectable_auc_four_times_in_five():
    rng, found = np.random.default_rng(0), []
    for _ in range(300):
        first, repeat = (experiment(rng, seed_noise=0.1, user_noise=0.2) for _ in range(2))
        found.append(repeat.low + first.detectable > 0)
    assert 0.74 < np.mean(found) < 0.87


def test_comparisons_widen_the_interval_and_one_seed_decides_nothing():
    one, two = (experiment(np.random.default_rng(0), comparisons=n) for n in (1, 2))
    assert two.margin > 1.1 * one.margin
    assert experiment(np.random.default_rng(0), gain=3, seeds=1).verdict() == "not distinguishable"


def test_influence_is_the_change_from_repeating_a_row():
    rng = np.random.default_rng(0)
    labels, scores = rng.integers(0, 2, 4000), rng.integers(0, 30, 4000)
    value, influence = auc_influence(labels, scores)
    assert value == pytest.approx(auc(labels, scores))
    for row in range(5):
        change = auc(np.r_[labels, labels[row]], np.r_[scores, scores[row]]) - value
        assert influence[row] == pytest.approx(change, rel=1e-2)


@pytest.mark.parametrize(
    ("means", "complete", "verdict"),
    [
        ((-2, -2), True, "reproduced"),
        ((-2, 0.5), True, "not reproduced"),
        ((-2, 0.1), True, "inconclusive"),
        ((0.1, -2), True, "not reproduced"),
        ((-2, 2), True, "contradicted"),
        ((-2, -2), False, "open"),
    ],
)
def test_the_claim_follows_the_intervals(means, complete, verdict):
    differences = {str(i): known(mean, 1) for i, mean in enumerate(means)}
    claimed = {"": 5, "0": 4}  # The gap claimed for "0" is 1, and for "1" the default of 0.8.
    findings = Findings([], {}, "", differences, complete)
    assert findings.claim_verdict(claimed, default_gap=0.8) == verdict


def test_only_an_open_comparison_says_what_it_needs():
    means = {"worse": -2, "gap ruled out": 0.5, "open": -0.2, "unclaimed": 0.3}
    chosen = dict.fromkeys(means, Result("", {}, [[{}]], [], None))
    findings = Findings([], chosen, "", {g: known(mean, 1) for g, mean in means.items()}, True)
    found = findings.needs({"": 5, "worse": 4, "gap ruled out": 4, "open": 4}, default_gap=1.2)
    assert {group: own.gap for group, own in found.items()} == {"open": 1, "unclaimed": 1.2}


@pytest.mark.parametrize(
    ("mean", "margin", "sentence"),
    [
        (0.003, 0.001, "gains at least 0.0020 and at most 0.0040"),
        (-0.003, 0.001, "loses at least 0.0020 and at most 0.0040"),
        (0.001, 0.003, "gains at most 0.0040 and loses at most 0.0020"),
        (0.0, 0.0, "gains at most 0.0000 and loses at most 0.0000"),
    ],
)
def test_an_interval_is_said_as_gains_and_losses_without_signs(mean, margin, sentence):
    findings = Findings([], {}, "a", {"b": known(mean, margin)}, complete=True)
    assert bounds(findings) == [f"b {sentence}, against a."]


@pytest.mark.parametrize("mean", [-4e-5, -0.0, 4e-5])
def test_a_difference_that_rounds_to_zero_has_no_sign(mean):
    findings = Findings([], {}, "a", {"b": known(mean, 1e-3)}, complete=True)
    cells = sweep_tables.comparison(findings.differences["b"], 0.002)
    assert cells["Difference (95%)"] == "0.0000 (-0.0010 to +0.0010)"
    assert (
        latex.text(paper_table._difference_cell("b", findings)) == "0.0000 ($-$0.0010, $+$0.0010)"
    )
