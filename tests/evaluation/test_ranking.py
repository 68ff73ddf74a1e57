"""The parts of ranking a catalogue, each against a plain computation."""

import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bst_jax import UserError, load_config, load_dataset
from bst_jax.data.batches.baskets import excludes_seen
from bst_jax.data.batches.shared_items import SharedItems
from bst_jax.data.counting.known_baskets import KnownBaskets
from bst_jax.data.derived.repeats import Repeats
from bst_jax.evaluation.list_metrics import gini, interval
from bst_jax.evaluation.ranking import HeldOutBaskets
from bst_jax.evaluation.row_metrics import mean_influence
from bst_jax.evaluation.rules import TifuKnn, baselines
from bst_jax.evaluation.statistics import Estimate, difference
from bst_jax.evaluation.top import top_k
from bst_jax.reports import ranking_table
from tests.helpers import TINY, purchases, random_events

EVENTS = purchases()


def dataset_of(overrides=None, events=EVENTS):
    return load_dataset(load_config("log.py", TINY | (overrides or {})), events=events)


def rows_of(store, user, stop):
    return [row for row in range(stop) if store.users[row] == user]


@given(st.integers(1, 900), st.integers(1, 6), st.integers(1, 2000), st.integers(0, 99))
def test_the_highest_are_those_of_a_stable_sort(items, k, distinct, seed):
    rng = np.random.default_rng(seed)
    scores = rng.integers(distinct, size=(3, items)).astype(np.float32)
    scores[0, rng.random(items) < 0.99] = -np.inf
    order = np.argsort(-scores, 1, kind="stable")[:, :k]
    expected = np.where(np.take_along_axis(scores, order, 1) > -np.inf, order, -1)
    np.testing.assert_array_equal(top_k(scores, k).columns, expected)


def test_repeats_describe_the_whole_past():
    events = [e | {"label": at % 3 // 2} for at, e in enumerate(EVENTS)]
    store, rng = dataset_of(events=events).store, np.random.default_rng(0)
    stops = rng.integers(len(events), size=300)
    users, items = (
        store.users[stops],
        store.items[np.maximum(stops - rng.integers(9, size=300), 0)],
    )
    repeats = Repeats(store, users)
    described, (owners, distinct) = (
        repeats.describe(users, items, stops),
        repeats.distinct(users, stops),
    )
    for at, (user, item, stop) in enumerate(zip(users, items, stops, strict=True)):
        past = rows_of(store, user, stop)
        assert sorted(distinct[owners == at]) == sorted({*store.items[past]})
        had, expected = [row for row in past if store.items[row] == item], [0] * 9
        if had:
            instants = sorted({*store.times[past]}, reverse=True)
            ages = [1 + instants.index(store.times[row]) for row in reversed(had)]
            seconds = (instants[0] - store.times[had[-1]]) // 10**6
            counts = [len(had), store.labels[had].sum(), len(past), len(instants)]
            expected = [*counts, seconds, ages[-1], *[*ages, 0, 0][:3]]
        assert described[at].tolist() == expected
    assert 50 < np.count_nonzero(described[:, 0]) < 250


@pytest.mark.parametrize("size", [8, 40, 48])
def test_drawn_items_stand_for_the_whole_catalogue(size):
    sampler = SharedItems(np.arange(40), np.arange(1, 41) ** 5, size)
    items, counts = sampler.draw((np.arange(4000) + 0.5) / 4000)
    assert all(len({*own[n > 0]}) == min(size, 40) for own, n in zip(items, counts, strict=True))
    mean_counts = np.bincount(items.ravel(), counts.ravel()) / 4000
    np.testing.assert_allclose(mean_counts[5:], 1, atol=0.05)


def test_the_baselines_are_the_plain_rules():
    batcher = dataset_of().batcher
    store, users = batcher.store, HeldOutBaskets(batcher, "test", 1000).users
    rules = baselines(KnownBaskets(batcher.histories, "test"))
    scores = {name: rule.scores(users) for name, rule in rules.items()}
    earlier, items = store.split_numbers < 2, range(len(store.item_codes))
    counts, times = Counter(store.items[earlier]), store.times[earlier]
    baskets = {*zip(store.users[earlier], times, strict=True)}
    start, *_, end = sorted(time for _, time in baskets)[3:-3]
    recent = Counter(store.items[earlier][times >= end - (end - start) // 10])
    buyers = [{*store.users[earlier & (store.items == item)]} for item in items]
    for at, (user, stop) in enumerate(zip(users.users, users.stops, strict=True)):
        past = store.items[rows_of(store, user, stop)].tolist()
        latest = {item: place for place, item in enumerate(past)}
        keys = {
            "popular": [(counts[i],) for i in items],
            "recently_popular": [(recent[i], counts[i]) for i in items],
            "buy_again": [(past.count(i), latest.get(i, -1), counts[i]) for i in items],
        }
        for name, key in keys.items():
            expected = sorted(items, key=key.__getitem__, reverse=True)
            assert np.argsort(-scores[name][at], kind="stable").tolist() == expected, name
        cosines = [
            sum(len(own & buyers[j]) / math.sqrt(len(own) * len(buyers[j])) for j in {*past} - {i})
            for i, own in enumerate(buyers)
        ]
        np.testing.assert_allclose(scores["neighbours"][at], cosines, 1e-4)


def test_tifu_knn_mixes_fading_counts_with_the_nearest_users(monkeypatch):
    monkeypatch.setattr(TifuKnn, "NEAREST", 5)
    monkeypatch.setattr(TifuKnn, "GROUPS", 3)
    batcher = dataset_of().batcher
    store, users = batcher.store, HeldOutBaskets(batcher, "test", 1000).users

    def vector(rows):
        instants, counts = sorted({*store.times[rows]}, reverse=True), np.zeros(30)
        size = math.ceil(len(instants) / 3)
        groups = [instants[at : at + size] for at in range(0, len(instants), size)]
        for row in rows:
            (age,) = (at for at, group in enumerate(groups) if store.times[row] in group)
            fading = 0.7**age * 0.9 ** groups[age].index(store.times[row])
            counts[store.items[row]] += fading / size / len(groups)
        return counts

    known = np.flatnonzero(store.split_numbers < 2)
    others = [vector(known[store.users[known] == user]) for user in {*store.users[known]}]
    scores = TifuKnn(KnownBaskets(batcher.histories, "test")).scores(users)
    for user, stop, found in zip(users.users, users.stops, scores, strict=True):
        own = vector(rows_of(store, user, stop))
        nearest = sorted(others, key=lambda other: np.square(other - own).sum())[:5]
        np.testing.assert_allclose(found.clip(0), 0.7 * own + 0.3 * np.mean(nearest, 0), atol=1e-5)


@given(st.lists(st.integers(0, 9), min_size=1, max_size=9).filter(any))
def test_gini_is_half_the_relative_mean_difference(counts):
    counts = np.array(counts)
    expected = abs(counts - counts[:, None]).mean() / counts.mean() / 2
    assert gini(counts[counts > 0], len(counts)) == pytest.approx(expected)


def test_the_verdict_says_which_rules_the_model_beats():
    gains = dict(
        zip(ranking_table.BASELINES, ([0.1, 0.2], [0.01, 0.2], [-0.2, -0.1], None), strict=False)
    )
    rules = {name: {"model_gain": {"recall@5": gain}} for name, gain in gains.items()}
    assert ranking_table.verdict({"k": [5], "baselines": rules}, "test") == (
        "By test recall@5, at 95%, the model beats most popular and recently popular; it loses to "
        "buy it again; it is not distinguishable from item-to-item neighbours."
    )


def test_without_seed_noise_a_sweeps_interval_is_that_of_the_users():
    gains = np.random.default_rng(0).normal(size=50)
    sides = (
        Estimate.from_rows([mean_influence(own)] * 2, np.arange(50)) for own in (gains, 0 * gains)
    )
    found = difference(*sides)
    assert [found.low, found.high] == pytest.approx(interval(gains), rel=0.02)


def test_a_smaller_sample_of_users_lies_within_a_larger():
    batcher = dataset_of().batcher
    few, many = (HeldOutBaskets(batcher, "test", most) for most in (4, 9))
    assert len(few.users) == 4 and {*few.users.users} < {*many.users.users}
    assert few.returning == many.returning > 9


def test_seen_items_are_left_out_only_where_nobody_repeats():
    once = list({(e["user_id"], e["item_id"]): e for e in EVENTS}.values())
    assert excludes_seen(dataset_of(events=once).batcher)
    assert not excludes_seen(dataset_of().batcher)
    assert excludes_seen(dataset_of({"data.seen": "exclude"}).batcher)


@pytest.mark.parametrize("same_time", ["hidden", "file_order"])
def test_only_file_order_lets_in_earlier_rows_of_the_instant(same_time):
    basket = [
        {"user_id": "z", "item_id": f"i{n}", "timestamp": EVENTS[0]["timestamp"]} for n in (7, 3, 5)
    ]
    batcher = dataset_of({"data.same_time": same_time}, EVENTS + basket).batcher
    rows, mask = batcher.histories.rows_in(
        batcher.histories.spans_for_rows(len(EVENTS) + np.arange(3))
    )
    pasts = [
        batcher.store.raw_ids("item", r[m]).to_pylist() for r, m in zip(rows, mask, strict=True)
    ]
    assert pasts == ([[], ["i7"], ["i7", "i3"]] if same_time == "file_order" else [[]] * 3)


@pytest.mark.parametrize("split", ["train", "test"])
@pytest.mark.parametrize("repeats", [False, True])
def test_negatives_may_be_repeats_but_never_of_their_basket(split, repeats):
    options = {"data.repeat_negatives": repeats, "data.negatives": "popular"}
    dataset = dataset_of(options | {"data.num_negatives": 3})
    store, (rows, item_rows, labels) = dataset.store, dataset.splits[split].all()
    known, owned = store.split_numbers <= (0 if split == "train" else 2), []
    for row, item in zip(rows[labels == 0], store.items[item_rows[labels == 0]], strict=True):
        own = known & (store.users == store.users[row]) & (store.items == item)
        assert not (own & (store.times == store.times[row])).any()
        owned.append(own.any())
    assert np.mean(owned) > 0.1 if repeats else not any(owned)


@pytest.mark.parametrize(("kind", "low", "high"), [("uniform", 0, 0.05), ("popular", 0.25, 0.45)])
def test_popular_negatives_follow_the_training_rows(kind, low, high):
    events = random_events(1500, users=600, labels=False)
    events = [e | {"item_id": "hit"} if int(e["user_id"][1:]) % 3 == 0 else e for e in events]
    dataset = dataset_of({"data.negatives": kind}, events)
    _, item_rows, labels = dataset.splits["train"].all()
    drawn = dataset.store.raw_ids("item", item_rows[labels == 0]).to_pylist()
    assert low < drawn.count("hit") / (len(drawn) * 2 / 3) < high


@pytest.mark.parametrize(
    ("key", "value"),
    [("train.select_by", "ndcg@20"), ("train.ranking_k", (0,)), ("data.seen", "no")],
)
def test_a_wrong_key_is_refused_by_name(key, value):
    with pytest.raises(UserError, match=key):
        dataset_of({key: value})
