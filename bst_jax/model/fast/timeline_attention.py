"""This module has the written-out gradient of the timeline model's attention.

timeline/attention.py has the formula, and explains the letters of the shapes. The automatic
gradient passes over the large [W, H, Q, P] array of scores once for each bias. This one gets all
the biases' gradients from two matrix products.
"""

import math

import jax
import jax.numpy as jnp

from bst_jax.model.fast.gradients import transposed_product, uses_fast_gradients, with_gradient
from bst_jax.model.layers import append_ones
from bst_jax.model.timeline import attention
from bst_jax.model.timeline.attention import MAX_SCORE, Scoring


def weighted_sums(scoring: Scoring, values_WHPE: jax.Array) -> jax.Array:
    """Returns `attention.weighted_sums`, with the written-out gradient inside `fast_gradients`."""
    if not uses_fast_gradients():
        return attention.weighted_sums(scoring, values_WHPE)
    return with_gradient(_forward, _backward, scoring, values_WHPE)


def _forward(scoring: Scoring, values_WHPE: jax.Array) -> tuple[jax.Array, tuple]:
    weights_WHQP = attention.attention_weights(scoring)
    return weights_WHQP @ values_WHPE, (scoring, values_WHPE, weights_WHQP)


def _backward(residuals: tuple, sums_grad_WHQE: jax.Array) -> tuple[Scoring, jax.Array]:
    scoring, values_WHPE, weights_WHQP = residuals

    # A weight is exp(score), which is its own derivative. A score at the cap has no gradient.
    is_capped_WHQP = weights_WHQP >= 0.99 * math.exp(MAX_SCORE)
    weights_grad_WHQP = sums_grad_WHQE @ values_WHPE.mT
    scores_grad_WHQP = jnp.where(is_capped_WHQP, 0, weights_grad_WHQP * weights_WHQP)

    # With a column of ones in the query, the keys' product also sums the constant bias's gradient.
    query_with_ones = append_ones(scoring.query_WHQE)
    keys_and_constant_grad = transposed_product(scores_grad_WHQP, query_with_ones, large_left=True)
    keys_grad_WHPE = keys_and_constant_grad[..., :-1]
    constant_grad_H = keys_and_constant_grad[..., -1].sum((0, 2))

    related_WKN = jax.lax.collapse(scoring.related_WKQP, 2)  # N = Q·P
    factors_grad_WKH = related_WKN @ jax.lax.collapse(scores_grad_WHQP, 2).mT
    biases_grad_KH = jnp.concatenate([constant_grad_H[None], factors_grad_WKH.sum(0)])

    # The relations usually come from the data alone, and XLA then drops their gradient.
    related_grad_WKQP = jnp.einsum("kh,whqp->wkqp", scoring.biases_KH[1:], scores_grad_WHQP)

    scoring_grad = Scoring(
        query_WHQE=scores_grad_WHQP @ scoring.keys_WHPE,
        keys_WHPE=keys_grad_WHPE,
        biases_KH=biases_grad_KH.astype(scoring.biases_KH.dtype),
        related_WKQP=related_grad_WKQP.astype(scoring.related_WKQP.dtype),
        visible_WQP=None,  # type: ignore[arg-type]  # A mask has no gradient.
    )
    values_grad_WHPE = transposed_product(weights_WHQP, sums_grad_WHQE, large_left=True)
    return scoring_grad, values_grad_WHPE
