"""Attention with a bias for each relation. Its gradient is written out, which is faster."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from bst_jax.model.precision import with_gradient

MAX_SCORE = 30.0  # Keeps exp finite, so that no row's maximum has to be found first.


class Scoring(NamedTuple):
    """score = query · key + biases[0] + Σ biases[k + 1] · related[k]"""

    query_WHQE: jax.Array
    keys_WHPE: jax.Array
    biases_KH: jax.Array
    related_WKQP: jax.Array
    visible_WQP: jax.Array


def weights_of(scoring: Scoring) -> jax.Array:
    """exp(score) of the visible events and 0 for the rest, as [W, H, Q, P]."""
    query, keys, biases, related, visible = scoring
    products_WHQP = query @ keys.mT
    # Over one long axis of pairs, XLA makes vector instructions even where windows are short.
    products, related, visible = (
        jax.lax.collapse(x, 2) for x in (products_WHQP, related, visible[:, None])
    )
    bias, *factors = biases[..., None]
    for number, factor in enumerate(factors):
        bias = bias + factor * related[:, number, None]
    weights = jnp.exp(jnp.where(visible, jnp.minimum(products + bias, MAX_SCORE), -jnp.inf))
    return weights.astype(query.dtype).reshape(products_WHQP.shape)


def weighted_sums(scoring: Scoring, values_WHPE: jax.Array) -> jax.Array:
    return with_gradient(_forward, _backward, scoring, values_WHPE)


def _forward(scoring: Scoring, values_WHPE: jax.Array) -> tuple[jax.Array, tuple]:
    weights = weights_of(scoring)
    return weights @ values_WHPE, (scoring, values_WHPE, weights)


def _backward(kept: tuple, of_sums: jax.Array) -> tuple:
    (query, keys, biases, related, _), values, weights = kept
    capped = weights >= 0.99 * math.exp(MAX_SCORE)
    of_scores = jnp.where(capped, 0, (of_sums @ values.mT) * weights)
    # A column of ones in the query gives the constant's gradient too.
    of_keys = transposed_product(of_scores, with_ones(query))
    by_relation = jax.lax.collapse(related, 2) @ jax.lax.collapse(of_scores, 2).mT
    of_biases = jnp.concatenate([of_keys[..., -1].sum((0, 2))[None], by_relation.sum(0)])
    of_related = jnp.einsum("kh,whqp->wkqp", biases[1:], of_scores)  # XLA drops it if it is unused.
    of_pairs = of_biases.astype(biases.dtype), of_related.astype(related.dtype), None
    of_scoring = (of_scores @ keys, of_keys[..., :-1], *of_pairs)
    return Scoring(*of_scoring), transposed_product(weights, of_sums)  # type: ignore[arg-type]


def with_ones(x: jax.Array) -> jax.Array:
    """A further column, in which a weighted sum of the rows also sums the weights."""
    return jnp.concatenate([x, jnp.ones((*x.shape[:-1], 1), x.dtype)], -1)


def transposed_product(large: jax.Array, small: jax.Array) -> jax.Array:
    """large.mT @ small. On a CPU, XLA's fast products take no transposed left side."""
    fence = jax.lax.optimization_barrier
    return fence(fence(small.mT) @ large).mT
