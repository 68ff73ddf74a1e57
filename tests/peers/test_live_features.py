"""The boosted trees' live features against plain loops, and what they may not know."""

from collections import Counter

import numpy as np
import pytest

from bst_jax.core.batch import IDENTITY
from experiments.peers import co_clicks
from experiments.peers.co_clicks import CoClicks, Pairing
from experiments.peers.features import feature_columns
from experiments.peers.known_events import KnownEvents
from experiments.peers.tastes import Tastes
from tests.data.derived.test_counts import dataset_of
from tests.helpers import impressions

DELAY = 60
WINDOWS = {
    "short": 440,
    "ever": 10**10,
}  # An entry of 500 seconds ago lies on the short one's edge.


@pytest.fixture(autouse=True)
def short_windows(monkeypatch):
    monkeypatch.setattr(co_clicks, "WINDOW_SECONDS", WINDOWS)


def logs(seed):
    """Returns impressions and behaviour, in which no two of a user's positives share a time."""
    shown, viewed = impressions(seed=seed, users=5)
    return shown, [view for view in viewed if view["timestamp"] % 10]


def logged_rows(dataset, shown):
    """Returns the log's row of each test example."""
    store, rows = dataset.store, dataset.store.test_rows
    by_ids = {(row["request_id"], row["item_id"]): row for row in shown}
    ids = store.request_ids(rows).to_pylist(), store.raw_ids("item", rows).to_pylist()
    return [by_ids[pair] for pair in zip(*ids, strict=True)]


def with_latest_items(events, positives):
    positives = sorted(positives, key=lambda event: -event["timestamp"])
    for event in events:
        event["latest"] = [
            earlier["item_id"]
            for earlier in positives
            if earlier["user_id"] == event["user_id"] and earlier["timestamp"] < event["timestamp"]
        ]


def plain_pair_sums(row, events, pairing, any_order=False):
    sums = np.zeros((len(WINDOWS), pairing.read))
    for slot, latest in enumerate(row["latest"][: pairing.read]):
        wanted = [(latest, row["item_id"]), (row["item_id"], latest)][: 1 + any_order]
        for event in events:
            age = row["timestamp"] - event["timestamp"] - DELAY
            for earlier in event["latest"][: pairing.counted]:
                if age > 0 and (earlier, event["item_id"]) in wanted:
                    sums[[age <= seconds for seconds in WINDOWS.values()], slot] += event["weight"]
    return sums


def plain_item_sum(row, item, events):
    known = [event for event in events if event["timestamp"] + DELAY < row["timestamp"]]
    return sum(event["weight"] for event in known if event["item_id"] == item)


@pytest.mark.parametrize("seed", [0, 1])
def test_co_clicks_are_those_of_a_plain_loop(tmp_path, seed):
    shown, viewed = logs(seed)
    dataset = dataset_of(tmp_path, shown, viewed, {"data.max_history": 20})
    sizes = Counter(row["request_id"] for row in shown)
    shown = [row | {"weight": 1 / sizes[row["request_id"]]} for row in shown]
    clicks = [row | {"weight": 1} for row in shown if row["label"]]
    positives = clicks + [view | {"weight": 1} for view in viewed]
    with_latest_items(shown + positives, positives)
    events = KnownEvents(dataset)
    counts = CoClicks(events, dataset.store.test_rows[::4])
    rows = logged_rows(dataset, shown)[::4]

    for entries, plain_events, pairing, any_order in [
        (events.clicks, clicks, Pairing(IDENTITY, IDENTITY, 1, 3), False),
        (events.impressions, shown, Pairing(IDENTITY, IDENTITY, 4, 2), False),
        (events.clicks_and_behaviour, positives, Pairing(IDENTITY, IDENTITY, 3, 3), True),
    ]:
        expected = np.stack([plain_pair_sums(x, plain_events, pairing, any_order) for x in rows], 1)
        assert 0 < expected[0].sum() < expected[1].sum()
        np.testing.assert_allclose(counts.pair_sums(entries, pairing, any_order), expected, 2e-4)

    columns = counts.columns()
    last = Pairing(IDENTITY, IDENTITY, 1, 1)
    for index, row in enumerate(rows):
        item = row["item_id"]
        rate = (plain_item_sum(row, item, clicks) + 1) / (plain_item_sum(row, item, shown) + 1)
        expected_clicks = plain_pair_sums(row, shown, last)[1, 0] * rate
        lift = np.log((plain_pair_sums(row, clicks, last)[1, 0] + 2) / (expected_clicks + 2))
        assert columns["next item, last lift, ever"][index] == pytest.approx(lift, abs=1e-4)
        popularities = [plain_item_sum(row, x, positives) + 1 for x in (item, row["latest"][0])]
        cosine = plain_pair_sums(row, positives, last, True)[1, 0] / np.sqrt(np.prod(popularities))
        assert columns["next cosine, last, ever"][index] == pytest.approx(cosine, abs=1e-4)


def test_sums_by_taste_are_those_of_a_plain_loop(tmp_path):
    dataset = dataset_of(tmp_path, *logs(0))
    store, events = dataset.store, KnownEvents(dataset)
    vectors = np.random.default_rng(0).normal(size=(store.event_count, 3))
    similar, plain = Tastes(events).similar_sums(
        events.clicks, store.test_rows, vectors.__getitem__
    )
    clicks = events.clicks.keys
    for index, row in enumerate(store.test_rows):
        is_known = store.times[clicks] + DELAY * 10**6 < store.times[row]
        known = clicks[is_known & (store.items[clicks] == store.items[row])]
        assert plain[index] == len(known)
        assert similar[index] == pytest.approx((vectors[known] @ vectors[row]).sum(), abs=1e-3)
    assert plain.any()


def all_columns(dataset):
    events = KnownEvents(dataset)
    examples = dataset.splits["test"].all()
    live = CoClicks(events, examples.rows).columns() | Tastes(events).columns(examples.rows)
    return live | feature_columns(dataset, examples)


@pytest.mark.parametrize(("request_number", "delay"), [(205, None), (211, 100), (220, 400)])
def test_a_label_moves_no_feature_before_it_is_known(tmp_path, request_number, delay):
    shown, viewed = logs(0)
    request_id = f"r{request_number}"
    flipped = [
        row | {"label": 1 - row["label"]} if row["request_id"] == request_id else row
        for row in shown
    ]
    datasets = [
        dataset_of(tmp_path, x, viewed, {"data.outcome_delay": delay}) for x in (shown, flipped)
    ]
    before, after = map(all_columns, datasets)

    changed = next(row for row in shown if row["request_id"] == request_id)
    rows = logged_rows(datasets[0], shown)
    ages = np.array([row["timestamp"] - changed["timestamp"] for row in rows])
    is_same_user = np.array([row["user_id"] == changed["user_id"] for row in rows])
    # By default, only the user's own history knows a label at once.
    is_unknown = ages <= np.where(is_same_user, delay or 0, delay or DELAY)
    assert (is_unknown & (ages > 0)).any()
    for name in before:
        np.testing.assert_array_equal(before[name][is_unknown], after[name][is_unknown], name)
    for name in ("near item, recent lift, ever", "recent taste, excess per click"):
        assert (before[name] != after[name]).any()
