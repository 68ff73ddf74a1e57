"""The indexes by user are the same on disk and in memory, however the rows are cut into chunks."""

import numpy as np
import pytest

from bst_jax.core import chunks
from bst_jax.data.store.events import open_arrays
from bst_jax.data.store.indexes import build_indexes, user_indexes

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
