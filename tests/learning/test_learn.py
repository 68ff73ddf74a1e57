"""`TrainedModel.learn`, for every kind of model."""

import shutil
import threading
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace

import jax
import numpy as np
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from bst_jax import InputWarning, UserError, load_config, load_run
from bst_jax.core.batch import FIRST_CODE, UNKNOWN
from bst_jax.data.counting.affinities import Counts
from bst_jax.data.counting.known_baskets import KnownBaskets
from bst_jax.learning.learner import Learner
from bst_jax.training import compilation
from tests.helpers import TINY, assert_trees_equal, random_events, stamps, untrained_run
from tests.learning.logs import (
    CASES,
    CUT,
    END,
    NETWORKS,
    OPTIONS,
    PERIOD,
    START,
    STARTS,
    code_of,
    weights,
)

pytestmark = pytest.mark.filterwarnings("ignore::bst_jax.InputWarning")


@contextmanager
def compilations():
    names = []

    def record(event, seconds, fun_name="", **_):
        if event == "/jax/core/compile/backend_compile_duration":
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(record)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(record)


def due(case, stop):
    """The examples from CUT to `stop` whose labels are known by the last of them."""
    rows = case.examples(CUT, stop)
    return [row for row in rows if row["timestamp"] + case.wait <= rows[-1]["timestamp"]]


@pytest.mark.parametrize("name", CASES)
def test_each_example_is_learned_once_and_only_when_its_label_is_known(models, name):
    case, model = CASES[name], models.loaded(name)
    assert model.learn() == 0
    learned = 0
    for stop in (CUT + PERIOD, CUT + 2 * PERIOD):
        before = weights(model)
        case.observe(model, stop - PERIOD, stop)
        assert_trees_equal(weights(model), before)
        learned += model.learn()
        assert learned == len(due(case, stop))
        after = weights(model)
        assert not jax.tree.all(jax.tree.map(np.array_equal, after["network"], before["network"]))

        case.observe(model, stop - PERIOD, stop)
        assert model.learn() == 0
        assert_trees_equal(weights(model), after)


@pytest.mark.parametrize("name", ["bst", "timeline", "next_item"])
def test_new_values_get_embeddings_once_they_were_learned_often_enough(models, name):
    case, before, model = CASES[name], models.loaded(name), models.ended(name)
    training = case.examples(START, int(OPTIONS["data.split.valid_start"]))
    tables = weights(model)["tables"]
    for field, column in {"user": "user_id", "item": "item_id", "category": "category"}.items():
        counts = Counter(row[column] for row in training + due(case, END))
        unknown = {
            row[column] for row in case.examples() if not code_of(before, field, row[column])
        }
        coded = {value for value in unknown if code_of(model, field, value)}
        learned = unknown & {row[column] for row in due(case, END)}
        assert coded == {value for value in learned if counts[value] >= model.config.data.min_count}

        new = [code_of(model, field, value) for value in coded]
        assert new and len(set(new)) == len(new)
        if field in tables:
            assert (tables[field][new] != tables[field][UNKNOWN]).any(1).all()
            assert (tables[field][max(new) + 1 :] == tables[field][UNKNOWN]).all()


@pytest.mark.parametrize("name", ["unlabelled", "next_item", "two_stages"])
def test_new_items_are_recommended_once_they_are_learned(models, name):
    def recommended(model):
        return set(model.recommend("u20", k=200, seen="include")["item_id"].to_pylist())

    newest = {row["item_id"] for row in CASES[name].examples(STARTS[-1])}
    assert newest - recommended(models.loaded(name))
    assert newest <= recommended(models.ended(name))


@pytest.mark.parametrize("name", CASES)
def test_new_ids_compile_nothing_while_spare_rows_last(models, name, monkeypatch):
    case, model = CASES[name], models.begun(name)
    case.learn_by_period(model, STARTS[-1:])  # Other models may have pushed code out of a cache.
    monkeypatch.setattr(compilation, "_open_caches", [])  # as in a user's process
    rows = [
        row | {name: f"new {row[name]}" for name in row if name.endswith("_id")}
        for row in case.examples(STARTS[-1])
    ]
    rows = [row | {"timestamp": row["timestamp"] + PERIOD} for row in rows]
    clock = rows[0] | {"timestamp": END + 2 * PERIOD, "user_id": "clock"}
    with compilations() as compiled:
        case.with_tables(events=[*rows, clock]).observe(model, END, 2 * END)
        assert model.learn() >= len(rows)
        model.score(rows)
    assert code_of(model, "item", rows[0]["item_id"])
    assert compiled == []


def test_tables_that_run_out_of_rows_grow_and_keep_what_they_hold(models, monkeypatch):
    case, model = CASES["bst"], models.ended("bst")
    model.observe([case.examples()[-1] | {"timestamp": END + 200, "user_id": "clock"}])
    model.learn()
    known = case.examples(START, END)
    scores, sizes = model.score(known), jax.tree.map(len, weights(model)["tables"])

    rows = [
        known[-1]
        | {"user_id": f"new {n // 2}", "item_id": f"new {n // 2}", "timestamp": END + 300 + n % 2}
        | {"category": f"new {n % 9}", "device": f"new {n % 7}", "tags": f"new {n % 8}"}
        for n in range(600)
    ]
    model.observe([*rows, known[-1] | {"timestamp": END + 500, "user_id": "clock"}])
    with monkeypatch.context() as patch, compilations() as compiled:
        patch.setattr(Learner, "_learn_with_guard", lambda *_: None)
        assert model.learn() == 601
    assert compiled
    tables = weights(model)["tables"]
    grown = {name for name, table in tables.items() if len(table) > sizes[name]}
    assert len(grown) == 6 and {"user", "item", "category"} < grown  # and 2 features, and the cross
    np.testing.assert_allclose(model.score(known), scores, atol=1e-6)
    codes = [code_of(model, "item", f"new {n}") for n in range(300)]
    assert min(codes) > FIRST_CODE and max(codes) < len(tables["item"])
    assert (tables["item"][codes] == tables["item"][UNKNOWN]).all()


@pytest.mark.parametrize("name", CASES)
def test_a_model_that_is_saved_and_loaded_learns_as_if_it_had_not_stopped(models, name, tmp_path):
    case, model = CASES[name], models.begun(name)
    case.learn_by_period(model, STARTS[1:2], STARTS[2])
    case.observe(model, STARTS[2], STARTS[2] + 100)
    model.save(tmp_path / "saved")
    before = stamps(tmp_path)

    model = load_run(tmp_path / "saved")
    case.observe(model, STARTS[2] + 100, END)
    model.learn()
    assert stamps(tmp_path) == before
    expected = models.ended(name)
    assert_trees_equal(weights(model), weights(expected))
    np.testing.assert_array_equal(model.score(case.examples()), expected.score(case.examples()))


def test_a_model_whose_folder_is_gone_keeps_its_weights_and_learns(models, tmp_path):
    case = CASES["unlabelled"]
    models.begun("unlabelled").save(tmp_path / "saved")
    model = load_run(tmp_path / "saved")
    shutil.rmtree(tmp_path / "saved")
    case.observe(model, STARTS[1], STARTS[2])
    with pytest.warns(InputWarning, match="has changed or is damaged") as caught:
        model.save(tmp_path / "again")
        assert model.learn() == len(case.examples(STARTS[1], STARTS[2]))
    assert [warning.filename for warning in caught] == [__file__] * 2
    saved = load_run(tmp_path / "again")
    assert_trees_equal(weights(saved), weights(models.begun("unlabelled")))
    saved.learn()
    assert_trees_equal(weights(saved), weights(model))


def test_learning_imports_no_loss_from_the_runs_folder(tmp_path, monkeypatch):
    case = CASES["unlabelled"]
    case = replace(case, options=case.options | {"train.loss": "loss_of_run:loss"})
    (tmp_path / "loss_of_run.py").write_text("raise AssertionError")
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        folder = case.write_run(tmp_path / "run")
    shutil.move(tmp_path / "loss_of_run.py", folder)
    monkeypatch.syspath_prepend(folder)
    model = load_run(folder)
    case.observe(model, CUT, END)
    with pytest.raises(UserError, match="from inside the run's folder"):
        model.learn()


@pytest.mark.parametrize("name", NETWORKS[:2])
def test_readers_get_the_earlier_model_until_learning_has_ended(models, name, monkeypatch):
    case, model = CASES[name], models.begun(name)
    case.observe(model, STARTS[1], END)
    rows = case.examples(STARTS[-1])
    before, read = model.score(rows), []
    learn = Learner.learn

    def learn_and_read(self, period):
        learn(self, period)
        reader = threading.Thread(target=lambda: read.append(model.score(rows)))
        reader.start()
        reader.join(60)

    monkeypatch.setattr(Learner, "learn", learn_and_read)
    model.learn()
    assert len(read) >= 4 and (np.array(read) == before).all()
    assert (model.score(rows) != before).all()


def test_a_round_that_fails_leaves_the_model_as_it_was(models, monkeypatch):
    case, model = CASES["bst"], models.begun("bst")
    case.observe(model, STARTS[1], END)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Learner, "learned_store", lambda self: 1 / 0)
        model.learn()
    model.learn()
    assert_trees_equal(weights(model), weights(models.ended("bst")))


@pytest.mark.parametrize(
    ("run", "log"),
    [
        ("run_v1", "run_v1_test_rows.csv"),
        ("runs_v3/updated", "runs_v3/all_impressions.parquet"),
        ("runs_v3/next_item", "runs_v3/purchases.parquet"),
    ],
)
def test_a_run_of_an_earlier_format_learns_and_is_saved(stored, run, log, tmp_path):
    model = load_run(stored / run)
    read = pq.read_table if log.endswith("parquet") else pyarrow.csv.read_csv
    end = model._saved.coder.store.schema.end // 10**6
    rows = [
        row | {"timestamp": end + 100 * number, "request_id": f"new {number}"}
        for number, row in enumerate(read(stored / log).to_pylist()[-20:], 1)
    ]
    rows[::2] = [row | {"item_id": f"new {row['item_id']}"} for row in rows[::2]]
    model.observe(rows)
    before = model.score(rows)
    assert model.learn() == (19 if "label" in rows[0] else 20)
    scores = model.score(rows)
    assert np.isfinite(scores).all() and (scores != before).all()
    model.save(tmp_path / "saved")
    np.testing.assert_array_equal(load_run(tmp_path / "saved").score(rows), scores)


def test_a_day_with_one_date_is_learned_at_once(tmp_path):
    events = random_events()
    for number, event in enumerate(events):
        event["timestamp"] = 86_400 * (20_000 + number // 40)
    config = load_config("log.py", TINY | {"model.name": "wdl"})
    untrained_run(config, tmp_path / "run", events=events[:360])
    model = load_run(tmp_path / "run")
    model.observe(events[360:])
    assert model.learn() == 40
    assert model._saved.learner.state.plan.period == 86_400 * 10**6


@pytest.mark.filterwarnings("ignore::bst_jax.InputWarning")
def test_one_absurd_weight_does_not_stop_learning(tmp_path):
    events = sorted(random_events(600), key=lambda event: event["timestamp"])
    events = [event | {"weight": 1e25 if n == 410 else 1.0} for n, event in enumerate(events)]
    options = {"model.name": "wdl", "data.columns.weight": "weight"}
    untrained_run(load_config("log.py", TINY | options), tmp_path / "run", events=events[:400])
    model = load_run(tmp_path / "run")
    networks = []
    for some in (events[400:500], events[500:]):
        model.observe(some)
        model.learn()
        networks.append(jax.tree.leaves(model._saved.network.params["network"]))
    assert max(abs(after - before).max() for before, after in zip(*networks, strict=True)) > 1e-5


def test_learning_keeps_the_validation_baskets_in_the_second_stages_counts(models):
    model = models.begun("two_stages")
    store = model._saved.coder.store
    batcher = model._saved.family.batcher(store)
    assert len(store.valid_rows)
    known = KnownBaskets(batcher.histories, "test")
    expected = Counts.from_baskets(known, store.first_free_code("item"), by_clock=True)
    assert len(known.items) == len(store.train_rows) + len(store.valid_rows)
    np.testing.assert_array_equal(model._saved.second_stage.counts.items, expected.items)
