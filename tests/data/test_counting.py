"""The item-to-item counts, each against a plain computation."""

from collections import Counter, defaultdict
from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from bst_jax import load_config, load_dataset
from bst_jax.data.counting import ease, neighbours
from bst_jax.data.counting.affinities import DECAYS, HALF_LIVES, Affinities, Counts
from bst_jax.data.counting.known_baskets import KnownBaskets
from bst_jax.data.counting.surges import STANDARD_ERRORS, estimate_surges
from bst_jax.evaluation.rules import baselines
from tests.helpers import START, TINY, purchases

EVENTS = purchases(users=12, items=14)


def counted(events=EVENTS, by_clock=True):
    batcher = load_dataset(load_config("log.py", TINY), events=events).batcher
    known = KnownBaskets(batcher.histories, "test")
    return batcher, known, Counts.from_baskets(known, batcher.store.table_rows("item"), by_clock)


def entries_of(counts):
    starts, others, values = counts.neighbours
    owners = np.arange(len(starts) - 1).repeat(np.diff(starts))
    return dict(zip(zip(owners, others, strict=True), values, strict=True))


def baskets_in(store, rows):
    """Each user's, oldest first, as lists of item codes."""
    found = defaultdict(lambda: defaultdict(list))
    for row in rows[store.labels[rows] == 1]:
        found[store.users[row]][store.times[row]].append(store.item_codes[store.items[row]])
    return [[*own.values()] for own in found.values()]


@given(st.integers(0, 99))
def test_ease_is_a_ridge_regression_of_each_item_on_the_others(seed):
    had = (np.random.default_rng(seed).random((12, 7)) < 0.3).astype(np.float32)
    items, weights = ease.fit_ease(sparse.csr_array(had))
    assert items.tolist() == np.flatnonzero(had.sum(0) > 1).tolist()
    had = had[:, items]
    ridge = ease.RIDGE * np.sqrt(had.sum(0).mean()) * np.eye(len(items) - 1)
    for at in range(len(items)):
        others = np.delete(had, at, 1)
        expected = np.linalg.solve(others.T @ others + ridge, others.T @ had[:, at])
        np.testing.assert_allclose(weights[:, at], np.insert(expected, at, 0), atol=1e-6)


def test_ease_and_the_neighbours_keep_to_their_limits(monkeypatch):
    monkeypatch.setattr(ease, "MAX_ITEMS", 5)
    monkeypatch.setattr(neighbours, "MAX_NEIGHBOURS", 4)
    _, known, counts = counted()
    users = known.interactions.sum(0)
    assert sorted(users[known.ease.items]) == sorted(users)[-5:]
    assert {*np.diff(counts.neighbours.starts)[2:]} <= {2, 3, 4}


@pytest.mark.parametrize("pairs_per_chunk", [20, 10**6])
def test_the_neighbours_count_the_pairs_of_a_users_baskets(monkeypatch, pairs_per_chunk):
    monkeypatch.setattr(neighbours, "_PAIRS_PER_CHUNK", pairs_per_chunk)
    batcher, _, counts = counted([e | {"label": at % 5 > 0} for at, e in enumerate(EVENTS)])
    users = baskets_in(batcher.store, np.flatnonzero(batcher.store.split_numbers < 2))
    sizes = Counter(code for own in users for basket in own for code in basket)
    expected = defaultdict(lambda: np.zeros(4))
    for own in users:
        for (start, first), (end, second) in product(enumerate(own), repeat=2):
            step = end - start
            weights = [step == 1, 0.8**step * (step > 1), 0.7**-step * (step < 0), step == 0]
            for a, b in product({*first}, {*second}):
                if a != b and min(sizes[a], sizes[b]) > 1:
                    expected[a, b] += np.array(weights) / np.sqrt(sizes[a] * sizes[b])
    entries = entries_of(counts)
    assert len(expected) > 100 and expected.keys() <= entries.keys()
    for pair, values in entries.items():
        np.testing.assert_allclose(values[1:], expected[pair], atol=1e-5)


def test_an_affinity_is_a_fading_mean_over_the_past(monkeypatch):
    monkeypatch.setattr("bst_jax.data.counting.affinities.HISTORIES_PER_CHUNK", 7)
    (batcher, _, counts), rng = counted(), np.random.default_rng(0)
    store, entries = batcher.store, entries_of(counts)
    rows, items = rng.integers(len(EVENTS), size=200), rng.integers(14, size=200)
    values = Affinities(counts, False).values(batcher.make_pairs(rows, items))
    for row, code, found in zip(rows, store.item_codes[items], values, strict=True):
        earlier = (store.users == store.users[row]) & (store.times < store.times[row])
        (past,) = baskets_in(store, np.flatnonzero(earlier)) or [[]]
        sums, totals = np.zeros((6, len(DECAYS))), np.zeros(len(DECAYS))
        for age, basket in enumerate(reversed(past)):
            for own in basket:
                sums += np.outer([*entries.get((own, code), [0] * 5), own == code], DECAYS**age)
                totals += DECAYS**age
        np.testing.assert_allclose(found[:24], (sums / totals.clip(1)).ravel(), atol=1e-5)
        assert found[-3:].tolist() == [totals[-1], len(past), totals[0]]


def test_a_repeat_of_an_item_that_came_after_training_is_described_as_a_repeat():
    end = max(e["timestamp"] for e in EVENTS)
    late = [
        {"user_id": "z", "item_id": item, "timestamp": end + at}
        for at, item in enumerate(("new", "newer", "newest"), 1)
    ]
    batcher, _, counts = counted(EVENTS + late)
    rows = len(EVENTS) + np.arange(3)
    pairs = batcher.make_pairs(rows[[2, 2, 2]], batcher.store.items[rows])
    values = Affinities(counts, False).values(pairs)
    assert values[:, [20, 23]].tolist() == [[0, 0.5], [1, 0.5], [0, 0]]
    assert (values[:, 24] > 0).tolist() == [True, True, False]


DAY = 86_400


def changing_fashion(rows=2000):
    """Purchases over 60 days. Items come and go, so that the latest ones differ from the others."""
    rng = np.random.default_rng(0)
    return [
        {
            "user_id": f"u{rng.integers(100)}",
            "item_id": f"i{20 * row // rows + rng.integers(10)}",
            "timestamp": START + 60 * DAY * row // rows,
        }
        for row in range(rows)
    ]


def all_counted(events):
    """Returns the known baskets and the counts of all these events, and the items' ids."""
    held_out = [events[0] | {"split": "test"}]
    rows = [e | {"split": ("train", "valid")[at % 10 == 9]} for at, e in enumerate(events)]
    config = load_config("log.py", TINY | {"data.columns.split": "split"})
    batcher = load_dataset(config, events=rows + held_out).batcher
    known = KnownBaskets(batcher.histories, "test")
    counts = Counts.from_baskets(known, batcher.store.table_rows("item"), by_clock=True)
    return known, counts, batcher.store.tables["item"]["value"].to_pylist()


@pytest.mark.parametrize("lines", [1, 5])
@pytest.mark.parametrize("day", [60.3, 60.9, -3650])
def test_one_order_with_a_wrong_date_does_not_set_the_clock(day, lines):
    """Its rows weigh as if they had come at the log's nearer end. The reader drops later ones."""

    def recent_popularity(day):
        time = START + int(day * DAY)
        order = [{"user_id": "u1", "item_id": f"i{n}", "timestamp": time} for n in range(lines)]
        known, counts, _ = all_counted(changing_fashion() + order)
        by_rule = baselines(known)["recently_popular"].scores([0])[0]
        return counts.items[:, 2:], np.argsort(-by_rule)[:10].tolist()

    shares, best = recent_popularity(day)
    sound_shares, sound_best = recent_popularity(np.clip(day, 0, 60))
    np.testing.assert_allclose(shares, sound_shares, atol=0.01)
    assert best == sound_best


def test_a_surge_is_a_lower_bound_of_the_recent_share_less_the_overall_share():
    events = changing_fashion()
    known, _, ids = all_counted(events)
    start, end = np.array(known.period) / 1e6
    expected = dict.fromkeys(ids, 0.0)
    for half_life, item in product(HALF_LIVES, ids):
        ages = [max(end - e["timestamp"], 0) / (end - start) for e in events]
        weights = [0.5 ** (age / half_life) for age in ages]
        of_item = [(e, w) for e, w in zip(events, weights, strict=True) if e["item_id"] == item]
        latest = np.array([*{e["user_id"]: weight for e, weight in of_item}.values()])
        error = np.sqrt((latest**2).sum() / latest.sum()) / 2
        bound = max(np.sqrt(latest.sum()) - STANDARD_ERRORS * error, 0) ** 2
        expected[item] = max(expected[item], bound / sum(weights) - len(of_item) / len(events))
    assert 0 < np.count_nonzero([*expected.values()]) < len(ids)
    np.testing.assert_allclose(estimate_surges(known, HALF_LIVES), [*expected.values()], atol=1e-9)


def test_neither_chance_nor_a_single_user_makes_a_surge():
    rng = np.random.default_rng(0)
    steady = [e | {"item_id": f"i{rng.integers(50)}"} for e in changing_fashion()]
    hoarded = [e | {"user_id": "u1", "item_id": "hoarded"} for e in steady[-60:]]
    _, counts, _ = all_counted(steady + hoarded)
    assert not counts.surges.any()


def test_a_user_who_has_a_surging_item_gets_its_floor_only_if_others_repeat_it():
    steady = changing_fashion()
    once = [e | {"user_id": f"u{n}", "item_id": "once"} for n, e in enumerate(steady[-60:])]
    twice = [e | {"user_id": f"u{n % 30}", "item_id": "twice"} for n, e in enumerate(steady[-60:])]
    known, counts, ids = all_counted(steady + once + twice)
    codes = known.codes[[ids.index("once"), ids.index("twice")]]
    assert np.isfinite(counts.floors(codes, np.array([False, False]))).tolist() == [True, True]
    assert np.isfinite(counts.floors(codes, np.array([True, True]))).tolist() == [False, True]
