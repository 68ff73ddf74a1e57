"""Each shortcut and each written-out gradient gives the values and gradients of its plain form."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bst_jax.model import BST, Block
from bst_jax.model.fast import timeline_attention
from bst_jax.model.fast.attention import (
    MATRIX_OPS,
    PLAIN_OPS,
    target_only_ops,
    tokens_sharing_history,
)
from bst_jax.model.fast.gradients import (
    fast_gradients,
    matmul,
    matmul_transposed,
    transposed_product,
)
from bst_jax.model.fast.softmax import totals
from bst_jax.model.interfaces import Tokens
from bst_jax.model.layers import append_ones
from bst_jax.model.timeline import attention
from tests.helpers import assert_trees_close


def random_arrays(*shapes, deviation=1.0):
    rng = np.random.default_rng(0)
    return [np.float32(deviation * rng.normal(size=shape)) for shape in shapes]


def value_and_gradients(function, *arguments):
    """Returns the function's value, and the gradients of a random weighted sum of that value."""

    def both(*arguments):
        with fast_gradients():
            value, pullback = jax.vjp(function, *arguments)
        (direction,) = random_arrays(value.shape)
        return value, pullback(direction)

    return jax.jit(both)(*arguments)


def assert_same(fast, plain, *arguments, atol=1e-5):
    actual = jax.tree.leaves(value_and_gradients(fast, *arguments))
    expected = jax.tree.leaves(value_and_gradients(plain, *arguments))
    for actual_leaf, expected_leaf in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_leaf, expected_leaf, rtol=1e-4, atol=atol)


@pytest.mark.parametrize("shares_history", [False, True])
@pytest.mark.parametrize("options", [{"qk_gain": 3.0}, {"qk_norm": True}, {"even": True}])
def test_the_targets_shortcuts_give_the_last_row_of_the_plain_block(options, shares_history):
    block = Block(width=6, num_heads=2, ffn_dim=5, **options)
    history_LD, target_BD = random_arrays((4, 6), (3, 6), deviation=0.3)
    mask_BT = np.tile([False, True, True, True, True], (3, 1))
    shapes = jax.eval_shape(block.init, jax.random.key(0), np.zeros((3, 5, 6), "f"), mask_BT)
    rng = np.random.default_rng(1)
    params = jax.tree.map(lambda leaf: np.float32(rng.normal(0, 0.5, leaf.shape)), shapes)

    def target_row(make_ops):
        def call(params, history_LD, target_BD):
            tokens = tokens_sharing_history(history_LD[None], target_BD, mask_BT, {})
            ops = make_ops(tokens if shares_history else Tokens(*tokens))
            output_BQD, attention_BHT = block.apply(params, tokens.values_BTD, mask_BT, False, ops)
            return jnp.hstack([output_BQD[:, -1], attention_BHT.reshape(3, -1)])

        return call

    fast = target_row(target_only_ops)
    plain = target_row(lambda tokens: PLAIN_OPS)
    assert_same(fast, plain, params, history_LD, target_BD)


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("bqd,dhe->bqhe", [(2, 5, 6), (6, 3, 4)]),
        ("btd,dhe->bthe", [(2, 5, 6), (6, 3, 4)]),
        ("bqhe,bthe->bhqt", [(2, 5, 3, 4), (2, 5, 3, 4)]),
        ("bqhe,bthe->bhqt", [(2, 5, 3, 4), (2, 5, 1, 4)]),  # All heads share their keys.
        ("bhqt,bthe->bqhe", [(2, 3, 5, 5), (2, 5, 3, 4)]),
        ("bhqt,bthe->bqhe", [(2, 3, 5, 5), (2, 5, 1, 4)]),
        ("bqhe,hed->bqd", [(2, 5, 3, 4), (3, 4, 6)]),
    ],
)
def test_the_products_on_plain_matrices_are_those_of_einsum(subscripts, shapes):
    fast = partial(MATRIX_OPS.einsum, subscripts)
    assert_same(fast, partial(jnp.einsum, subscripts), *random_arrays(*shapes))


@pytest.mark.parametrize("shares_history", [False, True])
def test_the_shipped_formula_takes_the_shortcuts(shares_history):
    """No keys or values are left for each row, and a shared history is not even repeated."""
    encoder = BST(num_heads=2)

    def features(history_LD, target_BD):
        tokens = tokens_sharing_history(history_LD[None], target_BD, np.ones((7, 5), bool), {})
        tokens = tokens if shares_history else Tokens(*tokens)
        params = jax.tree.map(jnp.ones_like, encoder.init(jax.random.key(0), tokens))
        return encoder.apply(params, tokens).features_BF

    program = jax.jit(features).lower(*random_arrays((4, 6), (7, 6))).as_text()
    assert "7x5x2x3xf32" not in program
    assert ("7x5x6xf32" in program) != shares_history


@pytest.mark.parametrize("large_left", [False, True])
def test_both_ways_of_the_transposed_product_agree_with_the_plain_one(large_left):
    left, right = random_arrays((2, 3, 4), (2, 3, 5))
    product = transposed_product(jnp.asarray(left), jnp.asarray(right), large_left)
    np.testing.assert_allclose(product, left.mT @ right, atol=1e-5)


def test_the_written_gradients_of_the_matrix_products_are_the_automatic_ones():
    assert_same(matmul, jnp.matmul, *random_arrays((2, 3, 4), (2, 4, 5)))
    assert_same(matmul_transposed, lambda x, y: x @ y.mT, *random_arrays((2, 3, 4), (2, 5, 4)))


def test_the_written_gradient_of_attention_is_the_automatic_one_past_the_cap_too():
    rng = np.random.default_rng(0)
    shapes = [(2, 3, 4, 5), (2, 3, 6, 5), (3, 3), (2, 3, 6, 2), (2, 2, 4, 6)]
    arguments = [np.float32(3 * rng.normal(size=shape)) for shape in shapes]
    visible = rng.random((2, 4, 6)) < 0.8

    def loss_and_gradients(weighted_sums):
        def loss(query, keys, biases, values, related):
            scoring = attention.Scoring(query, keys, biases, related, visible)
            with fast_gradients():
                sums = weighted_sums(scoring, append_ones(values))
            return (sums / (1 + sums[..., -1:])).sum()

        return jax.tree.leaves(jax.jit(jax.value_and_grad(loss, range(5)))(*arguments))

    query, keys, biases, _, related = arguments
    weights = attention.attention_weights(attention.Scoring(query, keys, biases, related, visible))
    assert weights.max() > 1e13
    written = loss_and_gradients(timeline_attention.weighted_sums)
    automatic = loss_and_gradients(attention.weighted_sums)
    for actual, expected in zip(written, automatic, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_the_written_gradient_of_the_softmaxs_total_is_the_automatic_one():
    rng = np.random.default_rng(0)
    queries = rng.normal(size=(5, 4))
    items = np.c_[rng.normal(size=(7, 3)), np.ones(7)]
    counts = rng.random(7)
    offsets = np.where(rng.random((5, 7)) < 0.7, rng.normal(size=(5, 7)), -np.inf)

    def plain_totals(queries, items, counts, offsets):
        return jnp.exp(queries @ items.T + offsets) @ counts

    def loss_and_gradients(function):
        def loss(*floats):
            return jnp.log(function(*floats, offsets)).sum()

        return jax.jit(jax.value_and_grad(loss, (0, 1, 2)))(queries, items, counts)

    assert_trees_close(loss_and_gradients(totals), loss_and_gradients(plain_totals))
