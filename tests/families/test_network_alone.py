"""On simulated shops, the next-item network finds what each of its parts is there for."""

import numpy as np
import pytest

from bst_jax import load_config, load_run, train_and_evaluate
from tests.helpers import NEXT_ITEM, START

DAY = 86_400
OPTIONS = NEXT_ITEM | {"model.era_dim": 0, "data.max_history": 20, "train.batch_size": 64}


def trained(folder, events, options):
    return train_and_evaluate(
        load_config("log.py:next_item", OPTIONS | options), folder, events=events
    )


def orders_by_taste():
    """Each user orders from one of ten shelves of 20 items. Each order's last line is postage."""
    rng, events = np.random.default_rng(0), []
    for user in range(150):
        for day in range(5):
            items = [f"i{user % 10}-{n}" for n in rng.choice(20, 3, replace=False)] + ["postage"]
            order = {"user_id": f"u{user}", "timestamp": START + day * DAY + user}
            events += [order | {"item_id": item} for item in items]
    return events


def test_after_a_few_steps_it_knows_which_new_items_suit_a_user(tmp_path):
    def recall(name, options):
        options |= {"data.split.by": "user", "train.max_steps": 5}
        ranking = trained(tmp_path / name, orders_by_taste(), options)["test"]["ranking"]
        return ranking["new_only"]["recall@10"], ranking["baselines"]["popular"]["new_only"]

    own, popular = recall("recipe", {})
    assert own > 0.8 and popular["recall@10"] < 0.15
    assert recall("random start", {"train.spectral_init": False})[0] < own / 2


def changing_seasons():
    """Ten summer items sell for 70 days, and then ten winter items for 30. No user has a taste."""
    rng = np.random.default_rng(0)
    return [
        {
            "user_id": f"u{rng.integers(600)}",
            "item_id": f"{'summer' if row < 2100 else 'winter'}{rng.integers(10)}",
            "timestamp": START + row * DAY // 30,
        }
        for row in range(3000)
    ]


@pytest.mark.parametrize(("corrected", "season"), [(True, "winter"), (False, "summer")])
def test_it_learns_the_popularity_at_the_end_of_training(tmp_path, corrected, season):
    options = {"train.correct_drift": corrected, "train.select_by": "auc", "train.num_epochs": 3}
    trained(tmp_path, changing_seasons(), options)
    listed = load_run(tmp_path).recommend("a stranger", k=5)["item_id"].to_pylist()
    assert all(item.startswith(season) for item in listed)
