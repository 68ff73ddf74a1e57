"""A program's effort follows from its work alone, and changes nothing but the rounding."""

import jax
import numpy as np
import pytest

from bst_jax.training import compilation, programs
from bst_jax.training.devices import AXIS, first_copy
from bst_jax.training.programs import FULL, LOW, MEDIUM, Program
from tests.helpers import PLAIN, TIMELINE, assert_trees_close, shop_config, trainer_of


@pytest.fixture
def efforts(monkeypatch):
    """Lets programs choose as they do for users, and lists the effort of each compilation."""
    chosen = []
    compile_lowered = jax.stages.Lowered.compile

    def recording(lowered, options=None):
        by_level = {0: LOW, 1: MEDIUM, None: FULL}
        chosen.append(by_level[(options or {}).get("xla_backend_optimization_level")])
        return compile_lowered(lowered, options)

    if jax.default_backend() != "cpu":
        pytest.skip("Only a CPU's programs have several efforts.")
    monkeypatch.delenv("XLA_FLAGS", raising=False)
    monkeypatch.setattr(compilation, "_open_caches", [])
    monkeypatch.setattr(jax.stages.Lowered, "compile", recording)
    return chosen


def test_more_work_gets_more_effort_and_each_is_compiled_once(efforts):
    program = Program(jax.pmap(lambda x: jax.lax.psum(x * 2, AXIS), AXIS))
    small = np.ones((1, 10), np.float32)
    large = np.ones((1, 10**6), np.float32)
    program.start_compiling(jax.ShapeDtypeStruct(small.shape, small.dtype)).result()
    for array, calls in [(small, 1), (small, 3000), (large, 1000), (large, 1001), (large, 10**6)]:
        np.testing.assert_array_equal(program(array, expected_calls=calls), 2 * array)
    assert efforts == [LOW, MEDIUM, FULL]


def test_a_user_who_chooses_a_level_of_optimisation_gets_it(efforts, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_backend_optimization_level=3")
    assert Program(jax.jit(lambda x: x + 1))(np.float32(1)) == 2
    assert efforts == [FULL]


def test_the_number_of_epochs_does_not_change_the_effort(efforts):
    """A run that is given more epochs must go on with the code that it began with."""
    for epochs in (1, 10**9):
        keys = TIMELINE | PLAIN | {"train.num_epochs": epochs}
        trainer_of(shop_config(keys))._compile_training()
    assert efforts == [LOW, LOW]


def test_all_efforts_train_alike(efforts, monkeypatch):
    trainer = trainer_of(shop_config(TIMELINE | PLAIN | {"train.optimizer": "adagrad"}))
    results = {}
    for effort in (FULL, MEDIUM, LOW):
        state = trainer.initial_state()
        with monkeypatch.context() as patch:
            patch.setattr(programs._Lowering, "effort", lambda *_, effort=effort: effort)
            state, _ = trainer.train(state, trainer.inputs(range(3)))
        results[effort] = jax.tree.map(first_copy, state.params())
    assert efforts[-3:] == [FULL, MEDIUM, LOW]
    assert_trees_close(results[MEDIUM], results[FULL])
    assert_trees_close(results[LOW], results[FULL])
