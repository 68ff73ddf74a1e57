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

import numpy as np
from absl import app, flags

from bst_jax import Dataset, load_config, load_dataset
from bst_jax.core.batch import DISPLAY_POSITION, FIRST_CODE
from bst_jax.evaluation.attention import PositionAttention
from bst_jax.evaluation.requests import Requests, Scores
from experiments.peers.tables import Table
from experiments.peers.trees import Trees, train_trees

_CONFIG = flags.DEFINE_string("config", None, "A config with the timeline recipe.", required=True)
_PATH = flags.DEFINE_string("path", None, "The log.", required=True)
_BEHAVIOUR = flags.DEFINE_string("behaviour_path", "", "The second log, if there is one.")
_TRENDS = flags.DEFINE_bool("trends", True, "Whether the trees get the counts.")
_TRIALS = flags.DEFINE_integer("trials", 20, "The number of settings to try on validation.")
_SEEDS = flags.DEFINE_integer("seeds", 5, "Runs of the best setting that score test; may be 0.")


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


def served_metrics(dataset: Dataset, test: Table, trees: Trees) -> dict[str, Any]:
    """Returns the test request AUC and the click lift of the order that a service would give.

    A service does not know the positions yet, so it scores every item as if it were at the top.
    """
    matrix = test.matrix(trees.columns)
    scores_as_logged = trees.booster.predict(matrix)
    matrix[:, trees.columns.index(DISPLAY_POSITION)] = FIRST_CODE
    scores = Scores(scores_as_logged, trees.booster.predict(matrix))

    histories = dataset.batcher.histories
    requests = Requests(dataset.splits["test"])
    attention = PositionAttention.fit(histories)
    metrics = requests.compare(requests.measured(scores), {}, histories, attention)
    return {
        "auc": metrics["served"]["auc"],
        "click_lift": metrics.get("click_lift"),
        "interval": metrics["intervals"].get("click_lift"),
    }


def random_search(tables: dict[str, Table]) -> Trial:
    """Tries `--trials` settings on the seed 0, and returns the best on validation."""
    rng = np.random.default_rng(0)
    trials = []
    for _ in range(_TRIALS.value):
        setting = random_setting(rng)
        trees = train_trees(tables["train"], tables["valid"], setting, seed=0)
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
    tables = {name: Table.of(dataset, split) for name, split in dataset.splits.items()}
    best = random_search(tables)

    # The search has already trained the seed 0.
    models = [
        train_trees(tables["train"], tables["valid"], best.setting, seed) if seed else best.trees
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
