"""The position's part of a logit."""

import jax
import numpy as np
import pytest
from scipy.special import expit

from bst_jax.core.batch import (
    DISPLAY_POSITION,
    FIRST_CODE,
    LATEST_CLICK_POSITION,
    UNKNOWN,
    USER_COUNTS,
    Batch,
)
from bst_jax.model.position_bias import VISIT_SECONDS, PositionDiscount

ATTENTION = (1.0, 0.5, 1.2, 0.01)
CODES = np.array([UNKNOWN, *(FIRST_CODE + np.arange(4))])[:, None]


@pytest.mark.parametrize("appeal", [-30.0, -2.0, 0.0, 3.0, 30.0])
def test_the_chance_of_a_click_is_the_attention_times_the_appeal(appeal):
    def logits(appeals):
        batch = Batch({}, {DISPLAY_POSITION: CODES}, None)
        return appeals + PositionDiscount(ATTENTION).apply({}, appeals, batch)

    appeals = np.full((5, 1), appeal, np.float32)
    expected = expit(appeal) * np.array([1, 1, 0.5, 1, 0.01])  # No position beats the top.
    assert expit(logits(appeals)[:, 0]) == pytest.approx(expected, rel=1e-4)
    assert np.isfinite(jax.grad(lambda x: logits(x).sum())(appeals)).all()


@pytest.mark.parametrize(("age", "is_corrected"), [(0, 0), (60, 1), (VISIT_SECONDS + 1, 0)])
def test_only_an_item_of_this_visit_is_corrected_and_never_at_the_top(age, is_corrected):
    counts = np.zeros((5, 15), np.int32)
    counts[:, 13] = age
    target = {DISPLAY_POSITION: CODES, LATEST_CLICK_POSITION: CODES[::-1], USER_COUNTS: counts}
    appeals = np.zeros((5, 1), np.float32)
    discount = PositionDiscount(ATTENTION)
    plain, initial = discount.init_with_output(jax.random.key(0), appeals, Batch({}, target, None))
    learned = jax.tree.map(lambda weights: weights + 0.1, initial)
    corrected = discount.apply(learned, appeals, Batch({}, target, None))
    assert (corrected != plain)[:, 0].tolist() == [0, 0, *[is_corrected] * 3]
