"""New users and short histories are measured by themselves, and as `recommend` serves them."""

from collections import Counter, defaultdict

import numpy as np
import pyarrow.parquet as pq
import pytest

from bst_jax import load_config, load_dataset, load_run, train_and_evaluate
from bst_jax.core.batch import UNKNOWN
from bst_jax.data.counting.known_baskets import KnownBaskets
from bst_jax.evaluation.held_out import HeldOutBaskets
from bst_jax.evaluation.ranking import RankingMeasure
from bst_jax.evaluation.replay_ranking import ReplayRanking
from bst_jax.evaluation.rules import baselines
from bst_jax.evaluation.top import DenseRanker, top_columns
from bst_jax.families import family_of
from tests.helpers import START, TINY, TWO_STAGES, purchases

pytestmark = pytest.mark.filterwarnings("ignore::bst_jax.InputWarning")
DAY = 86_400
TEST_START = START + 80 * DAY
OPTIONS = {
    "data.split.valid_start": str(START + 65 * DAY),
    "data.split.test_start": str(TEST_START),
    "data.features.user": ("country",),
    "model.user_dim": 4,
    "train.ranking_k": (5, 10),
}


def latecomers(prefix, count, earlier_events):
    """Users with a few training events, and with two baskets in test."""
    rng = np.random.default_rng(earlier_events)
    events = []
    for user in range(count):
        first_test_day = 80 + user % 15
        for day in [*range(earlier_events), *[first_test_day] * 3, 99]:
            item = rng.integers(30)
            event = {"user_id": f"{prefix}{user}", "item_id": f"i{item}"}
            events.append(event | {"category": f"c{item % 5}", "timestamp": START + day * DAY})
    return events


def country_of(user):
    return f"country{int(user[1:]) % 3}"


# The new users' ids sort first, so one of them has the store's first row.
EVENTS = purchases() + latecomers("a", 24, 0) + latecomers("s", 8, 1) + latecomers("t", 8, 2)
EVENTS += latecomers("v", 8, 3)
EVENTS = [event | {"country": country_of(event["user_id"])} for event in EVENTS]
PAST = [event for event in EVENTS if event["timestamp"] < TEST_START]
EARLIER_EVENTS = Counter(event["user_id"] for event in PAST)


def first_test_baskets():
    baskets, first_times = defaultdict(set), {}
    for event in sorted(EVENTS, key=lambda event: event["timestamp"])[len(PAST) :]:
        if first_times.setdefault(event["user_id"], event["timestamp"]) == event["timestamp"]:
            baskets[event["user_id"]].add(event["item_id"])
    return baskets


BASKETS = first_test_baskets()
NEW = [user for user in BASKETS if not EARLIER_EVENTS[user]]
SHORT = [user for user in BASKETS if EARLIER_EVENTS[user] in (1, 2)]
RETURNING = [user for user in BASKETS if EARLIER_EVENTS[user]]


@pytest.fixture(scope="module")
def batcher():
    return load_dataset(load_config("log.py", TINY | OPTIONS), events=EVENTS).batcher


def ranking_measure(batcher, max_scores=10**6):
    return RankingMeasure(batcher, family_of(load_config("log.py")).train, None, True, max_scores)


@pytest.fixture(scope="module", params=["log.py", "log.py:next_item"])
def run(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("slices")
    options = TWO_STAGES if "next_item" in request.param else TINY
    config = load_config(request.param, options | OPTIONS)
    return folder, train_and_evaluate(config, folder, events=EVENTS)


def recalls(table, users, k):
    lists = defaultdict(list)
    for row in table.to_pylist():
        lists[row["user_id"]].append(row["item_id"])
    return [len(BASKETS[user] & {*lists[user][:k]}) / len(BASKETS[user]) for user in users]


def test_each_slice_has_the_recall_of_what_is_recommended_to_its_users(run):
    folder, metrics = run
    ranking = metrics["test"]["ranking"]
    asked = [{"user_id": user, "country": country_of(user)} for user in BASKETS]
    table = load_run(folder).recommend(asked, history=PAST)
    groups = [
        (ranking, RETURNING),
        (ranking["slices"]["new_users"], NEW),
        (ranking["slices"]["short_histories"], SHORT),
    ]
    for figures, users in groups:
        assert figures["users"] == figures["of_users"] == len(users) >= 16
        for k in (5, 10):
            assert figures[f"recall@{k}"] == pytest.approx(np.mean(recalls(table, users, k)))
    assert sorted(pq.read_table(folder / "ranking.parquet")["user_id"].to_pylist()) == sorted(
        RETURNING
    )


def test_a_slice_has_the_headlines_shape_and_its_own_gains(run):
    ranking = run[1]["test"]["ranking"]
    for figures in ranking["slices"].values():
        assert figures.keys() == ranking.keys() - {"slices"}
        for kind in ("stages", "baselines"):
            assert figures[kind].keys() == ranking[kind].keys()
            for rival in figures[kind].values():
                gain = figures["recall@10"] - rival["recall@10"]
                assert np.mean(rival["model_gain"]["recall@10"]) == pytest.approx(gain)
                assert rival["users"] == figures["users"]


def test_new_users_have_their_own_features_and_no_history(batcher):
    store = batcher.store
    baskets = HeldOutBaskets(batcher, "test", 0, max_new=99)
    users = baskets.users
    assert sorted(store.user_ids.take(users.users).to_pylist()) == sorted(NEW)
    assert not users.spans.length.any() and not baskets.truth.repeated.any()
    assert (users.codes["user"] == UNKNOWN).all()
    (country,) = set(users.codes) - {"user"}
    own_codes = store.target_codes(country, store.user_offsets[users.users])
    np.testing.assert_array_equal(users.codes[country], own_codes)
    assert len(np.unique(own_codes)) == 3


@pytest.mark.parametrize("max_returning", [7, 99])
def test_new_users_change_nothing_of_the_returning_ones(batcher, max_returning):
    alone = HeldOutBaskets(batcher, "test", max_returning)
    both = HeldOutBaskets(batcher, "test", max_returning, max_new=5)
    assert both.is_new.tolist() == [False] * len(alone.users) + [True] * 5
    part = both.where(~both.is_new)
    np.testing.assert_equal(tuple(part.truth), tuple(alone.truth))
    for name in ("users", "stops", "times", "codes"):
        np.testing.assert_equal(getattr(part.users, name), getattr(alone.users, name))


def test_for_a_new_user_every_personalised_rule_lists_the_most_popular(batcher):
    users = HeldOutBaskets(batcher, "test", 0, max_new=99).users
    rules = baselines(KnownBaskets(batcher.histories, "test"))
    lists = {name: top_columns(rule, users, 10, False) for name, rule in rules.items()}
    for name in ("buy_again", "neighbours", "ease", "tifu_knn"):
        np.testing.assert_array_equal(lists[name], lists["popular"], name)


class RankerByUser(DenseRanker):
    """It gives each user fixed random scores."""

    users_per_call = 7

    def __init__(self, store):
        self.items = store.item_count
        self._scores = np.random.default_rng(0).random((store.user_count, self.items))

    def scores(self, users):
        return self._scores[users.users]


def test_new_users_add_little_to_a_limited_sample(batcher):
    ranking = ranking_measure(batcher, max_scores=48 * batcher.store.item_count)
    metrics = ranking.measure(RankerByUser(batcher.store), {}, "test").metrics
    new = metrics["slices"]["new_users"]
    assert (metrics["users"], new["users"], new["of_users"]) == (48, 12, len(NEW))
    assert metrics["slices"]["short_histories"]["of_users"] == len(SHORT)


def test_a_slice_without_users_is_absent():
    config = load_config("log.py", TINY | {"data.split.by": "user"})
    batcher = load_dataset(config, events=purchases()).batcher
    ranked = ranking_measure(batcher).measure(RankerByUser(batcher.store), {}, "test")
    assert ranked.metrics["slices"] == {}


def test_a_split_of_only_new_users_is_not_ranked_and_says_why():
    events = [e for e in EVENTS if e["timestamp"] < TEST_START or e["user_id"] in NEW]
    batcher = load_dataset(load_config("log.py", TINY | OPTIONS), events=events).batcher
    ranking = ranking_measure(batcher)
    assert ranking.all_baskets("test").is_new.sum() == len(NEW)
    (warning,) = ranking.warnings(("valid", "test"))
    assert "no user of the test split has an earlier event" in warning


def test_a_replay_ranks_no_new_user_after_their_basket():
    early = {"user_id": "b0", "item_id": "i1", "category": "c1", "country": "country0"}
    events = [*EVENTS, early | {"timestamp": TEST_START - 60}]
    options = TINY | OPTIONS | {"data.split.test_start": str(TEST_START - 60)}
    batcher = load_dataset(load_config("log.py", options), events=events).batcher
    ranking = ranking_measure(batcher)
    ranker = RankerByUser(batcher.store)
    replay = ReplayRanking(ranking, "test", max_rankers=3)
    times = ranking.all_baskets("test").times
    assert times.min() < ranking.baskets("test").times.min()

    parts = []
    for time in np.unique(times):
        parts.append(replay.measure_period(time, time + 1, batcher, lambda: ranker))
        assert (times[parts[-1].get("users", [])] >= time).all()
    frozen = ranking.measure(ranker, {}, "test")
    assert replay.join(parts, frozen.by_user).metrics["slices"] == frozen.metrics["slices"]
