"""Several devices, and several hosts, against one."""

import json

import numpy as np
import pytest

from bst_jax import train_and_evaluate
from tests.helpers import TINY_SHOP, as_flags, finish, scores_in, shop_config, start

OPTIONS = {
    "model.dropout_rate": 0.0,
    "model.user_dim": 3,
    "train.max_steps": 20,
    "train.evals_per_epoch": 1,
    "train.large_table_rows": 20,
    "train.learning_rate": 0.01,
    "train.table_update": "touched",
}


def main(workdir, overrides, *arguments, devices):
    flags = as_flags(TINY_SHOP | OPTIONS | overrides)
    return start(
        "bst_jax.main", f"--workdir={workdir}", *flags, *arguments, JAX_NUM_CPU_DEVICES=str(devices)
    )


@pytest.mark.parametrize("table_update", ["touched", "dense"])
def test_four_devices_score_like_one(tmp_path, table_update):
    options = {"train.table_update": table_update}
    four = main(tmp_path / "four", options, devices=4)
    train_and_evaluate(shop_config(OPTIONS | options), tmp_path / "one")
    finish(four)
    metrics = json.loads((tmp_path / "four" / "metrics.json").read_text())
    assert (metrics["devices"], metrics["steps"], metrics["test"]["rows"]) == (4, 20, 90)
    np.testing.assert_allclose(scores_in(tmp_path / "four"), scores_in(tmp_path / "one"), atol=1e-4)


def test_a_batch_that_the_devices_do_not_divide_is_refused(tmp_path):
    assert "train.batch_size is 32, which 3 devices" in finish(
        main(tmp_path, {}, devices=3), status=1
    )
