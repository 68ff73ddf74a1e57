"""Properties of reading, times, splits and histories, on logs that Hypothesis draws."""

import json
import tempfile
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta, timezone
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from bst_jax import load_dataset
from tests.helpers import START, log_config, write_csv

IDS = st.sampled_from(["7", "007", "1e3", "a b", 'say "x"', "a,b", "o'k", "é中", "=1+1", "{x}"])
SPLITS = ("train", "valid", "test")
SPELLINGS = {
    "seconds": lambda time, _: time,
    "milliseconds": lambda time, _: time * 1000,
    "microseconds": lambda time, _: time * 10**6,
    "plain": lambda time, _: f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M:%S}",
    "zoned": lambda time, zone: datetime.fromtimestamp(time, timezone(zone)).isoformat(),
}


@st.composite
def logs(draw):
    """Rows in any order, with ties and repeats. Each of ten instants has both labels."""
    step, users = (
        draw(st.sampled_from([1, 61, 86_400])),
        draw(st.lists(IDS, min_size=1, max_size=3)),
    )
    moments = [(instant, label) for instant in range(10) for label in (0, 1)]
    moments += draw(st.lists(st.sampled_from(moments), max_size=6))
    return [
        {
            "user_id": draw(st.sampled_from(users)),
            "item_id": draw(IDS),
            "timestamp": START + step * instant,
            "label": label,
        }
        for instant, label in draw(st.permutations(moments))
    ]


@contextmanager
def prepared(events, suffix=".csv", options=None):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"log{suffix}")
        if suffix == ".parquet":
            pq.write_table(pa.Table.from_pylist(events), path)
        elif suffix == ".jsonl":
            path.write_text("\n".join(map(json.dumps, events)))
        else:
            write_csv(path, events, delimiter="\t" if suffix == ".tsv" else ",")
        fractions = {"data.split.valid_fraction": 0.3, "data.split.test_fraction": 0.3}
        yield load_dataset(log_config(path, fractions | (options or {})))


def events_at(store, rows):
    users, items = (store.raw_ids(field, rows).to_pylist() for field in ("user", "item"))
    columns = zip(users, items, store.times[rows] // 10**6, store.labels[rows], strict=True)
    return [
        dict(zip(("user_id", "item_id", "timestamp", "label"), c, strict=True)) for c in columns
    ]


def in_store_order(events):
    return sorted(events, key=lambda event: (event["user_id"].encode(), event["timestamp"]))


@settings(max_examples=15)
@given(
    logs(),
    st.sampled_from([".csv", ".tsv", ".jsonl", ".parquet"]),
    st.sampled_from(list(SPELLINGS)),
    st.integers(-24, 28).map(lambda halves: timedelta(minutes=30 * halves)),
)
def test_every_format_and_spelling_of_time_gives_the_same_events(events, suffix, spelling, zone):
    written = [e | {"timestamp": SPELLINGS[spelling](e["timestamp"], zone)} for e in events]
    with prepared(written, suffix) as dataset:
        assert events_at(dataset.store, np.arange(len(events))) == in_store_order(events)


@settings(max_examples=10)
@given(logs(), st.integers(28, 35), st.integers(10, 30))
def test_splits_are_cut_at_the_floor_and_ties_go_later(events, valid, test):
    times = sorted(event["timestamp"] for event in events)
    cuts = [times[len(times) * (100 - share) // 100] for share in (valid + test, test)]
    assume(times[0] < cuts[0] < cuts[1])
    options = {"data.split.valid_fraction": valid / 100, "data.split.test_fraction": test / 100}
    with prepared(events, options=options) as dataset:
        for index, name in enumerate(SPLITS):
            expected = [e for e in events if sum(e["timestamp"] >= cut for cut in cuts) == index]
            assert events_at(dataset.store, dataset.store.split_rows(name)) == in_store_order(
                expected
            )


@settings(max_examples=10)
@given(logs(), st.sampled_from(["all", "positive"]), st.integers(1, 9))
def test_histories_hold_the_latest_strictly_earlier_events(events, history, length):
    with prepared(events, options={"data.history": history, "data.max_history": length}) as dataset:
        store, ordered = dataset.store, in_store_order(events)
        pasts, masks = dataset.batcher.histories.rows_in(
            dataset.batcher.histories.spans_for_rows(np.arange(len(store.users)))
        )
        for target, past, mask in zip(ordered, pasts, masks, strict=True):
            expected = [
                event
                for event in ordered
                if event["user_id"] == target["user_id"]
                and event["timestamp"] < target["timestamp"]
                and (history == "all" or event["label"])
            ]
            assert events_at(store, past[mask]) == expected[-length:]
            assert list(mask) == sorted(mask)
