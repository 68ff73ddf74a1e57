"""This module builds the tables that lambdarank reads on a log of requests, and holds its setting.

The *plain* columns are those of features.py. The *live* ones add co_clicks.py and tastes.py.
"""

import numpy as np

from bst_jax import Dataset
from bst_jax.data.batches.batcher import Examples
from bst_jax.data.store.indexes import changes
from experiments.peers.features import feature_columns
from experiments.peers.tables import Table
from experiments.peers.trees import grow_trees

SETTING = {
    "learning_rate": 0.07,
    "min_data_in_leaf": 200,
    "feature_fraction": 0.3,
    "bagging_fraction": 1.0,
    "lambda_l2": 10,
    "cat_smooth": 100,
    "seed": 0,
    "large_ids": True,
    # These three make training cheaper.
    "max_bin": 63,
    "bin_construct_sample_cnt": 30_000,
    "force_col_wise": True,
}
# A quick model on the latest training rows ranks the columns, and only the best are kept.
_SCREENING_ROWS = 250_000
_SCREENING_TREES = 100
_KEPT_COLUMNS = 80
_RELATIVE_COLUMNS = 35


def rows_in_time_order(dataset: Dataset) -> np.ndarray:
    """Returns the store's rows of all examples: those of training, of validation and of test."""
    store = dataset.store
    rows = np.r_[store.train_rows, store.valid_rows, store.test_rows]
    return rows[store.times[rows].argsort(kind="stable")]


def plain_table(dataset: Dataset, rows: np.ndarray) -> Table:
    """Returns these rows of the store with their plain columns."""
    store = dataset.store
    labels = store.labels[rows]
    columns = feature_columns(dataset, Examples(rows, rows, labels))
    # With these as columns, the trees learn the training period's users and items by heart.
    del columns["user:id"], columns["item:id"]
    assert store.request_keys is not None
    requests = changes(store.users[rows], store.times[rows], store.request_keys[rows]).cumsum()
    return Table(columns, labels, requests)


def best_columns(train: Table, setting: dict) -> list[str]:
    """Returns the columns that a quick model gains the most from, the best first."""
    start = train.request_start(max(len(train) - _SCREENING_ROWS, 0))
    trees = grow_trees(train[start:], setting | {"learning_rate": 0.15}, _SCREENING_TREES)
    return trees.columns_by_gain()[:_KEPT_COLUMNS]


def with_best_relative_columns(table: Table) -> Table:
    """Adds the relative form of the first ordered columns, to a table that has its best first."""
    ordered_names = [name for name in table.columns if not name.endswith(":id")]
    return table.with_relative_columns(ordered_names[:_RELATIVE_COLUMNS])
