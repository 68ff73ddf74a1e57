"""The metrics within a request, against every order that its ties allow."""

from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bst_jax import load_config, load_dataset
from bst_jax.evaluation.request_metrics import NAMES, by_request
from bst_jax.evaluation.request_slices import Slices
from tests.helpers import TINY, random_events

ROWS = st.lists(st.tuples(st.integers(-1, 1), st.integers(0, 2)), min_size=1, max_size=5)


def of_order(labels):
    pairs = [a > b for at, a in enumerate(labels) for b in labels[at + 1 :] if a != b]
    gains = [
        sum(label / np.log2(2 + at) for at, label in enumerate(own[:10]))
        for own in (labels, sorted(labels, reverse=True))
    ]
    return np.mean(pairs), 1 / (1 + labels.index(1)), gains[0] / gains[1]


@given(st.lists(ROWS, min_size=1, max_size=4))
def test_the_metrics_are_means_over_the_orders_of_tied_rows(requests):
    rows = [(*row, number) for number, own in enumerate(requests) for row in own]
    labels, scores, numbers = np.random.default_rng(0).permutation(rows).T
    expected = []
    for own in ([row for row in request if row[0] >= 0] for request in requests):
        if len({label for label, _ in own}) == 2:
            orders = (sorted(order, key=lambda row: -row[1]) for order in permutations(own))
            expected.append(np.mean([of_order([row[0] for row in o]) for o in orders], 0))
    clicked, found = by_request(labels, scores, numbers)
    assert labels[clicked].tolist() == [1] * len(expected)
    assert np.transpose([found[name] for name in NAMES]).ravel() == pytest.approx(
        np.ravel(expected)
    )


def test_ndcg_counts_the_first_ten_rows():
    labels = [0, 1] + [0] * 8 + [1] * 11
    _, found = by_request(np.array(labels), -np.arange(21), np.zeros(21, int))
    assert [found[name][0] for name in NAMES] == pytest.approx(of_order(labels))


def test_values_without_an_embedding_share_the_slice_unknown():
    events = random_events()
    for number, event in enumerate(sorted(events, key=lambda event: event["timestamp"])):
        event["category"] = "usual" if number < 390 else f"late{number}"
    test = load_dataset(load_config("log.py", TINY), events=events).splits["test"]
    slices = Slices(test, np.arange(len(test)), np.zeros(len(test), int))
    entries = slices.entries(np.zeros((len(test), len(NAMES))), {})
    counts = {entry["value"]: entry["count"] for entry in entries if entry["by"] == "category"}
    assert counts == {"usual": 30, "unknown": 10}
