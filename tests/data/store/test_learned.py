"""A store in memory records further learned rows, and is written as a folder again."""

import shutil

import numpy as np
import pytest

from bst_jax.core.files import first_damaged
from bst_jax.data.store.events import EventStore
from bst_jax.data.store.learned import as_learned
from bst_jax.data.store.writing import write_store
from tests.helpers import assert_trees_equal, impressions, log_config, store_of, write_csv


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("log")
    shown, viewed = impressions()
    viewed.append(viewed[-1] | {"timestamp": viewed[-1]["timestamp"] + 60})
    overrides = {"data.behaviour_path": str(write_csv(folder / "viewed.csv", viewed))}
    return store_of(log_config(write_csv(folder / "shown.csv", shown), overrides))


def assert_stores_equal(actual, expected):
    assert_trees_equal(actual.arrays, expected.arrays)
    assert actual.tables == expected.tables
    assert actual.schema == expected.schema


def test_once_all_rows_are_learned_the_store_holds_none_out(store):
    learned = as_learned(store, np.r_[store.test_rows, store.valid_rows])
    examples = np.flatnonzero(~store.behaviour_flags)
    assert sorted(learned.train_rows) == examples.tolist()
    assert not len(learned.valid_rows) and not len(learned.test_rows)
    assert list(learned.schema.splits) == ["train"]
    train = learned.schema.splits["train"]
    assert (train.events, train.positives) == (len(examples), store.labels.sum())
    assert (train.start, train.end) == (store.schema.start, store.schema.end)
    assert learned.schema.fields == store.schema.fields
    assert_trees_equal(learned.split_numbers > 0, store.times > train.end)
    assert_trees_equal(learned.item_codes, store.item_codes)
    assert len(store.valid_rows) and store.split_numbers.max() == 2  # The original is as it was.


def test_rows_may_be_learned_in_any_order_and_in_any_pieces(store):
    rows = np.random.default_rng(0).permutation(np.r_[store.valid_rows, store.test_rows[::2]])
    in_pieces = store
    for piece in np.array_split(rows, 5):
        in_pieces = as_learned(in_pieces, piece)
    assert_stores_equal(in_pieces, as_learned(store, rows))
    assert sorted(in_pieces.test_rows) == sorted(store.test_rows[1::2])


def test_a_written_store_opens_the_same_and_links_what_has_not_changed(store, tmp_path):
    learned = as_learned(store, store.valid_rows)
    write_store(learned, tmp_path / "store")
    assert first_damaged(tmp_path / "store") is None
    assert_stores_equal(EventStore(tmp_path / "store"), learned)
    for name, is_linked in {"time.npy": True, "item.parquet": True, "split.npy": False}.items():
        assert (tmp_path / "store" / name).samefile(store.folder / name) == is_linked


@pytest.mark.parametrize("fate", ["deleted", "replaced", "damaged"])
def test_a_store_is_written_whatever_became_of_its_folder(store, tmp_path, fate):
    source = shutil.copytree(store.folder, tmp_path / "source")
    opened = EventStore(source)
    if fate == "deleted":
        shutil.rmtree(source)
    elif fate == "replaced":
        np.save(source / "time.npy", store.times + 1)
        shutil.copyfile(source / "user.parquet", source / "item.parquet")
    else:
        for path in source.iterdir():
            path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    write_store(opened, tmp_path / "store")
    assert_stores_equal(EventStore(tmp_path / "store"), store)
