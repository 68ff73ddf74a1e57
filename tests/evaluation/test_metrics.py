from zlib import crc32

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bst_jax.evaluation.metrics import JACKKNIFE_GROUPS, RowMetric
from bst_jax.evaluation.row_metrics import all_metrics, auc
from bst_jax.evaluation.statistics import difference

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


class MeanScore(RowMetric):
    def __call__(self, labels, scores, users):
        return scores.mean()


@pytest.mark.parametrize("user_count", [5, 400])
def test_the_jackknife_gives_its_textbook_variance(user_count):
    users = np.arange(user_count).repeat(3)
    ids = np.array([f"u{n}" for n in range(user_count)], object)
    scores = np.random.default_rng(0).random(len(users))
    labels = np.zeros(len(users))
    model = MeanScore().estimate(labels, [scores], users, ids)
    reference = MeanScore().estimate(labels, [0 * scores], users, ids)
    of_users = difference(model, reference).variances[-1]

    groups = np.array([crc32(name.encode()) % JACKKNIFE_GROUPS for name in ids[users]])
    left_out = np.array([scores[groups != group].mean() for group in set(groups)])
    count = len(left_out)
    expected = (count - 1) / count * ((left_out - left_out.mean()) ** 2).sum()
    assert of_users.value == pytest.approx(expected)
