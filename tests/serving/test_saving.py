"""A model that has observed and learned is saved whole, and loads as the same model."""

import shutil
import sys
from dataclasses import replace

import jax
import numpy as np
import pytest

from bst_jax import UserError, load_dataset, load_run
from bst_jax.core.files import read_json
from bst_jax.data.store import vectors
from bst_jax.data.store.learned import as_learned
from bst_jax.exporting.writing import write_onnx, write_vectors
from bst_jax.runs import saving
from bst_jax.serving.saved import open_run
from bst_jax.serving.trained import TrainedModel
from tests.helpers import assert_trees_equal, stamps
from tests.serving.observed_logs import CASES, CUT, LETTER_COUNTS, after_learning

pytestmark = pytest.mark.filterwarnings("ignore::bst_jax.InputWarning")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "sentence_transformers", LETTER_COUNTS)
        folder = tmp_path_factory.mktemp("saving")
        yield {name: case.write_run(folder / name) for name, case in CASES.items()}
    vectors._encoder.cache_clear()


def halfway(folder, case, learns=True):
    """A model that has observed the later events, and learned the first half of them."""
    events = case.later_events()
    run = open_run(folder).with_observed_events(events[: len(events) // 2], "events")
    if learns:
        run = after_learning(run, run.coder.known.unlearned_rows())
    return TrainedModel(run.with_observed_events(events[len(events) // 2 :], "events"))


def answers(model, case):
    rows = [event for event in case.later_events() if event.get("label", 1) is not None][-40:]
    users = list(dict.fromkeys(event["user_id"] for event in rows))
    items = list(dict.fromkeys(event["item_id"] for event in rows))
    features = model._saved.coder.target_features
    names = [feature.column for feature in features if feature.scope == "context"]
    context = {name: rows[0][name] or "1" for name in names}
    tables = [model.rank(items, user=user, context=context) for user in (*users, "nobody")]
    tables.append(model.recommend(users, k=100))
    return model.score(rows).tolist(), [table.to_pydict() for table in tables]


@pytest.mark.parametrize(
    ("name", "learns"), [("behaviour", True), ("outcomes", False), ("baskets", True)]
)
def test_a_saved_model_answers_the_same_and_has_the_same_to_learn(folders, name, learns, tmp_path):
    source = shutil.copytree(folders[name], tmp_path / "source")
    model = halfway(source, CASES[name], learns)
    shutil.rmtree(source)
    model.save(tmp_path / "saved")
    loaded = load_run(tmp_path / "saved")
    assert answers(loaded, CASES[name]) == answers(model, CASES[name])
    known, loaded_known = model._saved.coder.known, loaded._saved.coder.known
    assert len(known.unlearned_rows())
    assert_trees_equal(loaded_known.unlearned_rows(), known.unlearned_rows())
    assert_trees_equal(loaded_known.store.arrays, known.store.arrays)


def test_an_item_is_recommended_once_it_is_learned_and_nothing_compiles_again(folders):
    case = CASES["baskets"]
    run = open_run(folders["baskets"]).with_observed_events(case.later_events(), "events")

    def recommended(run):
        table = TrainedModel(run).recommend("u0", k=100, seen="include")
        return dict(zip(table["item_id"].to_pylist(), table["score"].to_pylist(), strict=True))

    before = recommended(run)
    learned = after_learning(run, run.coder.known.unlearned_rows())
    params = jax.tree.map(lambda array: np.asarray(array) * 0.9, run.network.params)
    learned = learned.with_learned(learned.coder.store, params, learned.second_stage)
    programs = run.network._ranking_programs

    def compilations():
        # The run that trained the model may have left programs for its own devices here too.
        served = [program for key, program in programs.items() if key[1].serves_requests]
        return [program._cache_size() for program in served]

    compiled = compilations()
    after = recommended(learned)
    assert set(after) - set(before) == {"new i1", "new i2", "new i3"}
    assert after["i5"] != before["i5"] and recommended(run) == before
    assert learned.network._ranking_programs is programs
    assert compilations() == compiled != []
    codes = learned.coder.vocabularies["item"].codes(["new i1", "new i2", "new i3"])
    assert sorted(codes) == [1, 1, run.coder.store.item_codes[0]]


def test_a_model_with_larger_tables_is_served_and_saved(folders, tmp_path):
    case = CASES["behaviour"]
    model = halfway(folders["behaviour"], case)
    run = model._saved
    schema = run.coder.known.store.schema
    fields = schema.fields | {"item": replace(schema.fields["item"], rows=500)}
    schema = replace(schema, fields=fields, earlier_rows=schema.rows_before(fields))
    tables = run.network.params["tables"]
    larger = np.pad(tables["item"], ((0, 500 - len(tables["item"])), (0, 0)))
    params = run.network.params | {"tables": tables | {"item": larger}}
    store = run.coder.known.store.replacing(schema=schema)
    TrainedModel(run.with_learned(store, params, run.second_stage)).save(tmp_path)
    rows = case.events[-20:]
    np.testing.assert_allclose(load_run(tmp_path).score(rows), model.score(rows), atol=1e-6)


@pytest.mark.parametrize(("name", "write"), [("behaviour", write_onnx), ("baskets", write_vectors)])
def test_a_save_exports(folders, name, write, tmp_path):
    halfway(folders[name], CASES[name], learns=False).save(tmp_path / "saved")
    write(open_run(tmp_path / "saved"), tmp_path / "export")
    assert list((tmp_path / "export").iterdir())


def test_an_update_of_a_save_takes_its_unlearned_rows_as_new(folders, tmp_path):
    case = CASES["outcomes"]
    events = case.later_events()
    run = open_run(folders["outcomes"]).with_observed_events(events[:-30], "events")
    store = run.coder.known.store
    learned = as_learned(store, np.r_[store.valid_rows, store.test_rows])
    run.with_learned(learned, run.network.params, run.second_stage).save(tmp_path)
    repeated_and_new = [event for event in events if event["timestamp"] >= CUT + 50 * 25]
    config = case.config(**{"train.init_from": str(tmp_path)})
    config.data.split.valid_start = config.data.split.test_start = ""
    update = load_dataset(config, events=repeated_and_new).store
    assert update.event_count == len(case.events)
    assert np.count_nonzero(~update.trained_flags) == len(events)


def test_a_stray_event_moves_the_present_neither_when_learned_nor_when_saved(folders, tmp_path):
    event = CASES["baskets"].later_events()[0]
    stray = event | {"timestamp": event["timestamp"] + 200 * 86_400}
    run = open_run(folders["baskets"]).with_observed_events([event, stray], "events")
    store = as_learned(run.coder.known.store, run.coder.known.unlearned_rows())
    run.with_learned(store, run.network.params, run.second_stage).save(tmp_path)
    assert open_run(tmp_path).coder.store.schema.known_until == event["timestamp"] * 10**6


def test_a_save_replaces_only_an_earlier_save_of_its_own(folders, tmp_path):
    model, other = load_run(folders["baskets"]), load_run(folders["baskets"])
    saved = tmp_path / "saved"
    model.save(saved)
    resumed = load_run(saved)
    model.observe(CASES["baskets"].later_events()[:3])
    model.save(saved)
    assert read_json(saved / "metrics.json")["saved"]["unlearned_examples"] == 3

    (tmp_path / "notes.txt").write_text("mine")
    before = stamps(tmp_path) | stamps(folders["baskets"])
    for refused, folder, cause in [
        (other, saved, "a save of another model"),
        (resumed, saved, "a save of another model"),
        (model, folders["baskets"], "a run, which stays as it is"),
        (model, tmp_path, "other files"),
        (model, tmp_path / "notes.txt", "is a file"),
    ]:
        with pytest.raises(UserError, match=cause):
            refused.save(folder)
    assert stamps(tmp_path) | stamps(folders["baskets"]) == before

    load_run(saved).save(saved)
    assert len(open_run(saved).coder.known.unlearned_rows()) == 3
    with pytest.raises(UserError, match="no training can resume there"):
        saving.refuse_training_in_save(saved)


def test_a_save_that_fails_leaves_the_folder_as_it_was(folders, tmp_path):
    class FullDisk:
        def write(self, folder):
            raise OSError(28, "No space left on device")

    run = open_run(folders["outcomes"])
    later = run.with_observed_events(CASES["outcomes"].later_events(), "events")
    failing = replace(later, learner=FullDisk())
    with pytest.raises(OSError, match="No space"):
        failing.save(tmp_path)
    save_id = run.save(tmp_path)
    with pytest.raises(OSError, match="No space"):
        failing.save(tmp_path, [save_id])
    assert open_run(tmp_path).coder.store.schema.known_until < CUT * 10**6


@pytest.mark.parametrize("name", ["run_v1", "runs_v2/bst", "runs_v3/delayed"])
def test_a_run_of_an_earlier_format_is_saved_without_its_figures(stored, name, tmp_path):
    model = load_run(stored / name)
    store = model._saved.coder.store
    columns = model.config.data.columns
    row = {feature.column: None if feature.is_vector else "7" for feature in store.features}
    row |= {columns.user: store.user_ids[0].as_py(), columns.item: "new", columns.label: 1}
    times = (store.schema.end + np.array([10**6, 10**10])).astype("datetime64[us]").tolist()
    model.observe([row | {columns.timestamp: times[0]}])
    model.config.data.encoding = "latin-1"
    model.save(tmp_path)

    loaded = load_run(tmp_path)
    rows = [row | {columns.timestamp: times[1]}]
    assert loaded.score(rows) == model.score(rows)
    assert len(loaded._saved.coder.known.unlearned_rows()) == 1
    assert loaded.config.data.encoding != "latin-1"
    metrics = read_json(tmp_path / "metrics.json")
    assert not {"valid", "test"} & set(metrics)
    source_metrics = read_json(stored / name / "metrics.json")
    assert metrics["saved"]["source"]["metrics"]["valid"] == source_metrics["valid"]
