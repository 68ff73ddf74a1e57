"""A few new events move a model only a little, and a saved model can be updated like a run."""

from functools import cache

import numpy as np
import pytest

from bst_jax import UserError, load_config, load_run, train_and_evaluate
from bst_jax.config.experiments import load_experiment
from bst_jax.sweeps import runner
from bst_jax.sweeps.results import write_results
from bst_jax.sweeps.shards import Shard
from bst_jax.sweeps.trials import all_trials
from bst_jax.training.checkpoints import load_host_arrays
from tests.commands import run_command
from tests.helpers import START, TIMELINE, TWO_STAGES, assert_trees_equal, stamps, write_csv

pytestmark = pytest.mark.filterwarnings("ignore::bst_jax.InputWarning")
USERS = 60
ITEMS = 80
FIRST_RUN = 2000  # the number of events that the first run has
UPDATE = 40  # and that each update has


def steady_log(labelled):
    """Tastes never change. A user mostly takes one of eight items, and clicks even ones more."""
    rng = np.random.default_rng(0)
    liked = rng.integers(ITEMS, size=(USERS, 8))
    events = []
    for row in range(3000):
        user = rng.integers(USERS)
        item = rng.choice(liked[user]) if rng.random() < 0.7 else rng.integers(ITEMS)
        event = {"user_id": f"u{user}", "item_id": f"i{item}", "timestamp": START + 600 * row}
        label = int(rng.random() < (0.5, 0.1)[item % 2])
        events.append(event | ({"label": label} if labelled else {}))
    return events


LOGS = {"timeline": steady_log(labelled=True), "next_item": steady_log(labelled=False)}
OPTIONS = {"timeline": TIMELINE, "next_item": TWO_STAGES | {"model.candidates": 20}}


def config_of(kind, overrides=None):
    options = OPTIONS[kind] | {"train.refit": True, "train.num_epochs": 3}
    return load_config(f"log.py:{kind}", options | (overrides or {}))


def new_events(kind, number=0):
    start = FIRST_RUN + number * UPDATE
    return LOGS[kind][start : start + UPDATE]


@pytest.fixture(scope="module")
def first_runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first_runs")

    @cache
    def first_run(kind):
        train_and_evaluate(config_of(kind), folder / kind, events=LOGS[kind][:FIRST_RUN])
        return folder / kind

    return first_run


def update(kind, parent, folder, events, overrides=None):
    config = config_of(kind, {"train.init_from": str(parent)} | (overrides or {}))
    return train_and_evaluate(config, folder, events=events)


def chain_of_updates(kind, first_run, folder):
    """Returns the folders of the first run and of five updates, each of the one before it."""
    folders = [first_run]
    for number in range(5):
        metrics = update(kind, folders[-1], folder / str(number), new_events(kind, number))
        assert metrics["learning"]["examples"] >= UPDATE
        folders.append(folder / str(number))
    return folders


def test_five_small_updates_keep_the_second_stage_and_the_recall(first_runs, tmp_path):
    later_events = LOGS["next_item"][FIRST_RUN + 5 * UPDATE :]

    def recall(folder):
        lists = load_run(folder).recommend(k=10, seen="include").to_pylist()
        listed = {(row["user_id"], row["item_id"]) for row in lists}
        return np.mean([(e["user_id"], e["item_id"]) in listed for e in later_events])

    def second_stage_weights(folder):
        arrays = load_host_arrays(folder / "weights")
        return {name: array for name, array in arrays.items() if name.startswith("weights")}

    first, *updates = chain_of_updates("next_item", first_runs("next_item"), tmp_path)
    assert second_stage_weights(first)
    for folder in updates:
        assert_trees_equal(second_stage_weights(folder), second_stage_weights(first))
    first_recall, *recalls = map(recall, (first, *updates))
    assert first_recall > 0.5 and min(recalls) > first_recall - 0.01


def test_five_small_updates_keep_the_calibration(first_runs, tmp_path):
    later_events = LOGS["timeline"][FIRST_RUN + 5 * UPDATE :]
    folders = chain_of_updates("timeline", first_runs("timeline"), tmp_path)
    first_mean, *means = (load_run(folder).score(later_events).mean() for folder in folders)
    assert first_mean == pytest.approx(np.mean([e["label"] for e in later_events]), rel=0.15)
    assert means == pytest.approx([first_mean] * 5, rel=0.05) and len(set(means)) == 5


def test_new_events_that_all_have_one_time_are_learned(first_runs, tmp_path):
    events = [e | {"timestamp": START + 600 * FIRST_RUN} for e in new_events("timeline")]
    metrics = update("timeline", first_runs("timeline"), tmp_path, events)
    assert metrics["learning"]["examples"] == UPDATE
    assert metrics["test"]["replay"]["rows"] == metrics["test"]["rows"] > 0


def test_new_events_with_too_few_clicks_to_split_are_refused(first_runs, tmp_path):
    events = [e | {"label": int(row == 0)} for row, e in enumerate(new_events("timeline"))]
    with pytest.raises(UserError, match="valid"):
        update("timeline", first_runs("timeline"), tmp_path, events)


@pytest.mark.parametrize("kind", LOGS)
def test_an_update_of_a_save_learns_what_the_model_had_only_observed(first_runs, kind, tmp_path):
    learned, observed, new = (new_events(kind, number) for number in range(3))
    learned = [e | {"item_id": "learned"} if row % 4 == 0 else e for row, e in enumerate(learned)]
    observed = [e | {"item_id": "seen"} if row % 4 == 0 else e for row, e in enumerate(observed)]
    model = load_run(first_runs(kind))
    model.observe(learned)
    model.learn()
    model.observe(observed)
    model.save(tmp_path / "saved")
    saved_store = model._saved.coder.known.store
    unlearned = len(model._saved.coder.known.unlearned_rows())

    before = stamps(tmp_path / "saved")
    metrics = update(kind, tmp_path / "saved", tmp_path / "update", new)
    assert stamps(tmp_path / "saved") == before
    assert unlearned >= UPDATE and metrics["learning"]["examples"] == unlearned + UPDATE
    assert metrics["parent"]["test"]["rows"] == metrics["test"]["rows"]
    coder = load_run(tmp_path / "update")._saved.coder
    assert len(coder.store.train_rows) == FIRST_RUN + 3 * UPDATE
    first_free = saved_store.first_free_code("item")
    codes = coder.vocabularies["item"].codes(["learned", "seen"])
    assert codes.tolist() == [first_free - 1, first_free]


def test_the_training_command_refuses_a_save_as_its_folder(first_runs, tmp_path):
    saved = tmp_path / "saved"
    load_run(first_runs("timeline")).save(saved)
    before = stamps(saved)
    output = run_command("bst_jax.main", f"--workdir={saved}", status=1)
    assert "no training can resume there" in output and "Traceback" not in output
    assert f"--config.train.init_from={saved}" in output and stamps(saved) == before


def test_a_sweep_tunes_the_rate_of_an_update(first_runs, tmp_path):
    log = write_csv(tmp_path / "log.csv", LOGS["timeline"][FIRST_RUN : FIRST_RUN + 5 * UPDATE])
    options = OPTIONS["timeline"] | {
        "base": "log.py:timeline",
        "data.path": str(log),
        "train.init_from": str(first_runs("timeline")),
        "train.num_epochs": 3,
        "tune.train.learning_rate": "x0.5,x2,x4",
        "seeds": "0",
    }
    experiment = load_experiment("seeds", options)
    (setting,) = settings = runner.run_shard(experiment, tmp_path / "sweep", Shard())
    write_results(experiment, settings, tmp_path / "sweep")
    assert all(trial.finished for trial in all_trials(settings)) and len(setting.trials) == 1

    trials = {own.values["train.learning_rate"]: own.trials[0] for own in setting.candidates}
    valid = {rate: trial.metrics()["valid"] for rate, trial in trials.items()}
    assert len({metrics["logloss"] for metrics in valid.values()}) == 3
    assert setting.tuned == {"train.learning_rate": max(valid, key=lambda rate: valid[rate]["auc"])}
