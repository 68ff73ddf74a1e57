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
    bias, *factors = scoring.biases_KH[..., None, None]
    for index, factor_H11 in enumerate(factors):
        bias = bias + factor_H11 * scoring.related_WKQP[:, index, None]
    scores_WHQP = jnp.minimum(products_WHQP + bias, MAX_SCORE)
    weights_WHQP = jnp.exp(jnp.where(scoring.visible_WQP[:, None], scores_WHQP, -jnp.inf))
    return weights_WHQP.astype(scoring.query_WHQE.dtype)


def weighted_sums(scoring: Scoring, values_WHPE: jax.Array) -> jax.Array:
    """Returns Σ exp(score) · value over the visible events, as [W, H, Q, E]."""
    return attention_weights(scoring) @ values_WHPE
