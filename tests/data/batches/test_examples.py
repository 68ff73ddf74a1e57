"""From a log to examples: histories, splits, vocabularies and negatives."""

from collections import Counter

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bst_jax.core import chunks
from bst_jax.core.batch import FIRST_CODE, PADDING, UNKNOWN
from bst_jax.data.batches.examples import Split
from bst_jax.data.batches.stream_factories import row_stream
from bst_jax.data.derived.positions import gap_codes
from bst_jax.data.draws import first_not_below, shuffled
from tests.helpers import (
    START,
    all_batches,
    assert_trees_equal,
    batcher_of,
    log_config,
    purchases,
    random_events,
    shop_config,
    store_of,
    whole_split,
    write_csv,
)


def config_of(folder, events, overrides=None):
    return log_config(write_csv(folder / "log.csv", events), overrides)


def stream_of(config, seed=0):
    batcher = batcher_of(config)
    return row_stream(Split(batcher, "train"), batcher, 32, config.train, seed)


def pairs_of(store, examples):
    users = store.raw_ids("user", examples.rows).to_pylist()
    return list(zip(users, store.raw_ids("item", examples.item_rows).to_pylist(), strict=True))


def test_gaps_fall_in_logarithmic_buckets():
    seconds = np.array([0, 1, 60, 3600, 86_400, 10**10])
    assert list(gap_codes(seconds * 10**6) - FIRST_CODE) == [0, 2, 11, 23, 32, 63]


@given(st.lists(st.integers(0, 10**14) | st.integers(0, 33).map(lambda n: (2**n - 1) * 10**6)))
def test_a_gaps_bucket_is_that_of_its_logarithm(gaps):
    expected = [min(((10**6 + gap) ** 2 // 10**12).bit_length() - 1, 63) for gap in gaps]
    assert list(gap_codes(np.array(gaps, np.int64)) - FIRST_CODE) == expected


@given(st.lists(st.tuples(st.lists(st.integers(0, 9), max_size=40), st.integers(-1, 10))))
def test_searching_many_slices_finds_what_searching_each_does(cases):
    edges = np.cumsum([0, *(len(own) for own, _ in cases)])
    values = np.array([value for own, _ in cases for value in sorted(own)], int)
    found = first_not_below(values, edges[:-1], edges[1:], np.array([b for _, b in cases]))
    assert list(found - edges[:-1]) == [sum(v < bound for v in own) for own, bound in cases]


def test_shifting_times_changes_nothing_and_stretching_does(tmp_path):
    def batches(change):
        events = [e | {"timestamp": change(e["timestamp"])} for e in random_events()]
        return all_batches(config_of(tmp_path, events))

    plain = batches(lambda t: t)
    assert_trees_equal(batches(lambda t: t + 3_000_000_123), plain)
    stretched = batches(lambda t: START + 3 * (t - START))[0][1]
    assert (stretched.history["gap"] > plain[0][1].history["gap"])[stretched.mask].all()


def test_a_rows_label_is_not_in_its_own_input(tmp_path):
    events = random_events()
    store, examples, before = whole_split(config_of(tmp_path, events), "test")
    time = store.times[examples.rows[5]] // 10**6
    flipped = [e | {"label": 1 - e["label"]} if e["timestamp"] == time else e for e in events]
    _, changed, after = whole_split(config_of(tmp_path, flipped), "test")
    assert changed.labels[5] != examples.labels[5]
    for part in ("history", "target"):
        for field, codes in getattr(before, part).items():
            assert list(codes[5]) == list(getattr(after, part)[field][5])


@pytest.mark.parametrize("labels", [True, False])
def test_editing_test_rows_changes_no_training_batch(tmp_path, labels):
    options = {
        "data.features.item": ("price:numeric",),
        "data.features.context": ("tags:multi",),
        "data.features.crosses": ("price*item",),
        "data.item_trends": True,
        "train.id_dropout_rate": 0.2,
    }
    events = [
        e | {"price": i, "tags": "a|b"} for i, e in enumerate(random_events(labels=labels), 9)
    ]
    edit = {"item_id": "a new item", "category": "a", "price": 0, "tags": "0|1|2|3"}
    edited = [
        e | edit | ({"user_id": "a new user"} if i % 2 else {})
        if e["timestamp"] >= START + 360 * 60
        else e
        for i, e in enumerate(events)
    ]

    def training(events):
        config = config_of(tmp_path, events, options)
        stream, store = stream_of(config), store_of(config)
        sizes = [store.table_rows(field) for field in store.schema.fields]
        return stream.batches(0, stream.steps_per_epoch), sizes

    assert_trees_equal(training(edited), training(events))


@pytest.mark.parametrize("labels", [True, False])
def test_the_order_of_rows_does_not_matter(tmp_path, labels, monkeypatch):
    events = random_events(labels=labels)
    expected = all_batches(config_of(tmp_path, events))
    monkeypatch.setattr(chunks, "CHUNK_ROWS", 50)
    assert_trees_equal(all_batches(config_of(tmp_path, events[::-1])), expected)


def test_ids_are_text(tmp_path):
    events = [e | {"item_id": ["7", "007", "7.5"][i % 3]} for i, e in enumerate(random_events())]
    store = store_of(config_of(tmp_path, events))
    assert pq.read_table(store.folder / "item.parquet")["value"].to_pylist() == ["007", "7", "7.5"]


def test_cuts_fall_at_the_floor_and_ties_go_later(tmp_path):
    def sizes(events, overrides=None):
        splits = store_of(config_of(tmp_path, events, overrides)).schema.splits
        return [split.events for split in splits.values()]

    events = sorted(random_events(100), key=lambda event: event["timestamp"])
    assert sizes(events, {"data.split.test_fraction": 0.2}) == [70, 10, 20]
    starts = {
        "data.split.valid_start": START + 3000,
        "data.split.test_start": "2023-11-14T23:28:20",
    }
    assert sizes(events, starts) == [50, 25, 25]
    assert sizes(events, {"data.split.test_start": (START + 3000) * 1000}) == [40, 10, 50]
    events[78]["timestamp"] = events[79]["timestamp"] = events[80]["timestamp"]
    assert sizes(events) == [78, 12, 10]


@pytest.mark.parametrize(
    "overrides", [{"data.split.by": "user"}, {"data.columns.split": "split"}, {}]
)
def test_a_basket_and_its_copies_lie_in_one_split(tmp_path, overrides):
    events = [e | {"split": "train"} for e in purchases() * 2]
    store = store_of(config_of(tmp_path, events, overrides))
    splits = {}
    for user, time, split in zip(store.users, store.times, store.split_numbers, strict=True):
        assert splits.setdefault((user, time), split) == split
    if "data.split.by" in overrides:
        assert [*splits.values()] == [0, 0, 0, 0, 1, 2] * 40
    assert 1 in splits.values()


@pytest.mark.parametrize("by", ["time", "user"])
def test_a_log_can_be_split_without_test_rows(tmp_path, by):
    options = {"data.split.by": by, "data.split.test_fraction": 0}
    splits = store_of(config_of(tmp_path, random_events(), options)).schema.splits
    held_out = 40 if by == "time" else 20
    assert {k: own.events for k, own in splits.items()} == {
        "train": 400 - held_out,
        "valid": held_out,
    }


@pytest.mark.parametrize("key", ["data.split.ties", "data.same_time"])
def test_in_file_order_a_split_by_user_takes_the_last_rows(tmp_path, key):
    events = [e | {"timestamp": e["timestamp"] // 6000} for e in random_events(labels=False)]
    config = config_of(tmp_path, events, {"data.split.by": "user", key: "file_order"})
    by_user = {}
    for event in sorted(events, key=lambda event: event["timestamp"]):
        by_user.setdefault(event["user_id"], []).append((event["user_id"], event["item_id"]))
    for name, place in (("test", -1), ("valid", -2)):
        store, examples, _ = whole_split(config, name)
        assert sorted(pairs_of(store, examples)[::2]) == sorted(e[place] for e in by_user.values())


@pytest.mark.parametrize("name", ["train", "test"])
def test_negatives_are_uniform_over_the_untouched_items(tmp_path, name):
    events = random_events(300, users=4, items=120, labels=False)
    config = config_of(
        tmp_path, events, {"data.num_negatives": 600, "data.repeat_negatives": False}
    )
    store, examples, batch = whole_split(config, name)
    known = [e for e in events if name == "test" or e["timestamp"] < START + 240 * 60]
    allowed = {e["item_id"] for e in known} - {e["item_id"] for e in known if e["user_id"] == "u1"}
    pairs = zip(pairs_of(store, examples), examples.labels, strict=True)
    drawn = Counter(item for (user, item), label in pairs if user == "u1" and not label)
    assert set(drawn) == allowed
    counts = np.array(list(drawn.values()))
    assert np.abs(counts - counts.mean()).max() < 5 * np.sqrt(counts.mean())

    # A negative has its positive's history, and its own item's category.
    assert (batch.history["item"][:601] == batch.history["item"][0]).all()
    items = store.raw_ids("item", examples.item_rows).to_pylist()
    assert list(batch.target["category"][:, 0] - FIRST_CODE) == [int(i[1:]) % 5 for i in items]


@pytest.mark.parametrize("negatives", ["uniform", "popular"])
@pytest.mark.parametrize("size", [1, 10, 29])
def test_a_negative_is_any_item_outside_its_basket(tmp_path, negatives, size):
    """A basket of nearly all items exhausts the redraws."""
    events = random_events(300, items=30, labels=False)
    own = events[0] | {"user_id": "own", "timestamp": START}
    events += [own | {"item_id": f"i{i}"} for i in range(size)]
    events += [own | {"item_id": f"i{i}", "timestamp": START + 1 + i} for i in range(30)]
    options = {"data.num_negatives": 2000 // size, "data.negatives": negatives}
    batcher = batcher_of(config_of(tmp_path, events, options))
    store, examples = batcher.store, Split(batcher, "train").all()
    asked = (store.times[examples.rows] == START * 10**6) & (examples.labels == 0)
    pairs = (pair for pair, kept in zip(pairs_of(store, examples), asked, strict=True) if kept)
    assert {item for user, item in pairs if user == "own"} == {f"i{i}" for i in range(size, 30)}


def test_having_had_an_item_does_not_give_the_label_away(tmp_path):
    events = random_events(3000, users=100, items=40, labels=False)
    _, examples, batch = whole_split(config_of(tmp_path, events, {"data.max_history": 30}), "test")
    had = (batch.history["item"] == batch.target["item"]).any(1)
    assert had[examples.labels == 1].mean() == pytest.approx(0.5, abs=0.1)
    assert had[examples.labels == 0].mean() == pytest.approx(0.5, abs=0.1)


def test_a_catalogue_of_four_items_has_negatives(tmp_path):
    _, examples, _ = whole_split(config_of(tmp_path, random_events(items=4, labels=False)), "test")
    assert examples.labels.tolist() == [1, 0] * 40


def test_a_basket_of_every_item_keeps_its_positives(tmp_path):
    events = random_events(labels=False, items=30)
    events += [
        events[0] | {"user_id": "all", "item_id": f"i{i}", "timestamp": START} for i in range(30)
    ]
    store, examples, _ = whole_split(config_of(tmp_path, events), "train")
    own = np.array(store.raw_ids("user", examples.rows)) == "all"
    assert list(examples.labels[own]) == [1] * 30
    assert examples.labels[~own].mean() == 0.5


@given(st.integers(1, 3000), st.integers(0, 9))
def test_shuffling_is_a_permutation(size, seed):
    assert sorted(shuffled(np.arange(size), size, seed)) == list(range(size))


def test_shuffles_are_mixed_and_differ():
    first, second = (shuffled(np.arange(20_000), 20_000, seed) for seed in (0, 1))
    for other in (np.arange(20_000), second, np.roll(first, 1)):
        assert abs(np.corrcoef(first, other)[0, 1]) < 0.03


def test_batches_do_not_depend_on_how_they_are_cut_up(tmp_path):
    stream = stream_of(
        config_of(tmp_path, random_events(labels=False), {"train.id_dropout_rate": 0.3})
    )
    whole, _ = stream.batches(0, 4)
    share, _ = stream.batches(2, 1, slice(8, 16))
    for field in ("item", "category"):
        assert (share.history[field] == whole.history[field][72:80]).all()
        assert (share.target[field] == whole.target[field][72:80]).all()


def test_training_replaces_a_share_of_ids_and_never_padding():
    stream = stream_of(shop_config({"train.id_dropout_rate": 0.25}))
    batch, _ = stream.batches(0, stream.steps_per_epoch)
    for codes in (batch.history["item"][batch.mask], batch.target["item"], batch.target["user"]):
        assert (codes == UNKNOWN).mean() == pytest.approx(0.25, abs=0.06)
    assert (batch.history["item"][~batch.mask] == PADDING).all()


def test_features_of_each_kind_are_coded(tmp_path):
    events = sorted(random_events(100), key=lambda event: event["timestamp"])
    tags = ["b|a", "", "a | c|"]
    events = [
        e | {"user_id": "u", "n": i, "rare": int(i == 3), "tags": tags[i % 3]}
        for i, e in enumerate(events)
    ]
    events[-1] |= {"n": "NA", "tags": "z|a|b"}
    options = {
        "data.features.context": ("n:numeric", "tags:multi", "rare:numeric"),
        "data.features.token": ("n",),
        "data.features.numeric_buckets": 4,
    }
    config = config_of(tmp_path, events, options)
    train, test = whole_split(config, "train")[2], whole_split(config, "test")[2]
    assert list(np.bincount(train.target["feature_0"][:, 0])) == [0, 0, 19, 20, 20, 21]
    assert train.target["feature_1"][:3].tolist() == [[3, 2, 0], [0, 0, 0], [2, 4, 0]]
    assert list(train.target["feature_2"][2:5, 0]) == [2, 3, 2]
    assert list(train.history["feature_0"][21]) == [2, 2, 2, 3, 3]
    assert test.target["feature_0"][-1] == UNKNOWN
    assert list(test.target["feature_1"][-1]) == [UNKNOWN, 2, 3]


@pytest.mark.parametrize("limit", [1000, 7])
def test_crosses_follow_their_parts_and_fit_their_table(limit):
    config = shop_config({"data.features.max_cross_rows": limit})
    _, _, batch = whole_split(config, "train")
    rows = np.unique(
        np.hstack([batch.target[f] for f in ("feature_1", "category", "cross_0")]), axis=0
    )
    assert len(rows) == 20
    assert len(set(rows[:, 2])) == 20 or limit == 7
    assert (
        FIRST_CODE
        <= rows[:, 2].min()
        < rows[:, 2].max()
        < batcher_of(config).fields.table_rows("cross_0")
    )


def test_the_cache_follows_content_and_settings(tmp_path):
    def folder(events, overrides=None):
        return store_of(config_of(tmp_path, events, overrides)).folder

    events = random_events()
    first = folder(events)
    assert folder(events, {"data.max_history": 200, "seed": 3}) == first
    assert folder(events, {"data.min_count": 2}) != first
    assert folder([events[0] | {"label": 1 - events[0]["label"]}, *events[1:]]) != first
