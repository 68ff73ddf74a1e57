"""`configs/log.py` on simulated logs of 30,000 rows with a known answer."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bst_jax import load_config, train_and_evaluate
from tests.helpers import START

SHAPE = (600, 50)


def simulated_log(rule):
    rng = np.random.default_rng(0)
    item = rng.integers(0, 2000 if rule == "no labels" else 200, SHAPE)
    gap = np.exp(rng.uniform(2, 11, SHAPE)).astype(int)
    category = item % 8
    if rule == "same category":
        for now in range(1, SHAPE[1]):
            again = rng.random(SHAPE[0]) < 0.4
            category[again, now] = category[again, now - 1]
        item += category - item % 8
    labels = {
        "short gap": gap < 600,
        "same category": category == np.roll(category, 1, 1),
        "random labels": rng.random(SHAPE) < 0.4,
    }
    columns = {"user_id": np.indices(SHAPE)[0], "item_id": item, "category": category}
    columns |= {"timestamp": START + gap.cumsum(1)} | (
        {"label": labels[rule]} if rule in labels else {}
    )
    return pa.table({name: values.ravel() for name, values in columns.items()})


@pytest.mark.parametrize(
    ("recipe", "rule", "low", "high"),
    [
        ("", "short gap", 0.93, 1),
        ("", "same category", 0.93, 1),
        ("", "random labels", 0.465, 0.535),
        ("", "no labels", 0.465, 0.535),
        (":best", "same category", 0.93, 1),
        (":best", "random labels", 0.465, 0.535),
        (":best", "no labels", 0.465, 0.535),
    ],
)
def test_recipes_learn_a_rule_and_nothing_from_noise(tmp_path, recipe, rule, low, high):
    pq.write_table(simulated_log(rule), tmp_path / "log.parquet")
    quicker = {"data.max_history": 8, "train.num_epochs": 4}
    quicker |= {"train.refit": False, "train.ranking_k": ()}  # Neither moves the test AUC.
    path = {"data.path": str(tmp_path / "log.parquet")}
    config = load_config(f"configs/log.py{recipe}", path | quicker)
    assert low < train_and_evaluate(config, tmp_path / "run")["test"]["auc"] <= high
