"""LightGBM on a config's splits, with our counts and with statistics of our histories.

python -m experiments.peers.boosted_trees --config=configs/movielens.py:timeline --path=ml-100k

On a log of requests it is lambdarank, and the AUC is that within a request. A random search on
validation picks the settings and the number of trees. Test is then scored once for each seed.
The trees read the display position, if the log has one, and are served with the top one for all.
"""

import json
from typing import Any

import lightgbm
import numpy as np
from absl import app, flags

from bst_jax import Dataset, load_config, load_dataset
from bst_jax.core.batch import DISPLAY_POSITION, FIRST_CODE
from bst_jax.data.batches.examples import Split
from bst_jax.evaluation.attention import Attention
from bst_jax.evaluation.requests import Requests, Scores
from bst_jax.evaluation.row_metrics import auc, group_aucs
from experiments.peers.features import FEW_CODES, feature_table

_CONFIG = flags.DEFINE_string("config", None, "A config with the timeline recipe.", required=True)
_PATH = flags.DEFINE_string("path", None, "The log.", required=True)
_BEHAVIOUR = flags.DEFINE_string("behaviour_path", "", "The second log, if there is one.")
_TRENDS = flags.DEFINE_bool("trends", True, "Whether the trees get the counts.")
_TRIALS = flags.DEFINE_integer("trials", 20, "Settings to try on validation.")
_SEEDS = flags.DEFINE_integer("seeds", 5, "Runs of the best setting that score test; may be 0.")


class Rows:
    def __init__(self, dataset: Dataset, split: Split) -> None:
        self.columns, self.labels = feature_table(dataset, split)
        self.sizes = np.diff(split.request_edges) if dataset.store.schema.shows_lists else None

    def for_lightgbm(self, names: list[str]) -> dict[str, Any]:
        data = np.column_stack([self.columns[name] for name in names])
        return {"data": data, "label": self.labels, "group": self.sizes}

    def auc(self, scores: np.ndarray) -> float:
        if self.sizes is None:
            return auc(self.labels, scores)
        requests = np.repeat(np.arange(len(self.sizes)), self.sizes)
        return float(np.nanmean(group_aucs(self.labels, scores, requests)[0]))


def drawn_setting(rng: np.random.Generator) -> dict[str, Any]:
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


def trained(tables: dict[str, Rows], setting: dict[str, Any], seed: int) -> tuple[Any, list[str]]:
    """The trees, stopped at their best validation AUC, and the columns that they read."""
    options = dict(setting)
    large_ids = options.pop("large_ids")
    names = [
        name
        for name, column in tables["train"].columns.items()
        if large_ids or not name.endswith(":id") or column.max() < FEW_CODES
    ]
    ids = [place for place, name in enumerate(names) if name.endswith(":id")]
    train, valid = (tables[split].for_lightgbm(names) for split in ("train", "valid"))
    options |= {"bagging_fraction": 0.8, "bagging_freq": 1, "verbosity": -1, "seed": seed}
    options["objective"] = "binary" if tables["train"].sizes is None else "lambdarank"
    training = lightgbm.Dataset(**train, categorical_feature=ids)
    trees = lightgbm.train(
        options | {"metric": "None"},
        training,
        3000,
        [training.create_valid(**valid)],
        feval=lambda scores, _: ("auc", tables["valid"].auc(scores), True),
        callbacks=[lightgbm.early_stopping(50, verbose=False)],
    )
    return trees, names


def auc_on(rows: Rows, trees: Any, names: list[str]) -> float:
    return rows.auc(trees.predict(rows.for_lightgbm(names)["data"]))


def as_served(dataset: Dataset, rows: Rows, trees: Any, names: list[str]) -> dict[str, Any]:
    """The test request AUC and the click lift of the order that a service would give."""
    data = rows.for_lightgbm(names)["data"]
    logged = trees.predict(data)
    data[:, names.index(DISPLAY_POSITION)] = FIRST_CODE
    scores = Scores(logged, trees.predict(data))
    histories = dataset.batcher.histories
    history_lengths = np.zeros(len(data), int)  # They only define slices, which are not printed.
    requests = Requests(dataset.splits["test"])
    found = requests.measure(scores, histories, Attention.of(histories), history_lengths)[
        "requests"
    ]
    return {
        "auc": found["served"]["auc"],
        "click_lift": found.get("click_lift"),
        "interval": found["intervals"].get("click_lift"),
    }


def main(_: list[str]) -> None:
    overrides = {"data.path": _PATH.value, "data.item_trends": _TRENDS.value}
    overrides["data.behaviour_path"] = _BEHAVIOUR.value
    dataset = load_dataset(load_config(_CONFIG.value, overrides))
    tables = {name: Rows(dataset, split) for name, split in dataset.splits.items()}
    rng, tried = np.random.default_rng(0), []
    for _trial in range(_TRIALS.value):
        model = trained(tables, setting := drawn_setting(rng), 0)
        tried.append((auc_on(tables["valid"], *model), setting, model))
        print(f"validation AUC {tried[-1][0]:.4f}: {setting}", flush=True)
    valid_auc, best, model = max(tried, key=lambda trial: trial[0])
    models = [trained(tables, best, seed) if seed else model for seed in range(_SEEDS.value)]
    tests = [auc_on(tables["test"], *own) for own in models]
    results = {"trials": len(tried), "setting": best, "valid": valid_auc, "test": tests}
    if dataset.store.schema.position_bias and dataset.store.schema.shows_lists:
        results["served"] = [as_served(dataset, tables["test"], *own) for own in models]
    print(json.dumps(results))


if __name__ == "__main__":
    app.run(main)
