"""The next-item model gives a user without events the recent best sellers."""

from collections import Counter

import numpy as np
import pytest
from scipy.special import logit

from bst_jax import load_config, load_run, train_and_evaluate
from bst_jax.data.counting.best_sellers import HALF_LIFE, PRIOR_SHARE, best_seller_shares
from bst_jax.second_stage.scorer import NEW_USER_PRIOR_WEIGHT
from tests.data.test_counting import all_counted
from tests.helpers import START, TWO_STAGES, purchases

pytestmark = pytest.mark.filterwarnings("ignore::bst_jax.InputWarning")
ITEMS = [f"i{n}" for n in range(300)]


@pytest.mark.parametrize("by_clock", [True, False])
def test_the_shares_weigh_an_event_by_its_age_and_its_baskets_size(by_clock):
    events = purchases()
    known, counts, ids = all_counted(events)
    table_rows = len(counts.items)
    start, end = np.array(known.period) / 1e6
    sizes = Counter((e["user_id"], e["timestamp"]) for e in events)
    weights = dict.fromkeys(ids, 0.0)
    for e in events:
        age = max(end - e["timestamp"], 0) / (end - start) if by_clock else 0
        weights[e["item_id"]] += (
            0.5 ** (age / HALF_LIFE) / sizes[e["user_id"], e["timestamp"]] ** 0.5
        )
    shares = np.array([*weights.values()]) / sum(weights.values())
    expected = (1 - PRIOR_SHARE) * shares + PRIOR_SHARE / table_rows
    found = best_seller_shares(known, table_rows, by_clock)
    np.testing.assert_allclose(found[known.codes], expected, rtol=1e-6)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The best sellers change after 70% of the log, and new users keep coming."""
    rng, events = np.random.default_rng(0), []
    for row in range(4000):
        item = ((rng.zipf(1.4) - 1) + 150 * (row > 2800)) % 300
        user = rng.integers(row // 4 + 1) if row % 4 else row // 4 + 1
        events.append(
            {"user_id": f"u{user}", "item_id": f"i{item}", "timestamp": START + 999 * row}
        )
    folder = tmp_path_factory.mktemp("new_users")
    options = {"model.candidates": 20, "train.max_steps": 1, "model.logit_scale": 1.0}
    metrics = train_and_evaluate(
        load_config("log.py:next_item", TWO_STAGES | options), folder, events=events
    )
    return load_run(folder), metrics


def test_new_users_do_as_well_as_by_the_rule_even_if_the_network_knows_nothing(run):
    new_users = run[1]["test"]["ranking"]["slices"]["new_users"]
    rules = new_users["baselines"]
    assert new_users["recall@10"] > rules["recently_popular"]["recall@10"] - 0.02
    assert new_users["recall@10"] > rules["popular"]["recall@10"] + 0.1
    assert new_users["stages"]["network"]["recall@10"] < new_users["recall@10"] / 2


def test_a_new_users_logit_is_a_mean_of_the_networks_and_the_best_sellers(run):
    model, _ = run
    saved = model._saved
    counts = saved.second_stage.counts
    codes = saved.coder.vocabularies["item"].codes(["i0", "i1", "i5"])
    for item, share in zip(["i0", "i1", "i5"], counts.best_sellers[codes], strict=True):
        explanation = model.explain(item, user="a stranger")
        from_network = NEW_USER_PRIOR_WEIGHT * explanation.stages["network"]
        expected = from_network + (1 - NEW_USER_PRIOR_WEIGHT) * np.log(share)
        assert logit(explanation.score) == pytest.approx(expected, abs=1e-4)


def test_a_new_users_list_is_the_top_of_their_ranking_whatever_is_left_out(run):
    model, _ = run
    ranked = model.rank(ITEMS, user="a stranger")["item_id"].to_pylist()
    for left_out in (ranked[-1:], ranked[:70]):
        listed = model.recommend("a stranger", k=3, exclude=left_out)["item_id"].to_pylist()
        assert listed == [item for item in ranked if item not in left_out][:3]
