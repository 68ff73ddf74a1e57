"""This command trains LightGBM on a config's splits, as a baseline for our models.

    python -m experiments.peers.boosted_trees --config=configs/movielens.py:timeline --path=ml-100k

The trees get our count features, and statistics of our histories (see features.py). A random search
on validation picks the settings and the number of trees. The test rows are then scored once for
each seed, and the results are printed as JSON.

On a log of requests, the objective is lambdarank and the AUC is that within a request. If the log
has display positions, the trees read them. To be served, every item is given the top position.
"""

import json
from typing import Any, NamedTuple

import lightgbm
import numpy as np
from absl import app, flags

from bst_jax import Dataset, load_config, load_dataset
from bst_jax.core.batch import DISPLAY_POSITION, FIRST_CODE
from bst_jax.data.batches.examples import Split
from bst_jax.evaluation.attention import PositionAttention
from bst_jax.evaluation.requests import Requests, Scores
from bst_jax.evaluation.row_metrics import auc, group_aucs
from experiments.peers.features import SMALL_VOCABULARY, feature_table

_CONFIG = flags.DEFINE_string("config", None, "A config with the timeline recipe.", required=True)
_PATH = flags.DEFINE_string("path", None, "The log.", required=True)
_BEHAVIOUR = flags.DEFINE_string("behaviour_path", "", "The second log, if there is one.")
_TRENDS = flags.DEFINE_bool("trends", True, "Whether the trees get the counts.")
_TRIALS = flags.DEFINE_integer("trials", 20, "The number of settings to try on validation.")
_SEEDS = flags.DEFINE_integer("seeds", 5, "Runs of the best setting that score test; may be 0.")

_MAX_TREES = 3000
_PATIENCE_TREES = 50


class SplitTable:
    """A `SplitTable` holds the feature columns and the labels of one split."""

    def __init__(self, dataset: Dataset, split: Split) -> None:
        self.columns, self.labels = feature_table(dataset, split)
        # This is the number of rows of each request, or None if the log has no requests.
        has_requests = dataset.store.schema.shows_lists
        self.request_sizes = np.diff(split.request_edges) if has_requests else None

    def matrix(self, names: list[str]) -> np.ndarray:
        """Returns these columns side by side."""
        return np.column_stack([self.columns[name] for name in names])

    def for_lightgbm(self, names: list[str]) -> dict[str, Any]:
        """Returns the arguments of a `lightgbm.Dataset` with these columns."""
        return {"data": self.matrix(names), "label": self.labels, "group": self.request_sizes}

    def auc(self, scores: np.ndarray) -> float:
        """Returns the mean AUC within a request, or that of all rows if there are no requests."""
        if self.request_sizes is None:
            return auc(self.labels, scores)
        requests = np.repeat(np.arange(len(self.request_sizes)), self.request_sizes)
        request_aucs, _ = group_aucs(self.labels, scores, requests)
        return float(np.nanmean(request_aucs))


class Trees(NamedTuple):
    """`Trees` are a trained LightGBM model, with the names of the columns that it reads."""

    booster: Any
    columns: list[str]

    def auc_on(self, table: SplitTable) -> float:
        """Returns the trees' AUC on a split."""
        return table.auc(self.booster.predict(table.matrix(self.columns)))


class Trial(NamedTuple):
    """A `Trial` is one draw of the random search."""

    valid_auc: float
    setting: dict[str, Any]
    trees: Trees


def random_setting(rng: np.random.Generator) -> dict[str, Any]:
    """Draws LightGBM's parameters, and our option `large_ids`."""

    def log_uniform(low: float, high: float) -> float:
        return float(np.exp(rng.uniform(np.log(low), np.log(high))))

    return {
        "learning_rate": log_uniform(0.02, 0.1),
        "num_leaves": round(log_uniform(15, 255)),
        "min_data_in_leaf": round(log_uniform(20, 1000)),
        "feature_fraction": rng.uniform(0.3, 1),
        "lambda_l2": log_uniform(0.1, 100),
        "cat_smooth": log_uniform(10, 300),
        "large_ids": bool(rng.integers(2)),  # whether ids with many values are columns too
    }


def train_trees(tables: dict[str, SplitTable], setting: dict[str, Any], seed: int) -> Trees:
    """Trains trees with one setting, and stops at their best validation AUC."""
    train = tables["train"]
    valid = tables["valid"]
    options = dict(setting)
    use_large_ids = options.pop("large_ids")
    names = []
    for name, column in train.columns.items():
        is_large_id = name.endswith(":id") and column.max() >= SMALL_VOCABULARY
        if use_large_ids or not is_large_id:
            names.append(name)
    id_columns = [index for index, name in enumerate(names) if name.endswith(":id")]

    options |= {
        "bagging_fraction": 0.8,
        "bagging_freq": 1,
        "verbosity": -1,
        "seed": seed,
        "objective": "binary" if train.request_sizes is None else "lambdarank",
        "metric": "None",  # Early stopping then goes by `feval` alone.
    }
    train_set = lightgbm.Dataset(**train.for_lightgbm(names), categorical_feature=id_columns)
    booster = lightgbm.train(
        options,
        train_set,
        _MAX_TREES,
        [train_set.create_valid(**valid.for_lightgbm(names))],
        feval=lambda scores, _: ("auc", valid.auc(scores), True),  # True: higher is better.
        callbacks=[lightgbm.early_stopping(_PATIENCE_TREES, verbose=False)],
    )
    return Trees(booster, names)


def served_metrics(dataset: Dataset, test: SplitTable, trees: Trees) -> dict[str, Any]:
    """Returns the test request AUC and the click lift of the order that a service would give.

    A service does not know the positions yet, so it scores every item as if it were at the top.
    """
    matrix = test.matrix(trees.columns)
    scores_as_logged = trees.booster.predict(matrix)
    matrix[:, trees.columns.index(DISPLAY_POSITION)] = FIRST_CODE
    scores = Scores(scores_as_logged, trees.booster.predict(matrix))

    histories = dataset.batcher.histories
    history_lengths = np.zeros(len(matrix), int)  # They only define slices, which are not printed.
    requests = Requests(dataset.splits["test"])
    all_metrics = requests.measure(
        scores, histories, PositionAttention.fit(histories), history_lengths
    )
    metrics = all_metrics["requests"]
    return {
        "auc": metrics["served"]["auc"],
        "click_lift": metrics.get("click_lift"),
        "interval": metrics["intervals"].get("click_lift"),
    }


def random_search(tables: dict[str, SplitTable]) -> Trial:
    """Tries `--trials` settings on the seed 0, and returns the best on validation."""
    rng = np.random.default_rng(0)
    trials = []
    for _ in range(_TRIALS.value):
        setting = random_setting(rng)
        trees = train_trees(tables, setting, seed=0)
        valid_auc = trees.auc_on(tables["valid"])
        trials.append(Trial(valid_auc, setting, trees))
        print(f"validation AUC {valid_auc:.4f}: {setting}", flush=True)
    return max(trials, key=lambda trial: trial.valid_auc)


def main(_: list[str]) -> None:
    """Searches for the best setting, and prints its test results for each seed."""
    overrides = {
        "data.path": _PATH.value,
        "data.item_trends": _TRENDS.value,
        "data.behaviour_path": _BEHAVIOUR.value,
    }
    dataset = load_dataset(load_config(_CONFIG.value, overrides))
    tables = {name: SplitTable(dataset, split) for name, split in dataset.splits.items()}
    best = random_search(tables)

    # The search has already trained the seed 0.
    models = [
        best.trees if seed == 0 else train_trees(tables, best.setting, seed)
        for seed in range(_SEEDS.value)
    ]
    results = {
        "trials": _TRIALS.value,
        "setting": best.setting,
        "valid": best.valid_auc,
        "test": [trees.auc_on(tables["test"]) for trees in models],
    }
    if dataset.store.schema.position_bias and dataset.store.schema.shows_lists:
        results["served"] = [served_metrics(dataset, tables["test"], trees) for trees in models]
    print(json.dumps(results))


if __name__ == "__main__":
    app.run(main)
