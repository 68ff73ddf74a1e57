"""The indexes by user are the same on disk and in memory, however the rows are cut into chunks."""

import numpy as np
import pytest

from bst_jax.core import chunks
from bst_jax.data.store.events import EventArrays, open_arrays
from bst_jax.data.store.indexes import build_indexes, split_indexes, user_indexes

USERS = 12


@pytest.mark.parametrize("chunk_rows", [1, 7, 1000])
def test_the_indexes_by_user_are_those_of_a_plain_count(tmp_path, monkeypatch, chunk_rows):
    rng = np.random.default_rng(0)
    users = np.sort(rng.choice([1, 2, 5, 6, 9], 60)).astype(np.int32)  # The others have no events.
    arrays = {
        "user": users,
        "item": rng.integers(5, size=60),
        "time": np.arange(60) // 3,
        "label": rng.integers(2, size=60).astype(np.int8),
        "split": rng.integers(3, size=60).astype(np.int8),
        "behaviour": rng.random(60) < 0.2,
    }
    positive_rows = [row for row in range(60) if arrays["label"][row] or arrays["behaviour"][row]]
    expected = {
        "all_offsets": [(users < user).sum() for user in range(USERS + 1)],
        "positive_rows": positive_rows,
        "positive_offsets": [(users[positive_rows] < user).sum() for user in range(USERS + 1)],
    }

    monkeypatch.setattr(chunks, "CHUNK_ROWS", chunk_rows)
    for name, array in arrays.items():
        np.save(tmp_path / f"{name}.npy", array)
    build_indexes(tmp_path, USERS, 5, labelled=True)
    for indexes in (open_arrays(tmp_path), user_indexes(arrays, USERS)):
        assert {name: indexes[name].tolist() for name in expected} == expected


@pytest.mark.parametrize("seed", range(3))
def test_a_splits_rows_keep_each_request_together(seed):
    rng = np.random.default_rng(seed)
    users, times = np.arange(90) // 30, np.arange(90) // 5
    requests = rng.integers(1 + times % 3)  # A timestamp has up to three.
    arrays = {"user": users, "time": times, "request": requests, "label": np.zeros(90, np.int8)}
    arrays["split"] = np.zeros(90, np.int8)
    events = EventArrays(arrays | user_indexes(arrays, 3))
    keys = list(zip(times, requests, strict=True))
    expected = sorted(range(90), key=lambda row: keys.index(keys[row]))
    assert split_indexes(events)["train_rows"].tolist() == expected
