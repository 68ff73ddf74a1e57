"""Ranking the catalogue on the devices, against sorting all of its scores in NumPy."""

import sys
from unittest import mock

import jax
import numpy as np
import pytest

from bst_jax import load_config, load_dataset
from bst_jax.data.derived.interface import Pairs
from bst_jax.evaluation.ranking import HeldOutBaskets
from bst_jax.evaluation.top import Allowed, top_columns_with_and_without_seen
from bst_jax.families import family_of
from bst_jax.runs.building import build_trainer
from bst_jax.runs.ranking import build_ranking
from bst_jax.scoring import pair_ranker, search
from bst_jax.scoring.catalogue import Catalogue
from bst_jax.scoring.placement import AllDevices, OneDevice
from bst_jax.training import devices, hosts
from tests.commands import finish, start
from tests.helpers import NEXT_ITEM, TIMELINE, TINY, purchases
from tests.training.test_devices import free_port

MODELS = {"": TINY, "timeline": TIMELINE | {"model.num_blocks": 2}, "next_item": NEXT_ITEM}


def sorted_plainly(scores, is_barred, k):
    scores = np.where(is_barred, -np.inf, scores)
    columns = np.argsort(-scores, axis=1, kind="stable")[:, :k]
    best = np.take_along_axis(scores, columns, 1)
    return np.where(best > -np.inf, columns, -1), best


def check_search(placement, items, queries, k):
    """Small whole numbers make the products exact, and most of the scores tied."""
    rng = np.random.default_rng(items)
    vectors = rng.integers(-9, 10, (items, 3)).astype(np.float32)
    query_vectors = rng.integers(-2, 3, (queries, 3)).astype(np.float32)
    scores = query_vectors @ vectors.T
    hidden_shares = np.resize([0.5, 0, 1, 1 - k / 2 / items], queries)
    is_hidden = rng.random(scores.shape) < hidden_shares[:, None]
    asked = rng.integers(items, size=(queries, 7))

    place = placement.compile(devices.identity)
    index = search.ItemIndex(
        placement, items, lambda x: place(placement.divide(vectors.take(x, 0, mode="clip")))
    )
    top, asked_scores = index.search(query_vectors, k, is_hidden, asked)
    np.testing.assert_array_equal(top, sorted_plainly(scores, is_hidden, k))
    np.testing.assert_array_equal(asked_scores, np.take_along_axis(scores, asked, 1))
    rows_on_a_device = index.vectors.addressable_shards[0].data.shape[-2]
    assert rows_on_a_device < items / placement.device_count + search.BLOCK_ITEMS


@pytest.mark.parametrize(
    ("placement", "items", "queries", "k"),
    [
        (OneDevice(), 5, 1, 10),
        (OneDevice(), 4096, 131, 100),
        (OneDevice(), 5001, 4, 5000),
        (OneDevice(), 9001, 131, 10),
        (OneDevice(), 200_003, 5, 10),
        (AllDevices(), 140_003, 5, 100),
    ],
)
def test_a_search_finds_what_a_stable_sort_does(placement, items, queries, k):
    check_search(placement, items, queries, k)


def test_an_accelerators_search_of_groups_finds_the_same(monkeypatch):
    monkeypatch.setattr(search, "are_accelerators", lambda: True)
    check_search(OneDevice(), 210_001, 5, 10)


# With these sizes, each of four devices has two blocks, and a user's pairs need several calls.
@mock.patch.object(search, "BLOCK_ITEMS", 32)
@mock.patch.object(pair_ranker, "call_size", lambda batch: 16)
def check_ranker(recipe):
    """Rare items share an embedding, so some of the scores are tied."""
    keys = {"train.large_table_rows": 20, "data.min_count": 3, "model.user_dim": 8}
    config = load_config(f"log.py:{recipe}", MODELS[recipe] | keys)
    dataset = load_dataset(config, events=purchases(items=200))
    trainer = build_trainer(config, dataset)
    batcher = dataset.batcher
    store = batcher.store
    assert {"item", "user"} <= trainer.steps.large_tables
    rng = np.random.default_rng(0)
    shapes = trainer.state_shapes.params()
    params = jax.tree.map(lambda x: rng.normal(0, 0.4, x.shape).astype(np.float32), shapes)
    stacked = devices.from_host(params, trainer.split_arrays(params))
    users = HeldOutBaskets(batcher, "test", 6).users
    with mock.patch.object(devices, "unstack", side_effect=AssertionError("gathers the tables")):
        ranker = build_ranking(config, trainer).network(stacked)

    # The plain way gives each pair a batch row of its own, with whole tables.
    scorer = family_of(config).scorer(trainer.model, params)
    catalogue = Catalogue.from_store(batcher, store.item_rows)
    scores = np.stack([plain_scores(scorer, batcher, catalogue, users[[u]]) for u in range(6)])
    is_seen = np.zeros(scores.shape, bool)
    is_seen[users.barred(exclude_seen=True)] = True
    is_barred = rng.random(scores.shape) < 0.3
    k = 120
    expected_columns, expected_scores = sorted_plainly(scores, is_barred, k)
    assert (expected_scores[:, 1:99] == expected_scores[:, :98]).any()

    top = ranker.top(users, k, is_barred)
    np.testing.assert_array_equal(top.columns, expected_columns)
    np.testing.assert_allclose(top.scores, expected_scores, 1e-4, 1e-4)
    lists = top_columns_with_and_without_seen(ranker, users, k)
    np.testing.assert_array_equal(lists[0], sorted_plainly(scores, False, k)[0])
    np.testing.assert_array_equal(lists[1], sorted_plainly(scores, is_seen, k)[0])
    allowed = Allowed.of(users, ranker.items, is_barred)
    seen_scores = ranker.shortlist(users, k, allowed).seen_scores
    np.testing.assert_allclose(
        np.sort(seen_scores), np.sort(scores[is_seen & ~is_barred]), 1e-4, 1e-4
    )


def plain_scores(scorer, batcher, catalogue, user):
    pairs = user[np.zeros(len(catalogue.numbers), int)]
    codes = catalogue.codes | pairs.codes
    targets = batcher.fields.blank_targets(codes, catalogue.numbers, user.times)
    located = Pairs(user.everyone, pairs.users, pairs.stops, pairs.times, user.everyone)
    history = user.histories.read_spans(user.spans, user.times)
    batch = batcher.complete(history, batcher.add_pair_features(targets, located))
    return scorer.logits(batch)[:, 0]


@pytest.mark.parametrize("recipe", MODELS)
def test_a_runs_ranker_lists_what_scoring_every_pair_does(recipe):
    check_ranker(recipe)


def test_four_devices_and_two_hosts_rank_alike():
    module = "tests.scoring.test_ranking_on_devices"
    address = f"127.0.0.1:{free_port()}"
    processes = [start(module, JAX_NUM_CPU_DEVICES="4")]
    processes += [start(module, address, index, JAX_NUM_CPU_DEVICES="2") for index in "01"]
    assert all("ranked on 4 devices" in finish(process) for process in processes)


def on_several_devices(address=None, index=None):
    if address:
        hosts.join(address, 2, int(index))
    check_search(AllDevices(), 9001, 5, 5000)
    check_search(AllDevices(), 40_003, 5, 10)
    check_ranker("next_item")
    check_ranker("" if address else "timeline")
    print(f"ranked on {jax.device_count()} devices")


if __name__ == "__main__":
    on_several_devices(*sys.argv[1:])
