"""Observed events are kept as training would read them, however they arrive."""

import sys
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from bst_jax import UserError, load_config, load_dataset
from bst_jax.core.batch import IDENTITY, UNKNOWN
from bst_jax.data.batches.batcher import Examples
from bst_jax.data.store import vectors
from bst_jax.data.store.events import first_number
from bst_jax.data.store.indexes import split_indexes
from bst_jax.data.store.learned import as_learned
from bst_jax.serving.coder import Coder
from bst_jax.serving.saved import open_run
from bst_jax.serving.stored_arrays import event_array_names
from tests.helpers import START, TINY, assert_trees_equal, random_events, untrained_run
from tests.serving.observed_logs import CASES, CUT, LETTER_COUNTS, as_file, in_pieces


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "sentence_transformers", LETTER_COUNTS)
        folder = tmp_path_factory.mktemp("learnable")
        yield {name: open_run(case.write_run(folder / name)) for name, case in CASES.items()}
    vectors._encoder.cache_clear()


def observed(run, *tables):
    for table in tables:
        run = run.with_observed_events(table, "events")
    return run


def content(store):
    """All that a store says, without the numbers of feature values, which carry no meaning."""
    rows = np.arange(store.event_count)
    fields = {feature.field for feature in store.features}
    tables = {f"{field}_{suffix}" for field in fields for suffix in ("codes", "lists")}
    arrays = {name: array for name, array in store.arrays.items() if name not in fields | tables}
    for field in fields:
        arrays[field] = store.codes(field, rows)
    for field in store.vocabulary_fields:
        texts = [""] * first_number(field) + store.field_texts(field).to_pylist()
        assert len(set(texts[2:])) == len(texts[2:]) == len(store.id_codes(field)[2:])
        arrays[f"texts of {field}"] = np.array(texts)[store.value_numbers(field, rows)]
    return arrays


def training_inputs(run, store, rows):
    """The batch of some rows and what they are trained on, in an order that any store shares."""
    ids = [store.raw_ids(field, rows).to_pylist() for field in ("item", "user")]
    rows = rows[np.lexsort((*ids, store.times[rows]))]
    item_rows = rows if store.labelled else store.item_rows[store.items[rows]]
    batch = run.family.batcher(store).gather(Examples(rows, item_rows, store.labels[rows]))
    if IDENTITY in batch.target:  # It is an item's number, and matters only where two are equal.
        is_target = batch.history.pop(IDENTITY) == batch.target.pop(IDENTITY)
        batch.history[IDENTITY] = is_target
    names = {"time", "label", "weight", "request", "shown", "lag", "outcome_0", "outcome_1"}
    return batch, {name: store.arrays[name][rows] for name in names & set(store.arrays)}


@pytest.mark.parametrize("through_a_file", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_observed_rows_give_the_batch_of_rows_in_the_log(runs, name, through_a_file, tmp_path):
    case = CASES[name]
    events = case.later_events()
    run = observed(runs[name], as_file(events, tmp_path) if through_a_file else events)
    whole = load_dataset(case.config(), **case.tables_until(2 * START)).store
    later_rows = whole.test_rows[whole.times[whole.test_rows] >= case.cut * 10**6]
    known = run.coder.known
    assert len(later_rows) > 80
    assert_trees_equal(
        training_inputs(run, known.store, known.unlearned_rows()),
        training_inputs(run, whole, later_rows),
    )
    for field in whole.vocabulary_fields:
        texts = whole.field_texts(field).to_pylist()
        assert sorted(known.store.field_texts(field).to_pylist()) == sorted(texts)
    assert known.store.schema.known_until >= whole.schema.end


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", CASES)
def test_the_known_log_is_the_same_however_the_events_are_cut(runs, name, seed):
    events = CASES[name].later_events()
    at_once = observed(runs[name], events).coder.known.store
    cut = observed(runs[name], *in_pieces(events, seed)).coder.known.store
    assert_trees_equal(content(cut), content(at_once))
    assert cut.schema == at_once.schema
    assert {len(cut.arrays[name]) for name in event_array_names(cut)} == {cut.event_count}
    for index_name, rows in split_indexes(cut).items():
        assert_trees_equal(cut.arrays[index_name], rows)
    assert_trees_equal(cut.items[cut.item_rows], np.arange(cut.item_count))


def test_behaviour_that_a_later_request_hides_moves_with_all_its_arrays(tmp_path):
    case = CASES["behaviour"]
    viewed = [event | {"request_id": None} for event in case.behaviour]
    viewed[0]["request_id"] = "r0"
    config = load_config("log.py", TINY | {"data.columns.weight": "worth"})
    untrained_run(config, tmp_path / "run", events=case.events, behaviour=viewed)
    event = {"user_id": "u0", "item_id": "i1", "request_id": "last"}
    view = [event | {"timestamp": START + 1, "is_behaviour": True}]
    shown = [event | {"timestamp": START + 5000, "label": 1, "worth": 7}]
    run = open_run(tmp_path / "run")
    moved = observed(run, view, shown).coder.known.store
    assert_trees_equal(content(moved), content(observed(run, shown, view).coder.known.store))


def test_a_row_waits_to_be_learned_only_if_it_was_observed_and_is_not_learned_yet(runs):
    run = runs["behaviour"]
    assert not len(run.coder.known.unlearned_rows())
    first, held_out = (
        CASES["behaviour"].events[0],
        CASES["behaviour"].tables_until(CUT)["events"][-1],
    )
    new = held_out | {"timestamp": CUT + 10, "request_id": "new"}
    run = observed(run, [first, held_out, new])
    store, rows = run.coder.known.store, run.coder.known.unlearned_rows()
    assert store.times[rows].tolist() == [held_out["timestamp"] * 10**6, new["timestamp"] * 10**6]

    run = run.with_learned(as_learned(store, rows[:1]), run.network.params, run.second_stage)
    assert observed(run, [held_out, new]).coder.known.unlearned_rows().tolist() == [rows[1]]


def test_a_user_is_described_by_their_last_learned_example(runs):
    event = {"user_id": "newcomer", "item_id": "i20", "timestamp": CUT + 10}
    shown = [event | {"label": 1, "tier": "tier u"}]
    viewed = [event | {"timestamp": CUT + 20}]
    other = [shown[0] | {"user_id": "u0", "timestamp": CUT + 30}]
    run = observed(runs["behaviour"], shown, viewed, other)
    (tier,) = (feature for feature in run.coder.features if feature.column == "tier")
    ids = {"user_id": ["newcomer", "u0", "nobody"], "item_id": [None] * 3}
    known_code = run.coder.vocabularies[tier.field].codes(["tier u"])[0]
    assert run.coder.feature_codes(tier, ids)[:, 0].tolist() == [UNKNOWN, known_code, UNKNOWN]

    store = as_learned(run.coder.known.store, run.coder.known.unlearned_rows())
    run = run.with_learned(store, run.network.params, run.second_stage)
    assert run.coder.feature_codes(tier, ids)[:, 0].tolist() == [known_code, known_code, UNKNOWN]


def test_an_item_that_only_an_earlier_run_knew_comes_back_with_its_code(runs):
    run = runs["baskets"]
    absent = pa.table({"value": ["back", "gone"], "code": pa.array([900, 901], pa.int32())})
    store = run.coder.store.replacing(tables=run.coder.store.tables | {"item_absent": absent})
    run = replace(run, coder=Coder(run.family.batcher(store), run.coder.data))
    event = CASES["baskets"].later_events()[0] | {"item_id": "back"}
    known = observed(run, [event]).coder.known
    assert known.store.codes("item", known.unlearned_rows()).tolist() == [900]
    assert known.store.absent_ids("item")["value"].to_pylist() == ["gone"]


def test_a_label_that_comes_later_need_not_repeat_the_other_columns(runs):
    run = runs["outcomes"]
    event = CASES["outcomes"].later_events()[0] | {"like": 1, "label": 1}
    bare = {key: event[key] for key in ("user_id", "item_id", "timestamp", "label")}
    expected = content(observed(run, [event]).coder.known.store)
    actual = content(observed(run, [event | {"label": 0}], [bare]).coder.known.store)
    for field in (
        feature.field for feature in run.coder.token_features
    ):  # A repeat replaces these.
        for arrays in (expected, actual):
            arrays.pop(field)
            arrays.pop(f"texts of {field}", None)
    assert_trees_equal(actual, expected)


@pytest.mark.parametrize("through_a_file", [False, True])
def test_a_table_may_lack_all_that_only_learning_reads(runs, through_a_file, tmp_path):
    bare = [{"user_id": "u0", "item_id": "i20", "timestamp": CUT + 10, "label": 1}]
    known = observed(
        runs["outcomes"], as_file(bare, tmp_path) if through_a_file else bare
    ).coder.known
    store, rows = known.store, known.unlearned_rows()
    codes = {feature.column: store.codes(feature.field, rows).max() for feature in store.features}
    assert codes["campaign"] == codes["price"] == UNKNOWN < min(codes["tier"], codes["brand"])
    assert store.outcome_labels(1)[rows] == -1
    assert store.weights[rows] == pytest.approx(store.weights[store.train_rows].mean())


def test_a_cell_that_training_would_refuse_is_refused(runs):
    event = CASES["outcomes"].later_events()[0] | {"price": "cheap"}
    with pytest.raises(UserError, match="'price', has 'cheap', which is not a number"):
        observed(runs["outcomes"], [event])


def test_a_row_without_a_label_enters_the_history_and_is_not_learned(tmp_path):
    events = [event | {"action": f"a{row % 3}"} for row, event in enumerate(random_events())]
    config = load_config("log.py", TINY | {"data.columns.action": "action"})
    untrained_run(config, tmp_path / "run", events=events)
    run = open_run(tmp_path / "run")
    assert not run.coder.label_is_needed
    event = {"user_id": "u0", "item_id": "i1", "action": "a1"}
    labelled = [
        event | {"timestamp": 2 * CUT - START + 10_000 + label, "label": label} for label in (0, 1)
    ]
    blank = event | {"timestamp": labelled[0]["timestamp"] + 5}
    for tables in ([labelled, [blank]], [[*labelled, blank | {"label": None}]]):
        repeat = {key: value for key, value in labelled[1].items() if key != "label"}
        known = observed(run, *tables, [repeat]).coder.known
        assert known.store.event_count == len(events) + 3
        assert known.store.labels[known.unlearned_rows()].tolist() == [0, 1]
        assert known.store.schema.known_until == blank["timestamp"] * 10**6


def test_a_click_labels_its_impression_and_is_no_example_itself(tmp_path):
    shown = CASES["behaviour"].tables_until(CUT)["events"]
    columns = ("request_id", "user_id", "item_id", "timestamp")
    events = [{key: event[key] for key in columns} for event in shown]
    clicks = [event for event, row in zip(events, shown, strict=True) if row["label"]]
    untrained_run(load_config("log.py", TINY), tmp_path / "run", events=events, clicks=clicks)
    event = {"request_id": "new", "user_id": "u0", "timestamp": CUT + 10}
    run = observed(open_run(tmp_path / "run"), [event | {"item_id": item} for item in "ab"])
    clicks = [event | {"item_id": item, "timestamp": CUT + 20} for item in "bc"]
    known = run.with_observed_events(clicks, "clicks", are_clicks=True).coder.known
    rows = known.unlearned_rows()
    assert known.store.raw_ids("item", rows).to_pylist() == ["a", "b"]
    assert known.store.labels[rows].tolist() == [0, 1]
