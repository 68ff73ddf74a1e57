"""A run starts from another's weights and optimizer state, on a log with newer events."""

import shutil

import jax
import numpy as np
import pytest
from bst_jax.data.checks.updates import against_the_parent

from bst_jax import UserError, load_config, load_dataset, load_run, train_and_evaluate
from bst_jax.build.parent import update_warnings
from bst_jax.build.trainer import build_trainer
from bst_jax.files import read_json
from bst_jax.settings import TrainSettings
from bst_jax.training import checkpoints
from tests.helpers import NEXT_ITEM, START, TIMELINE, TINY, random_events, stamps

pytestmark = pytest.mark.filterwarnings("ignore::bst_jax.InputWarning")
OLD = [
    e | {"price": int(e["item_id"][1:]), "slot": at % 3}
    for at, e in enumerate(random_events(300, items=30))
]
# New ids sort before the old ones, and prices have risen.
NEW = [
    e
    | {"timestamp": e["timestamp"] + 10**5, "price": 1000 + at, "slot": at % 5 - 2}
    | ({"item_id": f"a{at}", "user_id": f"a{at % 4}", "category": "a"} if at % 2 else {})
    for at, e in enumerate(random_events(300, items=30, seed=1))
]
FEATURES = {
    "data.features.context": "price:numeric,slot",
    "data.features.crosses": "slot*category,user*item",
    "data.features.max_cross_rows": 400,
    "model.user_dim": 2,
    "model.small_table_scale": 3.0,
}
KINDS = {
    "bst": ("log.py", TINY | FEATURES),
    "timeline": ("log.py", TIMELINE | FEATURES | {"train.schedule": "cosine"}),
    "next_item": ("log.py:next_item", NEXT_ITEM | {"train.num_epochs": 1}),
}


@pytest.fixture(scope="module")
def parents(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parents")

    def parent(kind):
        train_and_evaluate(load_config(*KINDS[kind]), folder / kind, events=OLD)
        return folder / kind

    return parent


def child_config(parent, overrides=None):
    name, options = KINDS[parent.name]
    return load_config(name, options | {"train.init_from": str(parent)} | (overrides or {}))


@pytest.mark.parametrize("kind", KINDS)
def test_without_learning_the_new_run_scores_as_the_earlier_one(parents, kind, tmp_path):
    parent = parents(kind)
    before, config = stamps(parent), child_config(parent, {"train.learning_rate": 1e-12})
    metrics = train_and_evaluate(config, tmp_path, events=OLD + NEW)
    assert stamps(parent) == before
    assert metrics["parent"]["folder"] == str(parent) and metrics["resumed_from_step"] == 0
    old, new = (load_run(folder).score(OLD[:80]) for folder in (parent, tmp_path))
    if kind == "next_item":  # A larger catalogue lowers every score alike.
        old, new = (np.log(x / (1 - x)) for x in (old, new))
        new += (old - new).mean()
    np.testing.assert_allclose(new, old, atol=1e-5)
    assert np.ptp(old) > 1e-3


def test_codes_and_edges_stay_and_only_newer_rows_train(parents):
    parent = parents("bst")
    old = load_run(parent)._saved.coder.store
    dataset = load_dataset(child_config(parent), events=OLD + NEW)
    new, until = dataset.store, old.facts["splits"]["train"]["end"]
    for field in ("item", "user", "category", "feature_1"):
        was, now = (
            dict(zip(*s.tables[field].to_pydict().values(), strict=True)) for s in (old, new)
        )
        assert {k: code for k, code in was.items() if code > 1}.items() < now.items()
        assert sorted(code for code in now.values() if code > 1) == [
            *range(2, new.table_rows(field))
        ]
    assert new.facts["fields"]["feature_0"] == old.facts["fields"]["feature_0"]
    rows = dataset.splits["train"].events
    assert len(rows) == 480 - 240 and (new["time"][rows] > until).all()
    past = dataset.batcher.past_of(rows)
    assert (past.times[past.mask] <= until).any()
    everything = load_dataset(child_config(parent, {"train.init_rows": "all"}), events=OLD + NEW)
    assert len(everything.splits["train"]) == 480


def test_the_optimizer_goes_on_but_its_schedule_starts_again(parents):
    parent = parents("timeline")
    config, steps = child_config(parent), read_json(parent / "metrics.json")["steps"]
    state = build_trainer(config, load_dataset(config, events=OLD + NEW)).initial_state()
    (adam, schedule), saved = (
        state.tables["item"].moments,
        checkpoints.arrays_in(parent / "checkpoints" / str(steps)),
    )
    earlier = saved["state-tables-item-moments-nu"]
    assert (adam.count[0], schedule.count[0], state.step[0]) == (steps, 0, 0) and earlier.any()
    np.testing.assert_array_equal(
        adam.nu[0], np.pad(earlier, ((0, adam.nu.shape[1] - len(earlier)), (0, 0)))
    )
    assert all(x.any() for x in jax.tree.leaves(state.network.moments[0].nu["mlp"]))


@pytest.mark.parametrize(
    ("change", "warnings"),
    [({}, 1), ({"table_l2": 0}, 0), ({"init_rows": "all"}, 0), ({"init_from": ""}, 0)],
)
def test_l2_that_would_fade_the_earlier_run_is_warned_of(change, warnings):
    train = {"init_from": "runs/a", "table_l2": 1e-3, "table_update": "dense"} | change
    assert len(update_warnings(TrainSettings(**train))) == warnings


def test_an_id_that_one_log_lacks_keeps_its_row_in_later_runs(parents, tmp_path, caplog):
    parent, without = parents("bst"), [e for e in NEW if e["item_id"] != "i3"]
    train_and_evaluate(child_config(parent), tmp_path / "bst", events=without)
    assert "histories lack the earlier events" in caplog.text
    later = [e | {"timestamp": e["timestamp"] + 10**6} for e in OLD]
    store = load_dataset(child_config(tmp_path / "bst"), events=later).store
    first, second = (
        load_run(f)._saved.coder.vocabularies["item"].codes(["i3"])[0]
        for f in (parent, tmp_path / "bst")
    )
    third = store["item_codes"][store.tables["item"]["value"].to_pylist().index("i3")]
    assert first == second == third > 1


@pytest.mark.parametrize(
    ("overrides", "events", "warning"),
    [
        ({}, OLD + NEW, None),
        ({"train.init_rows": "all", "data.split.test_fraction": 0.4}, OLD, "metrics are too high"),
        ({"data.split.by": "user"}, OLD, "yet are left out"),
        ({"data.split.by": "user", "train.init_rows": "all"}, OLD, None),
    ],
)
def test_a_split_that_misfits_the_earlier_run_is_warned_of(parents, overrides, events, warning):
    dataset = load_dataset(child_config(parents("bst"), overrides), events=events)
    found = list(against_the_parent(dataset, dataset.batcher.data))
    assert [warning in text for text in found] == [True] * bool(warning)


def test_a_run_without_checkpoints_gives_its_weights_alone(parents, tmp_path, caplog):
    parent = shutil.copytree(
        parents("bst"), tmp_path / "bst", ignore=shutil.ignore_patterns("checkpoints")
    )
    config = child_config(parent)
    state = build_trainer(config, load_dataset(config, events=OLD + NEW)).initial_state()
    assert state.network.moments[0].count[0] == 0 and "starts afresh" in caplog.text


def test_a_run_of_format_version_1_can_be_trained_on_from(stored, tmp_path):
    config = load_run(stored / "run_v1").config
    config.train.init_from, config.train.init_rows = str(stored / "run_v1"), "all"
    config.train.learning_rate = 1e-12
    auc = train_and_evaluate(config, tmp_path)["test"]["auc"]
    assert auc == pytest.approx(read_json(stored / "run_v1/metrics.json")["test"]["auc"])


@pytest.mark.parametrize(
    ("overrides", "events", "cause"),
    [
        ({"model.item_dim": 6}, NEW, "model.item_dim: was 4, now 6"),
        ({"data.label.threshold": 1}, NEW, "data.label.threshold: was None"),
        ({"train.optimizer": "sgd"}, NEW, "train.optimizer: was 'adam'"),
        ({"data.columns.category": ""}, NEW, "differ in: category"),
        ({"data.history": "positive"}, NEW, "the array tables-action"),
        ({}, [e for e in OLD if e["timestamp"] < START + 9000], "No training row lies after"),
    ],
)
def test_another_shape_is_refused_by_name(parents, tmp_path, overrides, events, cause):
    with pytest.raises(UserError, match=cause):
        train_and_evaluate(child_config(parents("bst"), overrides), tmp_path, events=events)


def test_the_earlier_run_is_no_workdir(parents):
    with pytest.raises(UserError, match="stays as it is"):
        train_and_evaluate(child_config(parents("bst")), parents("bst") / "next", events=NEW)
