"""Several devices, and several hosts, against one."""

import socket
import sys

import jax
import numpy as np
import pytest

from bst_jax import UserError, load_run, train_and_evaluate
from bst_jax.core.files import read_json
from tests.commands import finish, start
from tests.helpers import (
    ADDITIONS,
    TINY_SHOP,
    as_flags,
    assert_trees_close,
    scores_in,
    shop_config,
    trainer_of,
)

OPTIONS = ADDITIONS | {
    "data.features.user": "gender",
    "data.features.item": "tags:multi",
    "data.features.context": "",
    "model.dropout_rate": 0.0,
    "model.user_dim": 3,
    "train.max_steps": 20,
    "train.evals_per_epoch": 1,
    "train.large_table_rows": 20,
    "train.learning_rate": 0.01,
    "train.clip_norm": 0.1,
}


def on_one_device(workdir, overrides):
    metrics = train_and_evaluate(shop_config(OPTIONS | overrides), workdir)
    return metrics, scores_in(workdir)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def on_two_hosts(workdir, overrides):
    flags = [f"--coordinator=127.0.0.1:{free_port()}", "--num_processes=2"]
    flags += [f"--workdir={workdir}", *as_flags(TINY_SHOP | OPTIONS | overrides)]
    return [start("bst_jax.main", *flags, f"--process_id={index}") for index in (0, 1)]


def test_four_devices_score_like_one_and_checkpoints_cross_over(tmp_path):
    touched = {"train.table_update": "touched"}
    on_one_device(tmp_path / "one_then_four", touched | {"train.max_steps": 10})
    four = start("tests.training.test_devices", tmp_path, JAX_NUM_CPU_DEVICES="4")
    _, expected = on_one_device(tmp_path / "one", touched)
    finish(four)
    assert on_one_device(tmp_path / "four_then_one", touched)[0]["resumed_from_step"] == 10
    metrics = read_json(tmp_path / "four" / "metrics.json")
    assert (metrics["devices"], metrics["steps"], metrics["test"]["rows"]) == (4, 20, 90)
    assert read_json(tmp_path / "one_then_four" / "metrics.json")["resumed_from_step"] == 10
    for name in ("four", "one_then_four", "four_then_one"):
        np.testing.assert_allclose(scores_in(tmp_path / name), expected, atol=1e-4)
    rescored = load_run(tmp_path / "four").score(tmp_path / "four" / "predictions.parquet")
    np.testing.assert_allclose(rescored, expected, atol=1e-4)


def test_two_hosts_score_like_one(tmp_path):
    hosts = on_two_hosts(tmp_path / "two", {})
    expected, scores = on_one_device(tmp_path / "one", {})
    assert ["Results:" in finish(host) for host in hosts] == [True, False]
    metrics = read_json(tmp_path / "two" / "metrics.json")
    assert (metrics["devices"], metrics["test"]["rows"]) == (2, 90)
    assert_trees_close(metrics["valid"], expected["valid"], atol=1e-3)
    np.testing.assert_allclose(scores_in(tmp_path / "two"), scores, atol=1e-4)


def test_two_hosts_refit_and_update_like_one(tmp_path):
    first = {"train.refit": True, "data.end": "2023-11-18"}
    update = {"train.refit": True, "train.init_from": str(tmp_path / "two/first")}
    for name, overrides in (("first", first), ("update", update)):
        hosts = on_two_hosts(tmp_path / "two" / name, overrides)
        expected, _ = on_one_device(tmp_path / "one" / name, overrides)
        for host in hosts:
            finish(host)
        one, two = (load_run(tmp_path / own / name) for own in ("one", "two"))
        rows = tmp_path / "one" / name / "predictions.parquet"
        np.testing.assert_allclose(two.score(rows), one.score(rows), atol=1e-4)
    earlier = read_json(tmp_path / "two/update/metrics.json")["parent"]["test"]
    assert_trees_close(earlier, expected["parent"]["test"], atol=1e-3)


def test_a_host_that_dies_ends_the_other(tmp_path):
    endless = {"train.max_steps": 0, "train.num_epochs": 10**6, "train.patience": 0}
    lead, other = on_two_hosts(tmp_path, endless)
    try:
        next(line for line in lead.stdout if "validation AUC" in line)
        other.kill()
        assert "lost another host" in finish(lead, status=1)
    finally:
        lead.kill(), other.kill(), other.communicate()


def on_four_devices(folder):
    touched = OPTIONS | {"train.table_update": "touched"}
    config = shop_config(touched)
    trainer = trainer_of(config)
    tables = trainer.initial_state().tables
    for name, rows in (
        ("item", -(-trainer.dataset.batcher.fields.table_rows("item") // 4)),
        ("category", 12),
    ):
        arrays = [array for array in jax.tree.leaves(tables[name]) if array.ndim > 1]
        assert [array.addressable_shards[0].data.shape[1] for array in arrays] == [rows] * 4
    train_and_evaluate(config, f"{folder}/four")
    train_and_evaluate(config, f"{folder}/one_then_four")
    train_and_evaluate(shop_config(touched | {"train.max_steps": 10}), f"{folder}/four_then_one")
    with pytest.raises(UserError, match=r"train.batch_size is 30, which 4 devices"):
        train_and_evaluate(shop_config({"train.batch_size": 30}), f"{folder}/odd")


if __name__ == "__main__":
    on_four_devices(sys.argv[1])
