import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bst_jax.evaluation.row_metrics import all_metrics, auc

ROWS = st.lists(st.tuples(st.integers(0, 1), st.integers(-3, 3), st.integers(0, 4)), max_size=40)


def pairwise_auc(labels, scores):
    differences = scores[labels == 1][:, None] - scores[labels == 0]
    return (np.sign(differences).mean() + 1) / 2


@given(ROWS)
def test_metrics_match_their_definitions(rows):
    labels, logits, _ = np.array([*rows, (0, 0, 0), (1, 1, 0)]).T
    metrics = all_metrics(labels.astype(np.int8), logits.astype(np.float32))
    p = 1 / (1 + np.exp(-logits))
    assert metrics == pytest.approx(
        {
            "auc": pairwise_auc(labels, logits),
            "logloss": -np.log(np.where(labels, p, 1 - p)).mean(),
            "calibration": p.mean() / labels.mean(),
            "rows": len(labels),
        }
    )


def test_extreme_logits_leave_the_metrics_finite():
    metrics = all_metrics(np.array([0, 1]), np.array([-200.0, 200.0]))
    assert (metrics["auc"], metrics["logloss"]) == (1, pytest.approx(0))


def test_counts_do_not_overflow_small_label_types():
    labels = np.repeat(np.int8([0, 1]), 100_000)
    assert auc(labels, np.arange(200_000.0)) == 1
