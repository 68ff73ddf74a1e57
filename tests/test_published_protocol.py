"""Under the published protocol, validation events are history and nothing else."""

import csv
from collections import Counter

import numpy as np
import pytest

from bst_jax import UserError, load_config
from bst_jax.core.files import write_json
from bst_jax.runs.stored import StoredRun
from experiments.published_protocol.measuring import PublishedProtocol
from experiments.published_protocol.runs import given_runs
from tests.commands import run_command
from tests.helpers import START, TWO_STAGES, untrained_run, write_csv

OPTIONS = TWO_STAGES | {"data.split.by": "user", "model.candidates": 10, "model.era_dim": 0}
USERS = 60
LENGTH = 8  # Each user's last item is the test, and the one before it the validation.


def sequences(other_validation_items=False):
    rng = np.random.default_rng(0)
    items = np.array([rng.choice(40, LENGTH, replace=False) for _ in range(USERS)])
    if other_validation_items:  # Some of these occur nowhere else.
        items[:, -2] = rng.integers(50, size=USERS)
    return items


def given_run(folder, items, options=None):
    folder.mkdir(exist_ok=True)
    events = [
        {"user_id": f"u{user}", "item_id": f"i{item}", "timestamp": START + 60 * step}
        for user, own in enumerate(items)
        for step, item in enumerate(own)
    ]
    log = str(write_csv(folder / "log.csv", events))
    config = load_config("log.py:next_item", OPTIONS | {"data.path": log} | (options or {}))
    untrained_run(config, folder / "run")
    return folder / "run"


def measured(folder, items):
    run = given_run(folder, items)
    flags = (f"--workdir={folder}/published", "--config.train.num_epochs=1")
    run_command("experiments.published_protocol", *flags, run)
    return PublishedProtocol(StoredRun(run), folder / "published/auxiliary")


@pytest.fixture(scope="module")
def usual(tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    return folder, measured(folder, sequences())


def test_validation_events_change_no_count_and_no_weight(usual, tmp_path):
    folder, protocol = usual
    changed = measured(tmp_path, sequences(other_validation_items=True))
    np.testing.assert_equal(changed.second_stage.arrays(), protocol.second_stage.arrays())
    # They are history, so they do change what the network lists.
    _, network = protocol.measure_run(folder / "run")
    _, changed_network = changed.measure_run(tmp_path / "run")
    assert (network["ndcg@10"] != changed_network["ndcg@10"]).any()


def test_the_counts_hold_every_training_event_and_the_histories_validation_too(usual):
    folder, protocol = usual
    item_ids = StoredRun(folder / "run").store.item_ids
    counted = Counter(item_ids.take(protocol.known.items).to_pylist())
    assert counted == Counter(f"i{item}" for item in sequences()[:, :-2].ravel())
    assert protocol.baskets.earlier_events.tolist() == [LENGTH - 1] * USERS
    splits = StoredRun(folder / "published/auxiliary").store.schema.splits
    sizes = {name: split.events for name, split in splits.items()}
    assert sizes == {"train": USERS * (LENGTH - 3), "valid": USERS}


def test_the_table_has_the_model_the_network_and_the_best_rule(usual):
    folder, protocol = usual
    rows = list(csv.DictReader((folder / "published/results.csv").read_text().splitlines()))
    assert [row["seed"] for row in rows] == ["0", "mean", "0", "mean", ""]
    model, network = (one["recall@10"].mean() for one in protocol.measure_run(folder / "run"))
    best = max(rule["recall@10"].mean() for rule in protocol.measure_rules().values())
    recalls = [float(row["recall@10"]) for row in rows]
    assert recalls == pytest.approx([model, model, network, network, best])
    assert f"{best:.4f} ±" in (folder / "published/results.md").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data.split.by": "time"}, "not split by user"),
        ({"model.candidates": 0}, "with a second stage"),
        ({"data.max_history": 4}, "another data.max_history"),
    ],
)
def test_a_run_of_another_kind_is_refused(usual, tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        given_runs([usual[0] / "run", given_run(tmp_path, sequences(), options)])


def test_a_refitted_run_is_refused(tmp_path):
    run = given_run(tmp_path, sequences(), {"train.refit": True})
    write_json(run / "metrics.json", {"refit": {"steps": 1}})
    with pytest.raises(UserError, match=r"train\.refit=False"):
        given_runs([run])
