"""The attention by position is found, although the old ranker put its best items first."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize

from bst_jax.data.store import position_fit
from bst_jax.data.store.list_layout import detect_layout
from bst_jax.data.store.position_bias import NO_POSITION, PositionBias
from bst_jax.data.store.position_fit import fit_position_bias
from tests.biased_logs import LENGTH, POSITIONS, biased_log

CURVES = {
    "power": 1 / POSITIONS,
    "geometric": 0.8 ** (POSITIONS - 1),
    "fold": np.where(POSITIONS <= 3, 1, 0.3),
    "low fold": np.where(POSITIONS <= 6, 1, 0.3),
    "flat": np.ones(LENGTH),
}


@pytest.mark.parametrize("curve", CURVES)
def test_the_attention_is_found_where_the_click_rate_misses_it(curve):
    attention = CURVES[curve]
    log = biased_log(attention, requests=100_000)
    fitted = fit_position_bias(log.impressions())
    assert fitted.bias.attention == pytest.approx(attention, rel=0.12)
    assert not fitted.doubt
    assert fitted.falls == (curve != "flat")
    rates = log.clicks.mean(0)
    assert rates[-1] / rates[0] < 0.7 * attention[-1]


def test_the_intervals_hold_the_attention():
    held = []
    for seed in range(30):
        low, high = fit_position_bias(biased_log(seed=seed).impressions()).intervals()[4]
        held.append(low <= 1 / 5 <= high)
    assert sum(held) >= 26


def test_the_fit_is_a_poisson_regression_with_an_effect_for_each_item(monkeypatch):
    monkeypatch.setattr(position_fit, "_SMOOTHNESSES", [1e-9])
    monkeypatch.setattr(position_fit, "_SLOPE_DEVIATION", 1e4)
    monkeypatch.setattr(position_fit, "_GROUP_ROWS", 10**6)
    rows = biased_log(requests=1500).impressions()
    design = np.c_[np.eye(LENGTH)[rows.positions.astype(int) - 1, 1:], np.eye(40)[rows.items]]

    def loss_and_gradient(weights):
        logs = design @ weights
        return np.sum(np.exp(logs) - rows.labels * logs), (np.exp(logs) - rows.labels) @ design

    plain = minimize(loss_and_gradient, np.zeros(design.shape[1]), jac=True).x
    found = fit_position_bias(rows).bias.attention
    assert found[1:] == pytest.approx(np.exp(plain[: LENGTH - 1]), rel=1e-3)


def test_a_fixed_order_is_doubted_although_its_items_move_with_their_rivals():
    fitted = fit_position_bias(biased_log(row_noise=0).impressions())
    assert "hardly ever change places" in fitted.doubt


def test_items_that_are_shown_once_are_doubted_and_the_whole_fall_counts_as_attention():
    log = biased_log()
    rows = log.impressions()
    fitted = fit_position_bias(rows._replace(items=np.arange(len(rows.items))))
    assert "too few of its clicked items" in fitted.doubt
    rates = log.clicks.mean(0)
    assert fitted.bias.attention == pytest.approx(rates / rates[0], rel=0.25)


def test_positions_may_count_from_zero_and_some_may_be_missing():
    rows = biased_log().impressions()
    from_one = fit_position_bias(rows, rows.requests >= 10).bias
    positions = np.where(rows.requests < 10, [-1, NO_POSITION] * 16_000, rows.positions - 1)
    from_zero = fit_position_bias(rows._replace(positions=positions)).bias
    assert from_zero.attention == pytest.approx(from_one.attention)
    assert from_zero.positions == [*range(LENGTH)]


def test_a_stray_zero_is_not_the_top():
    rows = biased_log().impressions()
    is_stray = np.random.default_rng(0).random(len(rows.positions)) < 0.01
    fitted = fit_position_bias(rows._replace(positions=rows.positions * ~is_stray))
    assert fitted.bias.positions == [*POSITIONS]
    assert fitted.bias.attention == pytest.approx(fit_position_bias(rows).bias.attention, rel=0.05)


def test_attention_starts_again_on_each_page_that_is_a_request():
    rows = biased_log().impressions()
    pages = np.random.default_rng(0).choice(3, 4000, p=[0.7, 0.2, 0.1])[rows.requests]
    paged = fit_position_bias(rows._replace(positions=rows.positions + LENGTH * pages))
    one_page = fit_position_bias(rows)
    assert paged.bias.positions == [*range(1, 3 * LENGTH + 1)]
    assert paged.bias.attention == pytest.approx(3 * one_page.bias.attention)
    assert paged.intervals() == pytest.approx(np.tile(one_page.intervals(), (3, 1)))


def test_weights_stand_in_for_missing_rows_and_for_nothing_else():
    rows = biased_log(requests=100_000).impressions()
    weighted = rows._replace(weights=np.where(rows.labels, 1, 10.0))
    assert fit_position_bias(weighted).bias == fit_position_bias(rows).bias

    is_kept = (np.random.default_rng(0).random(len(rows.labels)) < 0.1) | (rows.labels == 1)
    sampled = weighted.where(is_kept)
    assert detect_layout(sampled).lacks_rows and not detect_layout(sampled).has_pages
    assert fit_position_bias(sampled).bias.attention == pytest.approx(1 / POSITIONS, rel=0.15)


def test_positions_that_every_request_skips_are_no_missing_rows():
    rows = biased_log(requests=100).impressions()
    assert not detect_layout(rows._replace(positions=10 * rows.positions)).lacks_rows


def test_a_column_that_clicks_rise_with_is_no_display_position():
    assert fit_position_bias(biased_log(POSITIONS / LENGTH).impressions()) is None


def test_a_log_with_one_position_or_no_click_has_no_bias():
    rows = biased_log(requests=50).impressions()
    assert fit_position_bias(rows._replace(positions=np.ones_like(rows.positions))) is None
    assert fit_position_bias(rows._replace(labels=0 * rows.labels)) is None


@given(st.lists(st.floats(0.01, 1), min_size=1, max_size=6), st.integers(1, 12))
def test_the_shares_of_a_whole_list_are_in_proportion_to_the_attention(lower, size):
    bias = PositionBias([*range(1, len(lower) + 2)], [1.0, *lower])
    positions = np.arange(1.0, size + 1)
    attention = np.array([bias.attention[min(at, len(lower))] for at in range(size)])
    assert bias.shares(positions, np.full(size, size)) == pytest.approx(attention / attention.sum())
