"""Whole runs on sampled requests, and on a share of the users."""

import numpy as np
import pyarrow.parquet as pq
import pytest

from bst_jax import load_config, load_dataset, load_run, train_and_evaluate
from bst_jax.evaluation.pairing import paired_runs
from bst_jax.runs.train import train_until
from tests.helpers import START, TIMELINE, TINY, scores_in, shared_data, write_csv

KEYS = {
    "data.negatives": "concurrent",
    "data.num_negatives": 3,
    "data.training_negatives": 1,
    "data.train_share": 0.5,
    "train.ranking_k": (),
    "train.num_epochs": 4,
    "train.learning_rate": 0.02,
    "train.replay": True,
}


def readers(rows=3000):
    """Returns clicks of users who each read one of four categories, whose items come and go."""
    rng = np.random.default_rng(0)
    events = []
    for number in range(rows):
        user = int(rng.integers(200))
        item = 4 * (number // 60 + int(rng.integers(6))) + user % 4
        event = {"user_id": f"u{user}", "item_id": f"i{item}", "category": f"c{item % 4}"}
        events.append(event | {"timestamp": START + 5 * number})
    return events


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return write_csv(tmp_path_factory.mktemp("log") / "clicks.csv", readers())


def config_of(log, overrides=None):
    keys = TINY | KEYS | {"data.path": str(log), "model.name": "din"}
    return load_config("log.py", keys | (overrides or {}))


@pytest.fixture(scope="module")
def run(log, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    return folder, train_and_evaluate(config_of(log), folder)


def test_only_the_history_tells_a_sampled_requests_click(run):
    _, metrics = run
    requests = metrics["test"]["requests"]
    assert requests["auc"] > 0.8
    assert requests["baselines"]["same_category"]["auc"] > 0.8
    assert requests["baselines"]["popular_items"]["auc"] == pytest.approx(0.5, abs=0.07)
    assert metrics["test"]["replay"]["requests"]["count"] == requests["count"]
    assert metrics["valid"]["calibration"] == pytest.approx(1, abs=0.25)


def test_another_share_and_model_can_be_compared_on_the_same_requests(run, log, tmp_path):
    folder, metrics = run
    keys = TIMELINE | KEYS | {"data.path": str(log), "data.train_share": 1.0}
    other = train_and_evaluate(load_config("log.py:timeline", keys), tmp_path)
    difference = paired_runs([[tmp_path]], [[folder]], "requests.auc")
    expected = other["test"]["requests"]["auc"] - metrics["test"]["requests"]["auc"]
    assert difference.mean == pytest.approx(expected, abs=1e-4)


def test_an_item_that_the_share_lacks_is_in_the_slice_of_new_items(tmp_path):
    events = readers()
    # Each of these items has few readers, so the share has only some of them.
    for number, event in enumerate(events[::3]):
        event["item_id"] = f"rare{number % 400}"
    config = config_of(write_csv(tmp_path / "clicks.csv", events), {"train.num_epochs": 1})
    metrics = train_and_evaluate(config, tmp_path / "run")

    dataset = load_dataset(config)
    trained_items = set(dataset.store.raw_ids("item", dataset.splits["train"].events).to_pylist())
    tested = pq.read_table(tmp_path / "run" / "predictions.parquet").to_pylist()
    known = [row for row in tested if row["label"] and row["item_id"] in trained_items]
    slices = metrics["test"]["requests"]["slices"]
    counts = {(one["by"], one["value"]): one["count"] for one in slices}
    assert counts["item", "known"] == len(known) > 0


def test_a_paused_run_resumes_to_the_same_scores(run, log, tmp_path):
    assert train_until(1, config_of(log), tmp_path, {}) == {}
    assert train_and_evaluate(config_of(log), tmp_path)["resumed_from_step"] > 0
    np.testing.assert_array_equal(scores_in(tmp_path), scores_in(run[0]))


@pytest.mark.filterwarnings("ignore:.*item ids are unknown")  # The test rows have newer items.
def test_the_loaded_model_gives_the_runs_scores_and_learns(run):
    folder, _ = run
    model = load_run(folder)
    tested = pq.read_table(folder / "predictions.parquet")
    rows = tested.select(["user_id", "item_id", "timestamp"]).to_pylist()
    rows = [row | {"category": f"c{int(row['item_id'][1:]) % 4}"} for row in rows]
    assert model.score(rows) == pytest.approx(tested["score"].to_numpy(), abs=1e-5)

    model.observe(readers(3200)[3000:])
    assert model.learn() == 200
    assert model.score(rows) != pytest.approx(tested["score"].to_numpy(), abs=1e-5)


def test_an_update_goes_on_from_a_run_on_a_share(run, tmp_path):
    log = write_csv(tmp_path / "clicks.csv", readers(3600))
    keys = {"train.init_from": str(run[0]), "data.train_share": 1.0}
    metrics = train_and_evaluate(config_of(log, keys), tmp_path / "update")
    assert metrics["test"]["requests"]["auc"] > 0.8


def test_globos_config_tests_on_the_eighth_day():
    path = shared_data("globo") / "events.parquet"
    config = load_config("globo.py", {"data.path": str(path), "data.train_share": 0.01})
    test = load_dataset(config).splits["test"]
    assert len(test) == 5 * 101_598  # The same rule, written in SQL, finds as many requests.
    assert np.ptp(test.store.times[test.events]) / 3.6e9 == pytest.approx(24, abs=0.01)
