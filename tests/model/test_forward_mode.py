"""`jax.jvp` works on the public modules, and agrees with the gradient that training takes."""

import jax
import numpy as np
import optax
import pytest

from bst_jax import build_model, load_config, load_dataset
from bst_jax import model as modules
from tests.helpers import NEXT_ITEM, TIMELINE, TINY, purchases

RNGS = {"dropout": jax.random.key(0)}
VALUES_BTD = np.random.default_rng(0).normal(size=(3, 5, 4)).astype(np.float32)
MASK_BT = np.arange(5) >= np.array([[0], [2], [4]])
TOKENS = modules.Tokens(VALUES_BTD, MASK_BT)

# Each module, with the arguments of its call.
CALLS = {
    "BST": (modules.BST(num_blocks=2, num_heads=2, dropout_rate=0.1), TOKENS, True),
    "Block": (modules.Block(4, 2, 3), VALUES_BTD, MASK_BT),
    "SelfAttention": (modules.SelfAttention(4, 2), VALUES_BTD, MASK_BT),
    "DIN": (modules.DIN(), TOKENS),
    "GRU": (modules.GRU(), TOKENS),
    "DIEN": (modules.DIEN(), TOKENS),
    "ClickHead": (modules.ClickHead((3,)), VALUES_BTD[:, 0]),
    "MLP": (modules.MLP((3,)), VALUES_BTD),
}


def random_like(shapes, seed):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda leaf: np.float32(rng.normal(0, 0.2, leaf.shape)), shapes)


def assert_modes_agree(forward_loss, reverse_loss, shapes):
    """Checks that one loss's `jvp` in a random direction is the slope of the other's gradient."""

    @jax.jit
    def slopes(params, direction):
        _, forward = jax.jvp(forward_loss, (params,), (direction,))
        return forward, optax.tree.vdot(jax.grad(reverse_loss)(params), direction)

    forward, reverse = slopes(random_like(shapes, 0), random_like(shapes, 1))
    assert abs(forward) > 1e-4
    assert float(forward) == pytest.approx(float(reverse), rel=2e-3)


@pytest.mark.parametrize("name", CALLS)
def test_a_module_has_both_modes(name):
    module, *arguments = CALLS[name]

    def loss(variables):
        output = jax.tree.leaves(module.apply(variables, *arguments, rngs=RNGS))[0]
        return (output**2).sum()

    shapes = jax.eval_shape(lambda: module.init(jax.random.key(0), *arguments))
    assert_modes_agree(loss, loss, shapes)


@pytest.mark.parametrize(
    ("recipe", "sizes"), [("best", TINY), ("timeline", TIMELINE), ("next_item", NEXT_ITEM)]
)
def test_a_whole_model_has_forward_mode_and_training_takes_the_same_gradient(recipe, sizes):
    config = load_config(f"log.py:{recipe}", sizes)
    dataset = load_dataset(config, events=purchases())
    model = build_model(config, dataset)
    batch, _ = dataset.stream.batches(0, 1)

    def model_loss(params):
        return (model.apply({"params": params}, batch).logits["label"] ** 2).mean()

    def training_loss(params):
        """Calls the network as the training step does, with its written-out gradients."""
        ids = model.tables.ids(batch)
        rows = {name: table[ids[name]] for name, table in params["tables"].items()}
        outputs = model.network().apply({"params": params["network"]}, rows, batch)
        return (outputs.logits["label"] ** 2).mean()

    shapes = jax.eval_shape(model.initial_params, jax.random.key(0), batch)
    assert "custom_vjp" in str(jax.make_jaxpr(training_loss)(shapes))
    assert_modes_agree(model_loss, training_loss, shapes)
