"""The model that a run delivers has learned from the held-out rows, and the frozen one has not."""

import shutil

import numpy as np
import pytest

from bst_jax import UserError, load_config, load_run, train_and_evaluate
from bst_jax.config.experiments import load_experiment
from bst_jax.core.files import read_json
from bst_jax.sweeps.planning import plan
from bst_jax.training.checkpoints import load_arrays
from bst_jax.training.trainer import Trainer
from tests.helpers import (
    ADDITIONS,
    ROOT,
    START,
    TIMELINE,
    TINY,
    TWO_STAGES,
    assert_trees_equal,
    purchases,
    random_events,
    scores_in,
    stopped_after_rounds,
    write_csv,
)

pytestmark = pytest.mark.filterwarnings("ignore::bst_jax.InputWarning")
REFIT = {"train.refit": True, "train.learning_rate": 0.02, "train.batch_size": 8}
END = START + 60 * 400
# Two items and a category arrive with the held-out rows. One is always clicked, the other never.
LATE = random_events() + [
    {"user_id": f"u{n % 20}", "item_id": ("miss", "hit")[n % 2], "category": "new"}
    | {"timestamp": END + 60 * n, "label": n % 2}
    for n in range(90)
]
KINDS = {
    "bst": TINY | ADDITIONS | {"data.features.crosses": "user*category", "data.live_counts": False},
    "din": TINY | {"model.name": "din"},
    "timeline": TIMELINE,
}


def config_of(kind="bst", overrides=None):
    return load_config("log.py", KINDS[kind] | REFIT | (overrides or {}))


@pytest.fixture(scope="module")
def refitted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("refitted")
    train_and_evaluate(config_of(), folder, events=LATE)
    return folder


def test_only_a_users_own_log_is_refitted_by_default(tmp_path):
    names = [path.name for path in (ROOT / "configs").glob("*.py")]
    assert [name for name in names if load_config(name).train.refit] == ["log.py"]
    options = {"base": "log.py", "data.path": str(write_csv(tmp_path / "log.csv", LATE))}
    (setting,) = plan(load_experiment("seeds", options), tmp_path / "sweep")
    assert [trial.config.train.refit for trial in setting.trials] == [False] * len(setting.trials)


@pytest.mark.parametrize("kind", KINDS)
def test_the_delivered_model_knows_the_latest_items(kind, tmp_path):
    metrics = train_and_evaluate(config_of(kind), tmp_path, events=LATE)
    model = load_run(tmp_path)
    ranked = model.rank(["miss", "never seen", "hit"], user="u1", time=END + 10**4)
    assert ranked["item_id"].to_pylist()[0] == "hit" and len({*ranked["score"].to_pylist()}) == 3
    assert "new" in model._saved.coder.store.tables["category"]["value"].to_pylist()
    assert metrics["refit"]["trained_until"] == "2023-11-15 06:22:20"
    assert "the model that the replay ended with" in (tmp_path / "report.html").read_text()


def test_the_frozen_metrics_are_those_of_a_run_without_a_refit_which_can_add_it(refitted, tmp_path):
    stale = train_and_evaluate(config_of("bst", {"train.refit": False}), tmp_path, events=LATE)
    metrics = read_json(refitted / "metrics.json")
    for split in ("valid", "test"):
        assert "replay" not in stale[split]
        assert metrics[split] == stale[split] | {"replay": metrics[split]["replay"]}
    np.testing.assert_array_equal(scores_in(refitted), scores_in(tmp_path))
    assert len({*load_run(tmp_path).rank(["miss", "hit"], user="u1")["score"].to_pylist()}) == 1
    added = train_and_evaluate(config_of(), tmp_path, events=LATE)
    assert added["resumed_from_step"] == stale["steps"] and added["test"] == metrics["test"]
    assert_trees_equal(load_arrays(tmp_path / "weights"), load_arrays(refitted / "weights"))


def test_a_refit_keeps_the_batch_size_of_its_run(tmp_path):
    """Validation and test have 49 rows each, and each is one round."""
    options = {"train.batch_size": 256, "train.min_epoch_steps": 10, "train.learn_every": 86_400}
    config = config_of("din", options | {"data.outcome_delay": 0})
    metrics = train_and_evaluate(config, tmp_path, events=LATE)
    assert (metrics["batch_size"], metrics["learning"]["rounds"]) == (32, 2)
    assert (metrics["refit"]["examples"], metrics["refit"]["steps"]) == (98, 4)


def test_trends_count_the_held_out_rows(refitted):
    batcher = load_run(refitted)._saved.coder.batcher
    (trends,) = (own for own in batcher.fields.by_feature if hasattr(own, "events"))
    assert len(trends.events.times) == len(LATE)


def test_a_late_best_seller_is_recommended(tmp_path):
    events = purchases(visits=12)
    last = max(event["timestamp"] for event in events)
    hit = {"item_id": "hit", "category": "c0"}
    events += [hit | {"user_id": f"u{n % 40}", "timestamp": last + 60 * n} for n in range(200)]
    options = TWO_STAGES | REFIT | {"data.split.test_fraction": 0, "data.split.valid_fraction": 0.2}
    metrics = train_and_evaluate(load_config("log.py:next_item", options), tmp_path, events=events)
    assert "test" not in metrics and not (tmp_path / "predictions.parquet").exists()
    assert load_run(tmp_path).recommend(k=3)["item_id"].to_pylist().count("hit") >= 35


def test_a_refit_that_is_stopped_goes_on_exactly(refitted, tmp_path):
    with stopped_after_rounds(2):
        train_and_evaluate(config_of(), tmp_path, events=LATE)
    with pytest.raises(UserError, match="has not finished"):
        load_run(tmp_path)
    metrics = train_and_evaluate(config_of(), tmp_path, events=LATE)
    assert 0 < metrics["refit"]["resumed_from_step"] < metrics["refit"]["steps"]

    expected = read_json(refitted / "metrics.json")
    assert all(metrics[entry] == expected[entry] for entry in ("valid", "test", "learning"))
    for part in ("weights", "learner"):
        assert_trees_equal(load_arrays(tmp_path / part), load_arrays(refitted / part))


def test_a_longer_run_is_refitted_anew(tmp_path):
    def train(name, epochs):
        config = config_of("bst", {"train.num_epochs": epochs, "train.checkpoint_every_steps": 6})
        steps = train_and_evaluate(config, tmp_path / name, events=LATE)["steps"]
        replays = [path.name for path in (tmp_path / name).glob("checkpoints/replay-*")]
        assert replays == [f"replay-{steps}"]
        return load_arrays(tmp_path / name / "weights")

    train("longer", epochs=1)
    assert_trees_equal(train("longer", epochs=2), train("long", epochs=2))


def test_a_log_may_grow_while_its_run_trains(tmp_path, monkeypatch):
    log, train = write_csv(tmp_path / "log.csv", LATE), Trainer.train

    def growing(*arguments):
        write_csv(log, LATE + LATE[:3])
        return train(*arguments)

    monkeypatch.setattr(Trainer, "train", growing)
    train_and_evaluate(config_of("bst", {"data.path": str(log)}), tmp_path / "run")
    assert len(load_run(tmp_path / "run")._saved.coder.store.users) == len(LATE)


def test_a_run_in_its_logs_folder_is_no_part_of_the_log(tmp_path):
    write_csv(tmp_path / "log.csv", LATE)
    config = config_of("bst", {"data.path": str(tmp_path)})
    first, again = (train_and_evaluate(config, tmp_path / "run") for _ in range(2))
    assert first == again


def test_a_lost_store_is_restored_as_the_whole_one(refitted, tmp_path):
    copy = shutil.copytree(refitted, tmp_path / "run", ignore=shutil.ignore_patterns("store"))
    train_and_evaluate(config_of(), copy, events=LATE)
    np.testing.assert_array_equal(*(load_run(own).score(LATE[-9:]) for own in (copy, refitted)))
