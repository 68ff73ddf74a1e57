"""Live counts against a plain count, and what they may not know."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bst_jax import load_config, load_dataset
from bst_jax.core import chunks
from bst_jax.core.batch import IDENTITY, ITEM_COUNTS, LATEST_CLICKS, UNKNOWN, USER_COUNTS, WINDOWS
from bst_jax.data.derived import repeats
from tests.helpers import START, TIMELINE, assert_trees_equal, impressions

SHOWN, VIEWED = impressions()
DATES = {"data.split.valid_start": str(START + 8000), "data.split.test_start": str(START + 10_000)}


def dataset_of(folder, shown, viewed, options=None):
    pq.write_table(pa.Table.from_pylist(viewed), path := folder / "viewed.parquet")
    options = TIMELINE | DATES | {"data.behaviour_path": str(path)} | (options or {})
    return load_dataset(load_config("log.py:timeline", options), events=shown)


def scored_rows(dataset):
    examples, store = dataset.splits["test"].all(), dataset.store
    ids = store.request_ids(examples.rows), store.raw_ids("item", examples.rows)
    return [*zip(*(own.to_pylist() for own in ids), strict=True)], dataset.batcher.gather(examples)


def plain_item_counts(row, shown, delay, attention):
    now = row["timestamp"]
    own = [e for e in shown if e["item_id"] == row["item_id"] and e["timestamp"] < now - delay]
    sizes = Counter((e["user_id"], e["timestamp"]) for e in shown)
    totals = [sum(attention[: sizes[e["user_id"], e["timestamp"]]]) for e in own]
    own = [
        e | {"share": int(2**16 * attention[e["position"]] / total)}
        for e, total in zip(own, totals, strict=True)
    ]
    own.sort(key=lambda e: (e["timestamp"], e["label"], e["share"]))
    windows, clicks = [own, *(own[-size:] for size in WINDOWS)], [e for e in own if e["label"]]
    firsts = [*windows, *(clicks[-back:] for back in LATEST_CLICKS)]
    ages = [1 + now - events[0]["timestamp"] if events else 0 for events in firsts]
    shares = [sum(e["share"] for e in window) // max(len(window), 1) for window in windows]
    return [len(own), *(sum(e["label"] for e in window) for window in windows), *shares, *ages]


def plain_user_counts(row, shown, viewed, delay):
    now, columns = row["timestamp"], []
    shown = [e for e in shown if e["timestamp"] + delay < now]
    for kind in (shown, [e for e in shown if e["label"]], viewed):
        own = [e for e in kind if e["user_id"] == row["user_id"] and e["timestamp"] < now]
        own.sort(key=lambda e: e["timestamp"])
        places = [at for at, e in enumerate(own) if e["item_id"] == row["item_id"]]
        for events in (own, [own[at] for at in places]):
            columns += [len(events), 1 + now - events[-1]["timestamp"] if events else 0]
        columns.append(len(own) - places[-1] if places else 0)
    return columns


@pytest.mark.parametrize("has_bias", [False, True])
@settings(max_examples=4)
@given(st.integers(0, 99), st.sampled_from([0, 50, 60, 400]), st.booleans())
def test_counts_are_those_of_a_plain_loop(tmp_path_factory, has_bias, seed, delay, in_small_pieces):
    shown, viewed = impressions(seed=seed, users=5)
    np.random.default_rng(seed).shuffle(shown)
    with pytest.MonkeyPatch.context() as patch:
        if in_small_pieces:
            patch.setattr(repeats, "LONG_HISTORY", 270)
            patch.setattr(chunks, "CHUNK_ROWS", 37)
        folder = tmp_path_factory.mktemp("counts")
        options = {"data.outcome_delay": delay, "data.position_bias": has_bias}
        dataset = dataset_of(folder, shown, viewed, options)
        names, batch = scored_rows(dataset)
    by_name = {(row["request_id"], row["item_id"]): row for row in shown}
    rows = [by_name[name] for name in names]
    assert len(rows) == sum(row["timestamp"] >= START + 10_000 for row in shown)
    attention = dataset.store.schema.position_bias.attention if has_bias else [1] * 7
    of_items = [plain_item_counts(row, shown, delay, attention) for row in rows]
    assert batch.target[ITEM_COUNTS].tolist() == of_items
    of_users = [plain_user_counts(row, shown, viewed, delay) for row in rows]
    assert batch.target[USER_COUNTS].tolist() == of_users


def inputs_until(dataset, last):
    """What the model reads of the test requests up to this one, without the store's own numbers."""
    names, (history, target, _) = scored_rows(dataset)
    history[IDENTITY] = history[IDENTITY] == target.pop(IDENTITY)
    kept = sorted((name, at) for at, name in enumerate(names) if int(name[0][1:]) <= last)
    return [{k: x[[at for _, at in kept]] for k, x in own.items()} for own in (history, target)]


@pytest.mark.parametrize("options", [{}, {"data.same_time": "file_order", "data.outcome_delay": 0}])
@pytest.mark.parametrize("spread", [0, 3])
def test_no_input_moves_with_a_later_event_or_a_label_of_its_request(tmp_path, options, spread):
    """With a `spread`, each row of a request is logged some seconds after the one before."""
    shown = [row | {"timestamp": row["timestamp"] + spread * row["position"]} for row in SHOWN]
    now, others = START + 50 * 220, impressions(seed=1)
    changed = [
        row | {"label": 1 - row["label"]} if row["request_id"] == "r220" else row
        for row in shown
        if int(row["request_id"][1:]) <= 220
    ] + [row for row in others[0] if row["timestamp"] > now]
    viewed = [e for e in VIEWED if e["timestamp"] < now] + [
        e for e in others[1] if e["timestamp"] >= now
    ]
    first = inputs_until(dataset_of(tmp_path, shown, VIEWED, options), 220)
    assert_trees_equal(first, inputs_until(dataset_of(tmp_path, changed, viewed, options), 220))
    assert first[1][ITEM_COUNTS].any() and first[1][USER_COUNTS].any()


def test_no_input_moves_with_the_other_rows_of_its_request(tmp_path):
    last = [row for row in SHOWN if row["request_id"] == "r239"]
    alone = [row for row in SHOWN if row not in last[1:]]
    (names, batch), (fewer, other) = (
        scored_rows(dataset_of(tmp_path, shown, VIEWED)) for shown in (SHOWN, alone)
    )
    for field in batch.target.keys() - {IDENTITY}:
        at = ("r239", last[0]["item_id"])
        assert (batch.target[field][names.index(at)] == other.target[field][fewer.index(at)]).all()


def test_an_item_that_training_never_saw_is_still_itself(tmp_path):
    names, batch = scored_rows(dataset_of(tmp_path, SHOWN, VIEWED))
    latest = {f"r{(e['timestamp'] - START + 5) // 50}": e["item_id"] for e in VIEWED[::-1]}
    same = batch.history[IDENTITY][:, -1] == batch.target[IDENTITY][:, 0]
    assert same.tolist() == [latest[request] == item for request, item in names]
    assert (batch.target["item"][same] == UNKNOWN).sum() > 10


def test_a_request_in_between_sees_no_later_row_of_the_one_before(tmp_path):
    first = {"request_id": "r300", "user_id": "u1", "item_id": "i40", "timestamp": START + 13_000}
    between = first | {"request_id": "r301", "timestamp": START + 13_100, "label": 0}
    late = first | {"item_id": "i41", "timestamp": START + 13_600}
    logs = ([*SHOWN, first | {"label": 0}, between, late | {"label": x}] for x in (0, 1))
    assert_trees_equal(*(inputs_until(dataset_of(tmp_path, log, VIEWED), 301) for log in logs))


def test_behaviour_with_only_dates_is_known_from_the_end_of_its_day(tmp_path):
    dated = [e | {"timestamp": START // 86_400 * 86_400} for e in VIEWED]
    dataset = dataset_of(tmp_path, SHOWN, dated)
    examples = dataset.splits["train"].all()
    touched = dataset.batcher.gather(examples).target[USER_COUNTS][:, 10] > 0
    next_day = dataset.store.times[examples.rows] // 86_400_000_000 > START // 86_400
    assert (touched == next_day).all() and 0 < touched.mean() < 1
