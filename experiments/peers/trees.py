"""This module trains LightGBM on a `Table`: by lambdarank, or by log loss without requests."""

from collections.abc import Callable
from typing import Any, NamedTuple

import lightgbm
import numpy as np

from experiments.peers.features import SMALL_VOCABULARY
from experiments.peers.tables import Table

_MAX_TREES = 3000
_PATIENCE_TREES = 50


class Trees(NamedTuple):
    """`Trees` are a trained LightGBM model, with the names of the columns that it reads."""

    booster: Any
    columns: list[str]

    def scores(self, table: Table) -> np.ndarray:
        """Returns the score of each of the table's rows."""
        return self.booster.predict(table.matrix(self.columns))

    def auc_on(self, table: Table) -> float:
        """Returns the trees' AUC on a table."""
        return table.auc(self.scores(table))

    def columns_by_gain(self) -> list[str]:
        """Returns the columns, starting with the one whose splits lowered the loss the most."""
        gains = self.booster.feature_importance("gain")
        return [self.columns[index] for index in np.argsort(-gains, kind="stable")]


def train_trees(
    train: Table,
    valid: Table,
    setting: dict[str, Any],
    seed: int,
    validate: Callable[[np.ndarray], float] | None = None,
) -> Trees:
    """Trains trees with one setting, and stops at their best validation AUC.

    After each tree, `validate` turns the validation scores into that AUC. It is `valid.auc` by
    default.
    """
    auc = validate or valid.auc
    names, options, train_set = _prepare(train, setting | {"seed": seed})
    booster = lightgbm.train(
        options,
        train_set,
        _MAX_TREES,
        [train_set.create_valid(**_dataset_arguments(valid, names))],
        feval=lambda scores, _: ("auc", auc(scores), True),  # True: higher is better.
        callbacks=[lightgbm.early_stopping(_PATIENCE_TREES, verbose=False)],
    )
    return Trees(booster, names)


def grow_trees(
    train: Table, setting: dict[str, Any], count: int, base_scores: np.ndarray | None = None
) -> Trees:
    """Trains a given number of trees. With `base_scores`, they learn what to add to those."""
    names, options, train_set = _prepare(train, setting)
    train_set.set_init_score(base_scores)
    return Trees(lightgbm.train(options, train_set, count), names)


def _prepare(train: Table, setting: dict[str, Any]) -> tuple[list[str], dict[str, Any], Any]:
    """Returns the columns to read, LightGBM's parameters, and its training set.

    A setting holds such parameters, and `large_ids`: whether ids with many values are columns too.
    """
    options = {
        "bagging_fraction": 0.8,
        "bagging_freq": 1,
        "verbosity": -1,
        "objective": "binary" if train.requests is None else "lambdarank",
        "metric": "None",  # Early stopping then goes by `feval` alone.
    } | setting
    use_large_ids = options.pop("large_ids")
    names = []
    for name, column in train.columns.items():
        is_large_id = name.endswith(":id") and column.max() >= SMALL_VOCABULARY
        if use_large_ids or not is_large_id:
            names.append(name)
    ids = [index for index, name in enumerate(names) if name.endswith(":id")]
    train_set = lightgbm.Dataset(**_dataset_arguments(train, names), categorical_feature=ids)
    return names, options, train_set


def _dataset_arguments(table: Table, names: list[str]) -> dict[str, Any]:
    """Returns the arguments of a `lightgbm.Dataset` with these columns."""
    sizes = None if table.requests is None else np.unique(table.requests, return_counts=True)[1]
    return {"data": table.matrix(names), "label": table.labels, "group": sizes}
