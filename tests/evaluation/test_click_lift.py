"""The click lift, against its definition and against the truth of simulated logs."""

from itertools import permutations
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bst_jax.data.store.position_bias import NO_POSITION, PositionBias
from bst_jax.data.store.position_fit import FittedBias, fit_position_bias
from bst_jax.evaluation.attention import PositionAttention
from bst_jax.evaluation.click_lift import ClickLift, LoggedRequests
from tests.biased_logs import POSITIONS, biased_log

ATTENTION = np.array([1, 0.6, 0.5, 0.2, 0.1, 0.05])
# A row is a label and a score. A request's positions may have gaps, and come in any order.
REQUESTS = st.lists(
    st.tuples(
        st.lists(st.tuples(st.integers(0, 1), st.integers(0, 2)), min_size=1, max_size=4),
        st.permutations(range(len(ATTENTION))),
    ),
    min_size=1,
    max_size=4,
)


def known(attention):
    bias = PositionBias([*range(len(attention))], list(attention))
    return PositionAttention(FittedBias(bias, np.zeros((len(attention),) * 2), -1, 0), None, "")


def logged_requests(attention, requests, positions, labels):
    """Each request has a user of its own."""
    histories = SimpleNamespace(
        store=SimpleNamespace(display_positions=positions.astype(np.float32), users=requests)
    )
    return LoggedRequests(attention, histories, np.arange(len(labels)), requests, labels)


def columns_of(requests):
    rows = [
        (number, position, label, score)
        for number, (own, positions) in enumerate(requests)
        for (label, score), position in zip(own, positions, strict=False)
    ]
    return np.transpose(rows)


def gained_clicks(attention, requests):
    numbers, positions, labels, scores = columns_of(requests)
    logged = logged_requests(known(attention), numbers, positions, labels)
    change = logged.reordered(scores)
    return logged.clicks @ change.click_gains, change.attention_grad


@given(REQUESTS)
def test_each_click_is_weighted_by_the_attention_where_it_would_be(requests):
    expected = 0
    for own, positions in requests:
        rows = [(*row, position) for row, position in zip(own, positions, strict=False)]
        slots = sorted(position for _, _, position in rows)
        totals = [
            sum(
                label * (ATTENTION[slot] / ATTENTION[position] - 1)
                for (label, _, position), slot in zip(order, slots, strict=True)
            )
            for order in (sorted(tied, key=lambda row: -row[1]) for tied in permutations(rows))
        ]
        expected += np.mean(totals)
    assert gained_clicks(ATTENTION, requests)[0] == pytest.approx(expected)


@given(REQUESTS)
def test_the_slopes_are_those_of_the_gain_by_the_log_attention(requests):
    gain, slopes = gained_clicks(ATTENTION, requests)
    nudged = [gained_clicks(ATTENTION * np.exp(1e-7 * x), requests)[0] for x in np.eye(6)]
    assert slopes == pytest.approx((np.array(nudged) - gain) / 1e-7, abs=1e-4)


def test_a_request_that_lacks_a_position_is_left_out():
    requests = np.array([0, 0, 1, 1])
    positions = np.array([0, 1, 0, NO_POSITION])
    logged = logged_requests(known(ATTENTION), requests, positions, np.array([0, 1, 1, 0]))
    lift = ClickLift(known(ATTENTION))
    lift.add(logged, logged.reordered(np.array([0, 1, 0, 1])))
    assert lift.estimate().mean == pytest.approx(1 / 0.6 - 1)


def test_the_interval_holds_the_true_lift_and_is_not_too_wide():
    errors = []
    for seed in range(60):
        log = biased_log(requests=3000, seed=seed)
        rows = log.impressions()
        is_tested = rows.requests >= 2000
        attention = PositionAttention(fit_position_bias(rows, ~is_tested), None, "")
        tested = rows._make(column[is_tested] for column in rows)
        logged = logged_requests(attention, tested.requests, tested.positions, tested.labels)
        lift = ClickLift(attention)
        lift.add(logged, logged.reordered(log.appeal[tested.items]))
        found = lift.estimate()
        errors.append((found.mean - log.true_lift(log.appeal, 1 / POSITIONS)) / found.margin)
    assert np.sum(np.abs(errors) <= 1) >= 54
    assert np.std(errors) > 0.35  # An exact 95% interval gives 1 / 1.96.
