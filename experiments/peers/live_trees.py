r"""This command measures lambdarank with live co-clicks and retraining, on a log of requests.

    python -m experiments.peers.live_trees --config=configs/log.py:timeline --path=LOG \
        --cpu_seconds=40

It is the peer of a model that keeps learning, and has that model's splits, rows and label delay. It
prints the request AUC of four models as JSON. Each adds to the one before:

    plain       frozen trees on the columns of boosted_trees.py
    co-clicks   frozen trees that also read co_clicks.py and tastes.py
    relative    frozen trees that also read how the best columns differ from their request's mean
    retrained   those trees, retrained during validation and test as often as a CPU budget allows

The number of leaves, the number of trees and the way of retraining are chosen on validation.
"""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from absl import app, flags

from bst_jax import Dataset, load_config, load_dataset
from bst_jax.evaluation.requests import Requests
from experiments.peers import request_tables
from experiments.peers.co_clicks import CoClicks
from experiments.peers.known_events import KnownEvents
from experiments.peers.retraining import Log, Replay, Retrainer, Way
from experiments.peers.tables import Table
from experiments.peers.tastes import Tastes
from experiments.peers.trees import Trees, train_trees

_CONFIG = flags.DEFINE_string("config", None, "A config with the timeline recipe.", required=True)
_PATH = flags.DEFINE_string("path", None, "The log.", required=True)
_BEHAVIOUR = flags.DEFINE_string("behaviour_path", "", "The second log, if there is one.")
_BUDGET = flags.DEFINE_float(
    "cpu_seconds", None, "The CPU time for all retrainings.", 0, required=True
)
_LEAVES = flags.DEFINE_list("leaves", "15,63", "The sizes of tree to try on validation.")
_SCORES = flags.DEFINE_string("scores", "", "A Parquet file to write the test scores to.")

# Waiting threads would spend CPU time.
SETTING = request_tables.SETTING | {"num_threads": 1}


class Frozen(NamedTuple):
    """`Frozen` trees were trained on the training rows alone."""

    trees: Trees
    setting: dict[str, Any]
    valid_auc: float
    cpu_seconds: float


class Peer:
    """A `Peer` holds a log's examples in time order, and records the results of trees on them."""

    def __init__(self, dataset: Dataset) -> None:
        store = dataset.store
        if not store.schema.shows_lists or dataset.data.split.by != "time":
            raise app.UsageError("This peer needs a log of requests that is split by time.")
        self.dataset = dataset
        self.rows = request_tables.rows_in_time_order(dataset)
        self.valid_start = len(store.train_rows)
        self.test_start = self.valid_start + len(store.valid_rows)
        self.results: dict[str, Any] = {"feature_cpu_seconds": {}}
        self.test_scores: dict[str, np.ndarray] = {}  # by model, in the order of the test split

    def build_log(self) -> tuple[Log, list[str]]:
        """Returns the examples with all their columns, and the names of the plain ones."""
        with self._timing("plain"):
            plain = request_tables.plain_table(self.dataset, self.rows)
        with self._timing("co-clicks"):
            events = KnownEvents(self.dataset)
            co_clicks = CoClicks(events, self.rows).columns()
        with self._timing("tastes"):
            tastes = Tastes(events).columns(self.rows)
        table = replace(plain, columns=plain.columns | co_clicks | tastes)
        times = self.dataset.store.times[self.rows]
        return Log(table, times, events.labels_known_at(self.rows)), list(plain.columns)

    def best_columns(self, table: Table) -> list[str]:
        """Returns the columns that a quick model gains the most from, the best first."""
        return request_tables.best_columns(table[: self.valid_start], SETTING)

    def train_frozen(self, name: str, table: Table, leaf_counts: list[int]) -> Frozen:
        """Trains trees of each size, and records and returns those that are best on validation."""
        valid = table[self.valid_start : self.test_start]
        trials = []
        for leaves in leaf_counts:
            setting = SETTING | {"num_leaves": leaves}
            start_time = time.process_time()
            trees = train_trees(table[: self.valid_start], valid, setting, seed=0)
            seconds = time.process_time() - start_time
            trials.append(Frozen(trees, setting, trees.auc_on(valid), seconds))
        best = max(trials, key=lambda trial: trial.valid_auc)
        self._record(
            name,
            best.trees.scores(table[self.test_start :]),
            valid=best.valid_auc,
            leaves=best.setting["num_leaves"],
            trees=best.trees.booster.num_trees(),
            cpu_seconds=best.cpu_seconds,
            best_columns=best.trees.columns_by_gain()[:10],
        )
        return best

    def retrain(self, log: Log, frozen: Frozen, budget: float) -> None:
        """Tries each way of retraining on validation, and records the replay of the best."""
        retrainer = Retrainer(log, self.valid_start, frozen.trees, frozen.setting)
        valid = log.table[self.valid_start : self.test_start]
        valid_share = len(valid) / (len(self.rows) - self.valid_start)

        def replay(way: Way, count: int, stop: int) -> Replay:
            return retrainer.replay(way, retrainer.evenly_spaced(count, stop), stop)

        ways = _ways(frozen, budget)
        valid_aucs = {}
        counts = {}
        for name, way in ways.items():
            # One retraining tells the price, and so how many of them validation's share buys.
            trial = replay(way, 1, self.test_start)
            valid_count = int(budget * valid_share / trial.cpu_seconds)
            if valid_count > 1:
                trial = replay(way, valid_count, self.test_start)
            valid_aucs[name] = valid.auc(trial.scores)
            counts[name] = max(round(budget * trial.retrainings / trial.cpu_seconds), 1)

        best = max(valid_aucs, key=valid_aucs.__getitem__)
        whole = replay(ways[best], counts[best], len(self.rows))
        self._record(
            "retrained",
            whole.scores[len(valid) :],
            valid=valid_aucs[best],
            way=best,
            retrainings=whole.retrainings,
            cpu_seconds=whole.cpu_seconds,
            budget=budget,
            valid_by_way=valid_aucs,
        )

    def scores_table(self) -> pa.Table:
        """Returns the test rows in the order of a run's predictions, with each model's scores."""
        store = self.dataset.store
        rows = store.test_rows
        columns = {
            "user_id": store.raw_ids("user", rows),
            "item_id": store.raw_ids("item", rows),
            "request_id": store.request_ids(rows),
            "label": store.labels[rows],
        }
        return pa.table(columns | self.test_scores)

    def _record(self, name: str, scores_in_time_order: np.ndarray, **facts: Any) -> None:
        """Measures a model's test scores as a run's are measured, and prints the result."""
        scores = scores_in_time_order[self.rows[self.test_start :].argsort()]
        self.test_scores[name] = scores
        metrics = Requests(self.dataset.splits["test"]).summary(scores)["requests"]
        self.results[name] = {"test": metrics["auc"]} | facts
        print(f"{name}: {self.results[name]}", flush=True)

    @contextmanager
    def _timing(self, features: str) -> Iterator[None]:
        start_time = time.process_time()
        yield
        self.results["feature_cpu_seconds"][features] = time.process_time() - start_time


def _ways(frozen: Frozen, budget: float) -> dict[str, Way]:
    """Returns the ways of retraining to try, by name."""
    small_steps = {"learning_rate": 0.02, "num_leaves": 15}
    ways = {
        "continued boosting, 20,000 rows": Way("latest", 20_000, 5, small_steps),
        "continued boosting, 100,000 rows": Way("latest", 100_000, 20, small_steps),
        "a correction of the frozen trees": Way("frozen", 50_000, 40, {"num_leaves": 15}),
        "anew, 150,000 rows": Way("nothing", 150_000, 150, {"num_leaves": 31}),
    }
    if frozen.cpu_seconds <= budget:
        ways["anew, all rows"] = Way("nothing", None, frozen.trees.booster.num_trees(), {})
    return ways


def main(_: list[str]) -> None:
    """Trains and measures the four models."""
    leaf_counts = [int(leaves) for leaves in _LEAVES.value]
    overrides = {"data.path": _PATH.value, "data.behaviour_path": _BEHAVIOUR.value}
    peer = Peer(load_dataset(load_config(_CONFIG.value, overrides)))
    log, plain_names = peer.build_log()

    plain = log.table.only(plain_names)
    peer.train_frozen("plain", plain.only(peer.best_columns(plain)), leaf_counts)
    table = log.table.only(peer.best_columns(log.table))
    peer.train_frozen("co-clicks", table, leaf_counts)
    table = request_tables.with_best_relative_columns(table)
    frozen = peer.train_frozen("relative", table, leaf_counts)
    peer.retrain(log._replace(table=table), frozen, _BUDGET.value)

    if _SCORES.value:
        pq.write_table(peer.scores_table(), _SCORES.value)
    print(json.dumps(peer.results))


if __name__ == "__main__":
    app.run(main)
