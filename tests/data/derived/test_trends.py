"""Item trends match a plain count over the training rows, and leak nothing."""

import math
import tempfile
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import (
    START,
    assert_trees_equal,
    batcher_of,
    impressions,
    log_config,
    random_events,
    whole_split,
    write_csv,
)


def split_of(folder, events, name, overrides=None):
    options = {"data.item_trends": True, "data.live_counts": False} | (overrides or {})
    return whole_split(log_config(write_csv(folder / "log.csv", events), options), name)


def plain_codes(training, item, time):
    delay = 60 if "label" in training[0] else 0
    training = [e | {"timestamp": e["timestamp"] + delay} for e in training]
    before = [e for e in training if e["item_id"] == item and e["timestamp"] < time]
    times = sorted((e["timestamp"] for e in before), reverse=True)
    now = min(time, max(e["timestamp"] for e in training))
    codes = {"item_count": 2 + int(2 * math.log2(1 + len(before)))}
    if "label" in training[0]:
        clicks = sum(e["label"] for e in before)
        odds = (clicks + 2) / (len(before) - clicks + 2)
        codes["item_odds"] = 34 + math.floor(4 * math.log2(odds))
    for back in (1, 3, 10, 30):
        known = len(times) >= back
        codes[f"item_age_{back}"] = (
            2 + int(2 * math.log2(1 + now - times[back - 1])) if known else 1
        )
    return codes


def all_but_each_users_last_two(events):
    ordered = sorted(events, key=lambda e: e["timestamp"])
    users = [e["user_id"] for e in ordered]
    return [e for i, e in enumerate(ordered) if users[i + 1 :].count(e["user_id"]) >= 2]


@pytest.mark.parametrize("by", ["time", "user"])
@pytest.mark.parametrize("labels", [True, False])
@settings(max_examples=2)
@given(seed=st.integers(0, 999))
def test_trends_count_strictly_earlier_training_rows(by, labels, seed):
    events = random_events(400, users=60, items=10, seed=seed, labels=labels)
    events = [e | {"timestamp": START + (e["timestamp"] - START) // 600 * 600} for e in events]
    events += [events[0] | {"item_id": "new", "timestamp": START + 60 * 400}]
    training = [e for e in events if e["timestamp"] < START + 60 * 320]
    if by == "user":
        training = all_but_each_users_last_two(events)
    options = {"data.split.by": by, "data.split.ties": "file_order"}
    for name in ("train", "test"):
        with tempfile.TemporaryDirectory() as folder:
            store, examples, batch = split_of(Path(folder), events, name, options)
        items = store.raw_ids("item", examples.item_rows).to_pylist()
        for row, (item, time) in enumerate(zip(items, store.times[examples.rows], strict=True)):
            found = {f: codes[row, 0] for f, codes in batch.target.items() if "item_" in f}
            assert found == plain_codes(training, item, time // 10**6)


@pytest.mark.parametrize("by", ["time", "user"])
@pytest.mark.parametrize("name", ["train", "valid", "test"])
def test_no_input_depends_on_a_label_of_its_own_time_or_later(tmp_path, name, by):
    events, options = random_events(items=6), {"data.split.by": by}
    store, examples, before = split_of(tmp_path, events, name, options)
    times = store.times[examples.rows] // 10**6
    cut = np.sort(times)[len(times) // 2]
    flipped = [e | {"label": 1 - e["label"]} if e["timestamp"] >= cut else e for e in events]
    after = split_of(tmp_path, flipped, name, options)[2]
    assert_trees_equal(*(jax.tree.map(lambda x: x[times <= cut], b) for b in (before, after)))
    if name == "train":
        assert (before.target["item_odds"] != after.target["item_odds"]).any()


@pytest.mark.parametrize("delay", [None, 0, 500])
def test_a_click_that_is_logged_after_its_request_counts_from_its_own_time(tmp_path, delay):
    shown, _ = impressions(requests=120, users=120)
    shown = [e | {"timestamp": e["timestamp"] + 400 * e["label"]} for e in shown]
    options = {"data.outcome_delay": delay}
    store, examples, batch = split_of(tmp_path, shown, "train", options)
    rows = examples.rows
    items = store.raw_ids("item", rows).to_pylist()
    starts = store.times[rows] // 10**6
    known_at = starts + store.arrays["lag"][rows] // 10**6 + (60 if delay is None else delay)
    counts = [
        sum(other == item and time < now for other, time in zip(items, known_at, strict=True))
        for item, now in zip(items, starts, strict=True)
    ]
    assert batch.target["item_count"][:, 0].tolist() == [
        2 + int(2 * math.log2(1 + count)) for count in counts
    ]


def test_candidates_get_the_trends_of_ordinary_rows(tmp_path):
    _, examples, batch = split_of(tmp_path, random_events(labels=False), "test")
    config = log_config(tmp_path / "log.csv", {"data.item_trends": True, "data.live_counts": False})
    shared = batcher_of(config).candidates(examples.rows[0], examples.item_rows[:2])
    assert_trees_equal(shared.target, jax.tree.map(lambda x: x[:2], batch.target))
