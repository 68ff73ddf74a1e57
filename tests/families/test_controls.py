"""The simulated controls follow their rules, and attention solves the one that needs it."""

import pytest

from bst_jax import load_config, train_and_evaluate
from bst_jax.data.layouts.control import MEMORY_EVENTS, RULES, simulate


def plain_sign(rule, past, target):
    if rule == "attention":
        votes = sum(2 * e["label"] - 1 for e in past if e["category"] == target["category"])
        return (votes > 0) - (votes < 0)
    if rule == "gap":
        return (1 if target["timestamp"] - past[-1]["timestamp"] < 600 else -1) if past else 0
    if rule == "depth":
        return 1 if len({event["item_id"] for event in past}) < len(past) else -1
    return -1 if target["item_id"] % 2 else 1


@pytest.mark.parametrize("rule", RULES)
def test_the_true_probability_follows_from_the_visible_history(rule):
    events = simulate(rule, users=60, events_per_user=30, seed=0).to_pylist()
    for row, event in enumerate(events):
        past = events[row - min(row % 30, MEMORY_EVENTS) : row]
        assert event["true_probability"] == pytest.approx(0.5 + 0.4 * plain_sign(rule, past, event))
    likely = [event["label"] for event in events if event["true_probability"] > 0.8]
    assert sum(likely) / len(likely) == pytest.approx(0.9, abs=0.05)


def test_attention_solves_what_its_even_control_cannot(tmp_path):
    attending, even = (
        train_and_evaluate(
            load_config("control.py", {"train.num_epochs": 1, "model.even_attention": even}),
            tmp_path / str(even),
        )
        for even in (False, True)
    )
    assert attending["test"]["auc"] > attending["test"]["best_possible_auc"] - 0.04
    assert even["test"]["auc"] < attending["test"]["auc"] - 0.1
    assert even["diagnostics"]["attention_distance"] < 1e-6
    assert attending["diagnostics"]["attention_distance"] > 0.2
