"""This module computes the timeline model's attention weights, and the sums that they weigh.

The weights are not normalised here. The block divides by their total afterwards. K is the number
of relations between a query and an event, such as their distance or whether they share an item.

Training uses a written-out gradient of these formulas, in fast/timeline_attention.py. If you change
`attention_weights`, change that gradient too, or let block.py import `weighted_sums` from here.
tests/model/test_fast.py fails while the two disagree.

The shapes count W windows (runs of events), H heads, Q queries, P events, and E a head's width.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

MAX_SCORE = 30.0  # This cap keeps exp finite, so that no row's maximum has to be subtracted.


class Scoring(NamedTuple):
    """These are the inputs of the attention's scores.

    For each head, query and event:

        score = query · key + biases[0] + Σ biases[k + 1] · related[k]
    """

    query_WHQE: jax.Array
    keys_WHPE: jax.Array
    biases_KH: jax.Array  # K + 1 rows: a constant, and then a factor for each relation
    related_WKQP: jax.Array  # the value of each relation
    visible_WQP: jax.Array


def attention_weights(scoring: Scoring) -> jax.Array:
    """Returns exp(score) for the visible events and 0 for the others, as [W, H, Q, P]."""
    products_WHQP = scoring.query_WHQE @ scoring.keys_WHPE.mT
    # The N = Q·P pairs get one long axis, over which XLA makes vector instructions even where the
    # windows are short.
    products_WHN = jax.lax.collapse(products_WHQP, 2)
    related_WKN = jax.lax.collapse(scoring.related_WKQP, 2)
    visible_W1N = jax.lax.collapse(scoring.visible_WQP[:, None], 2)

    bias, *factors = scoring.biases_KH[..., None]
    for index, factor_H1 in enumerate(factors):
        bias = bias + factor_H1 * related_WKN[:, index, None]
    scores_WHN = jnp.minimum(products_WHN + bias, MAX_SCORE)
    weights_WHN = jnp.exp(jnp.where(visible_W1N, scores_WHN, -jnp.inf))
    return weights_WHN.astype(scoring.query_WHQE.dtype).reshape(products_WHQP.shape)


def weighted_sums(scoring: Scoring, values_WHPE: jax.Array) -> jax.Array:
    """Returns Σ exp(score) · value over the visible events, as [W, H, Q, E]."""
    return attention_weights(scoring) @ values_WHPE
