"""What an accelerator would run, tried on the CPU."""

import os
import signal
import socket
from unittest.mock import MagicMock

import jax
import numpy as np
import pytest

from bst_jax import build_model, load_config, load_dataset, train_and_evaluate
from bst_jax.model.fast.gradients import fast_gradients
from bst_jax.model.fast.softmax import totals
from bst_jax.model.fast.timeline_attention import weighted_sums
from bst_jax.model.precision import with_matmul_precision
from bst_jax.model.timeline.attention import Scoring
from bst_jax.runs.building import build_trainer
from bst_jax.training import compilation, hosts, tables
from bst_jax.training.devices import AXIS
from experiments.h100.program import Program
from tests.commands import finish, start
from tests.helpers import NEXT_ITEM, PLAIN, TIMELINE, purchases, scores_in, shop_config, trainer_of


def test_an_accelerators_sorting_search_trains_alike(tmp_path, monkeypatch):
    touched = {"train.table_update": "touched", "train.large_table_rows": 20}
    config = shop_config(PLAIN | touched | {"train.steps_per_dispatch": 4})
    train_and_evaluate(config, tmp_path / "cpu")
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(compilation, "_open_caches", [])
    train_and_evaluate(config, tmp_path / "gpu")
    np.testing.assert_allclose(scores_in(tmp_path / "gpu"), scores_in(tmp_path / "cpu"), atol=1e-6)


@pytest.mark.parametrize(
    ("key", "train", "precision"),
    [("", False, "HIGHEST"), ("tensorfloat32", True, "HIGH"), ("tensorfloat32", False, "HIGHEST")],
)
def test_scoring_asks_for_full_precision_and_training_for_the_configs(key, train, precision):
    config = shop_config(PLAIN | {"model.matmul_precision": key})
    dataset = load_dataset(config)
    model, (batch, _) = build_model(config, dataset), next(dataset.batches())
    params = jax.eval_shape(model.init, jax.random.key(0), batch)
    apply = jax.jit(lambda p: model.apply(p, batch, train, rngs={"dropout": jax.random.key(0)}))
    products = [line for line in apply.lower(params).as_text().split("\n") if "dot_general" in line]
    assert products and all(f"[{precision}, {precision}]" in line for line in products)


@pytest.mark.parametrize(("recipe", "sizes"), [("timeline", TIMELINE), ("next_item", NEXT_ITEM)])
def test_every_product_of_a_training_step_has_the_stated_precision(recipe, sizes):
    config = load_config(f"log.py:{recipe}", sizes | {"model.matmul_precision": "tensorfloat32"})
    trainer = build_trainer(config, load_dataset(config, events=purchases()))
    batch, supervision = trainer.dataset.stream.batches(0, 1)
    step = jax.make_jaxpr(trainer.steps.train, axis_env=[(AXIS, 1)])
    program = str(step(trainer.state_shapes, batch, supervision, np.uint32(0)))
    stated = program.count("precision=(Precision.HIGH, Precision.HIGH)")
    assert stated == program.count("dot_general[") > 20


def test_written_out_gradients_keep_the_precision_of_their_call():
    floats = [np.ones(shape, np.float32) for shape in [(1, 2, 3, 3)] * 4 + [(3, 2)]]

    @jax.jit  # Its rules are then traced after the call has returned, the forward one too.
    def loss(query, keys, related, values, biases):
        with with_matmul_precision("tensorfloat32"), fast_gradients():
            scoring = Scoring(query, keys, biases, related, related[:, 0] > 0)
            sums = weighted_sums(scoring, values)[0, 0]
            return totals(sums, sums, sums[0], np.zeros((3, 3), np.float32)).sum()

    program = jax.jit(jax.value_and_grad(loss, range(5))).lower(*floats).as_text()
    products = [line for line in program.split("\n") if "dot_general" in line]
    assert len(products) == 12 and all("[HIGH, HIGH]" in line for line in products)


@pytest.mark.parametrize(
    ("keys", "touched"),
    [
        ({}, {"item"}),
        ({"train.table_update": "dense"}, set()),
        ({"train.optimizer": "adafactor"}, set()),  # which cannot update single rows
    ],
)
def test_a_step_writes_no_large_table_whole_unless_it_has_to(monkeypatch, keys, touched):
    monkeypatch.setattr(tables, "MAX_DENSE_SIZE", 500)
    monkeypatch.setattr(compilation, "_open_caches", [])
    trainer = trainer_of(shop_config(PLAIN | keys | {"train.large_table_rows": 100}))
    assert trainer.steps.touched_tables == touched
    program = Program(trainer._compile_training())
    assert bool(program.writing_whole({trainer.state_shapes.tables["item"].value.size})) != (
        bool(touched)
    )


def test_the_compile_check_counts_products_and_exchanges():
    def step(left, right):
        return jax.lax.all_gather(left @ right, AXIS)

    arguments = np.ones((1, 3, 5), np.float32), np.ones((1, 5, 7), np.float32)
    program = Program(jax.pmap(step, AXIS).lower(*arguments).compile())
    assert program.product_flops() == 2 * 3 * 5 * 7
    text = """ENTRY %main (x: f32[4]) -> f32[32] {
      %x = f32[4]{0} parameter(0)
      %g = (f32[4]{0}, f32[32]{0}) all-gather-start(%x), dimensions={0}
      %d = f32[32]{0} all-gather-done(%g)
      ROOT %r = f32[2,2]{1,0} reduce-scatter(%d), to_apply=%add\n}"""
    compiled = MagicMock(as_text=lambda: text)
    assert Program(compiled).exchanges() == [128, 128]


def test_the_steps_that_compile_ahead_are_those_that_run(monkeypatch, caplog):
    monkeypatch.setattr(compilation, "_open_caches", [])
    trainer = trainer_of(shop_config(PLAIN))
    state, params = trainer.start()
    with jax.log_compiles():
        trainer.score(params, trainer.dataset.splits["valid"])
        trainer.train(state, trainer.inputs(range(16)))
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(1)
    assert "Compiling" in caplog.text


def test_deterministic_sums_keep_the_users_other_flags(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--mine")
    hosts.make_deterministic()
    assert os.environ["XLA_FLAGS"] == "--mine --xla_gpu_exclude_nondeterministic_ops=true"


def test_a_host_that_waits_for_the_others_stops_when_it_is_told_to(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as coordinator:
        coordinator.settimeout(300)
        flags = [f"--coordinator=127.0.0.1:{coordinator.getsockname()[1]}", "--num_processes=2"]
        host = start("bst_jax.main", *flags, "--process_id=1", f"--workdir={tmp_path}")
        with coordinator.accept()[0]:
            host.terminate()
            finish(host, status=-signal.SIGTERM)
