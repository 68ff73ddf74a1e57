"""The retrained trees score each row before they learn it. These tests need the extra `bench`."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

pytest.importorskip("lightgbm")

from experiments.peers.retraining import Log, Retrainer, Way
from experiments.peers.tables import Table
from experiments.peers.trees import grow_trees
from tests.commands import finish, start
from tests.helpers import impressions

SETTING = {"large_ids": True, "min_data_in_leaf": 2, "num_threads": 1, "learning_rate": 0.5}
ROWS = 1200
START = 200
REQUESTS = np.arange(ROWS) // 4
VALUES = np.random.default_rng(0).random(ROWS).astype(np.float32)
# Users click each request's highest value in training, and its lowest from then on.
TASTES = np.where(np.arange(ROWS) < START, VALUES, -VALUES)
LABELS = (TASTES.reshape(-1, 4).max(1)[REQUESTS] == TASTES).astype(np.int8)
WAYS = [Way("nothing", None, 5, {}), Way("frozen", 100, 9, {}), Way("latest", 100, 3, {})]


def replayed(labels, way, retrain_at):
    table = Table({"value": VALUES}, labels, REQUESTS)
    log = Log(table, times=10 * REQUESTS, known_at=10 * REQUESTS + 20)
    frozen = grow_trees(table[:START], SETTING, 2)
    return Retrainer(log, START, frozen, SETTING).replay(way, retrain_at, ROWS).scores


@pytest.mark.parametrize("way", WAYS)
def test_retraining_follows_a_change_of_taste(way):
    last_rows = Table({}, LABELS, REQUESTS)[-200:]
    assert last_rows.auc(replayed(LABELS, way, [])[-200:]) < 0.3
    assert last_rows.auc(replayed(LABELS, way, [400, 600, 800, 1000])[-200:]) > 0.7


@pytest.mark.parametrize("way", WAYS)
def test_a_label_moves_no_score_until_a_retraining_knows_it(way):
    def first_moved_row(request):
        labels = np.where(request == REQUESTS, 1 - LABELS, LABELS)
        moved = replayed(labels, way, [400, 440]) != replayed(LABELS, way, [400, 440])
        return START + np.flatnonzero(moved)[0]

    # The row 400 starts the request 100, whose time is just that at which 98 becomes known.
    assert 400 <= first_moved_row(97) < 440
    assert first_moved_row(98) >= 440


def test_the_command_takes_a_budget_and_writes_the_scores_that_it_measured(tmp_path):
    for name, rows in zip(("shown", "viewed"), impressions(requests=600), strict=True):
        pq.write_table(pa.Table.from_pylist(rows), tmp_path / f"{name}.parquet")
    process = start(
        "experiments.peers.live_trees",
        "--config=configs/log.py:timeline",
        f"--path={tmp_path}/shown.parquet",
        f"--behaviour_path={tmp_path}/viewed.parquet",
        "--cpu_seconds=0.1",
        f"--scores={tmp_path}/scores.parquet",
        "--leaves=4",
    )
    results = json.loads(finish(process).splitlines()[-1])
    assert results["retrained"]["budget"] == 0.1

    scores = pq.read_table(tmp_path / "scores.parquet")
    _, requests = np.unique(scores["request_id"].to_numpy(), return_inverse=True)
    table = Table({}, scores["label"].to_numpy(), requests)
    for model in ("plain", "co-clicks", "relative", "retrained"):
        assert table.auc(scores[model].to_numpy()) == pytest.approx(results[model]["test"])
        assert results[model]["test"] > 0.6
