"""Starting from another run's embeddings: matching, freezing, leaks, and a source that changes."""

import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bst_jax import UserError, load_config, load_dataset, load_run, train_and_evaluate
from bst_jax.core.batch import UNKNOWN
from bst_jax.exporting.writing import write_jax
from bst_jax.runs.building import build_trainer
from bst_jax.runs.leaks import describe_leak
from bst_jax.runs.pretrained import pretrained_embeddings
from bst_jax.runs.stored import StoredRun
from bst_jax.serving.saved import open_run
from bst_jax.training import checkpoints, devices
from bst_jax.training.tables import TableGradient, without_frozen_rows
from tests.commands import finish, start
from tests.helpers import (
    NEXT_ITEM,
    TIMELINE,
    TINY,
    random_events,
    scores_in,
    untrained_run,
)


def events_of(first_item, days, rows=400, seed=0):
    """A log of 30 items from this one on, which begins this many days after START."""
    events = sorted(random_events(rows, items=30, seed=seed), key=lambda event: event["timestamp"])
    for event in events:
        event["item_id"] = f"i{first_item + int(event['item_id'][1:])}"
        event["timestamp"] += days * 86_400
    return events


EARLIER = events_of(0, days=0, seed=1)  # the source's log
OWN = events_of(10, days=1)  # 20 of its items are the source's, under other codes
NEWER = events_of(20, days=2, rows=200)
SHARED = [f"i{item}" for item in range(10, 30)]
UNSHARED = [f"i{item}" for item in range(30, 40)]
WIDTHS = {"model.item_dim": 8, "model.category_dim": 8}
MODELS = {
    "bst": ("log.py", TINY | WIDTHS | {"train.weight_decay": 0.1, "train.clip_norm": 1.0}),
    "timeline": ("log.py:timeline", TIMELINE | WIDTHS),
    "next_item": ("log.py:next_item", NEXT_ITEM | {"train.large_table_rows": 8}),
}


def config_of(source, overrides=None, name="bst"):
    file, options = MODELS[name]
    return load_config(file, options | {"train.embeddings_from": str(source)} | (overrides or {}))


def write_source(folder, events=EARLIER, overrides=None):
    untrained_run(config_of("", overrides, "next_item"), folder, events=events)
    return folder


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_source(tmp_path_factory.mktemp("source") / "run")


def codes_of(store, ids, field="item"):
    codes = dict(zip(*store.coded_values(field).to_pydict().values(), strict=True))
    if absent := store.absent_ids(field):
        codes |= dict(zip(*absent.to_pydict().values(), strict=True))
    return [codes[each] for each in ids]


def embeddings_in(run, ids, field="item"):
    table = checkpoints.load_array(run / "weights", f"tables-{field}")
    return table[codes_of(StoredRun(run).store, ids, field)]


def scaled(rows, rms):
    return rows * rms / np.sqrt(np.square(rows).mean())


def first_state(config):
    trainer = build_trainer(config, load_dataset(config, events=OWN), pretrained_embeddings(config))
    shapes = trainer.state_shapes
    return devices.to_host(trainer.initial_state(), trainer.split_arrays(shapes), shapes), trainer


def test_rows_are_matched_by_id_and_scaled_as_the_model_reads_them(source):
    keys = {"train.embedding_tables": "item,category", "train.embeddings_rms": 0.3}
    state, trainer = first_state(config_of(source, keys, "timeline"))
    store = trainer.dataset.store
    items = state.tables["item"]
    expected = scaled(embeddings_in(source, SHARED), 0.3)
    np.testing.assert_allclose(items.value[codes_of(store, SHARED)], expected, rtol=1e-5)
    np.testing.assert_array_equal(items.average, items.value)
    assert (items.value[codes_of(store, UNSHARED)] == items.value[UNKNOWN]).all()

    categories = [f"c{number}" for number in range(5)]
    as_read = 10 * state.tables["category"].value[codes_of(store, categories, "category")]
    expected = scaled(embeddings_in(source, categories, "category"), 0.3)
    np.testing.assert_allclose(as_read, expected, rtol=1e-5)


def test_without_freezing_the_taken_rows_learn(source, tmp_path):
    train_and_evaluate(config_of(source), tmp_path, events=OWN)
    moves = abs(embeddings_in(tmp_path, SHARED) - scaled(embeddings_in(source, SHARED), 0.1))
    assert moves.max(1).min() > 1e-4 and moves.max() < 0.05


def check_frozen_for_life(name, source, folder):
    """The taken rows never move, and all others do, once the source is gone."""
    source = shutil.copytree(source, folder / "source")
    config = config_of(source, {"train.freeze_embeddings": True, "train.num_epochs": 1}, name)
    state, trainer = first_state(config)
    taken = state.tables["item"].value[codes_of(trainer.dataset.store, SHARED)]

    def assert_frozen(run, learners):
        np.testing.assert_array_equal(embeddings_in(run, SHARED), taken)
        assert len(np.unique(embeddings_in(run, learners), axis=0)) == len(learners)

    run = folder / "run"
    first = train_and_evaluate(config, run, events=OWN)
    assert_frozen(run, UNSHARED)
    shutil.rmtree(source)

    new_items = [f"i{item}" for item in range(40, 50)]
    model = load_run(run)
    np.testing.assert_allclose(model.score(run / "predictions.parquet"), scores_in(run), atol=1e-5)
    assert set(model.params) == {"network", "tables"}  # `jax.grad` would refuse the frozen mask.
    write_jax(open_run(run), folder / "export")
    model.observe(NEWER[:100])
    model.learn()
    model.save(folder / "save")
    model = load_run(folder / "save")
    model.observe(NEWER[100:])
    model.learn()
    model.save(folder / "save")
    assert_frozen(folder / "save", new_items)

    config.train.num_epochs = 2
    config.train.refit = True
    assert train_and_evaluate(config, run, events=OWN)["resumed_from_step"] == first["steps"]
    assert_frozen(run, UNSHARED)
    if name != "bst":
        return
    for rows in ("new", "all"):
        keys = {"train.init_from": str(run), "train.init_rows": rows}
        train_and_evaluate(config_of("", keys), folder / rows, events=OWN + NEWER)
        assert_frozen(folder / rows, new_items)


@pytest.mark.parametrize("name", MODELS)
def test_frozen_rows_stay_through_resuming_learning_and_updates(name, source, tmp_path):
    check_frozen_for_life(name, source, tmp_path)


def on_four_devices(source, folder):
    assert jax.device_count() == 4
    _, options = MODELS["bst"]
    options |= {"train.large_table_rows": 16, "train.table_update": "touched"}
    # This table has a fixed 23 rows, so it is split too, and is saved with a row of padding.
    options |= {"model.position": "index", "data.max_history": 20}
    options["train.auxiliary_loss"] = "experiments.outside.my_lab.next_action:NextAction"
    check_frozen_for_life("bst", source, folder)


def test_frozen_rows_stay_in_a_table_that_is_split_over_devices(source, tmp_path):
    finish(start("tests.runs.test_pretrained", source, tmp_path, JAX_NUM_CPU_DEVICES="4"))


@pytest.mark.parametrize(("rows", "expected"), [(None, [0, 1, 0]), ([1, 1, 2], [1, 1, 0])])
def test_frozen_rows_do_not_count_in_clipping(rows, expected):
    table = SimpleNamespace(frozen=jax.numpy.array([[True], [False], [True]]))
    grad = TableGradient(np.ones((3, 1)), 3, False, rows and np.array(rows))
    assert without_frozen_rows({"t": table}, {"t": grad})["t"].values.ravel().tolist() == expected


def test_a_changed_source_is_not_taken_for_the_finished_runs(tmp_path):
    source = write_source(tmp_path / "source")
    first = train_and_evaluate(config_of(source), tmp_path / "run", events=OWN)
    shutil.rmtree(source)
    again = train_and_evaluate(config_of(source), tmp_path / "run", events=OWN)
    assert again["total_seconds"] == first["total_seconds"]
    with pytest.raises(UserError, match=r"embeddings_from cannot be used.* not a run's folder"):
        train_and_evaluate(config_of(source), tmp_path / "other", events=OWN)
    write_source(source, events_of(0, days=0, seed=2))
    with pytest.raises(UserError, match=r"started from other embeddings.* has changed since"):
        train_and_evaluate(config_of(source), tmp_path / "run", events=OWN)


def test_a_refitted_source_is_refused_unless_the_leak_is_accepted(tmp_path):
    train_and_evaluate(config_of("", {"train.refit": True}), tmp_path / "source", events=OWN)
    with pytest.raises(UserError, match=r"has learned 80 of the events .*train.refit=False"):
        train_and_evaluate(config_of(tmp_path / "source"), tmp_path / "run", events=OWN)
    config = config_of(tmp_path / "source", {"train.embeddings_may_leak": True})
    train_and_evaluate(config, tmp_path / "run", events=OWN)
    assert "figures may be too good" in (tmp_path / "run/report.html").read_text()
    with pytest.raises(UserError, match="was itself trained with"):
        train_and_evaluate(config_of(tmp_path / "run"), tmp_path / "next", events=OWN)


def store_of(events, overrides=None):
    return load_dataset(config_of("", overrides), events=events).store


SPLITS = st.fixed_dictionaries(
    {"data.split.by": st.sampled_from(["time", "user"]), "data.split.period": st.integers(0, 1)}
)


@settings(max_examples=12)
@given(SPLITS, SPLITS)
def test_a_leak_is_found_whenever_the_source_trained_on_a_held_out_event(source_split, own_split):
    source, own = store_of(OWN, source_split), store_of(OWN, own_split)
    held_out = np.r_[own.valid_rows, own.test_rows]
    count = len({*source.times[source.train_rows]} & {*own.times[held_out]})  # Times are distinct.
    leak = describe_leak(source, own)
    assert (f"has learned {count} of" in leak) == (count > 0)
    assert not (leak and source_split == own_split)


def test_another_logs_later_events_are_a_leak_and_a_repeated_event_is_none():
    assert "has learned events up to" in describe_leak(store_of(NEWER), store_of(OWN))
    assert not describe_leak(store_of(EARLIER), store_of(OWN))
    tripled = store_of(OWN * 3, {"data.split.by": "user", "data.split.ties": "file_order"})
    assert {*tripled.times[tripled.valid_rows]} <= {*tripled.times[tripled.train_rows]}
    assert not describe_leak(tripled, tripled)


def test_a_run_of_the_first_format_is_a_source(stored):
    source = StoredRun(stored / "run_v1")
    ids = source.store.coded_values("item")["value"].to_pylist()[:30]
    events = [event | {"item_id": ids[int(event["item_id"][1:])]} for event in EARLIER]
    config = config_of(source.folder, {"model.item_dim": source.config.model.item_dim})
    trainer = build_trainer(
        config, load_dataset(config, events=events), pretrained_embeddings(config)
    )
    table = devices.first_copy(trainer.initial_state().tables["item"].value)
    expected = scaled(embeddings_in(source.folder, ids), 0.1)
    np.testing.assert_allclose(table[codes_of(trainer.dataset.store, ids)], expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("overrides", "events", "message"),
    [
        ({"model.item_dim": 4}, OWN, "the width 8, and this model's have 4. Set model.item_dim=8"),
        ({"train.embedding_tables": "user"}, OWN, "this model embeds no user ids"),
        ({"train.embedding_tables": "user", "model.user_dim": 8}, OWN, "has no user embeddings"),
        ({"train.embedding_tables": "gap"}, OWN, "Use any of: item, category, user"),
        ({"train.embeddings_from": "", "train.freeze_embeddings": True}, OWN, "Name that run"),
        ({}, events_of(100, days=1), "has an embedding for no item"),
    ],
)
def test_a_source_that_does_not_fit_is_refused(source, tmp_path, overrides, events, message):
    with pytest.raises(UserError, match=message):
        train_and_evaluate(config_of(source, overrides), tmp_path, events=events)


if __name__ == "__main__":
    on_four_devices(*map(Path, sys.argv[1:]))
