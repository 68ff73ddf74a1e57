"""This module sums the denominator of the next-item model's softmax, with a written-out gradient.

Only the training loss calls it (training/basket_loss.py). B is the number of baskets (the sets of
items to predict), each of which has one query vector. S is the number of sampled items that they
share, and F the width of a vector.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from bst_jax.model.fast.gradients import transposed_product, with_gradient


class _Residuals(NamedTuple):
    """This is what the backward pass needs from the forward pass."""

    queries_BF: jax.Array
    counts_S: jax.Array
    exp_logits_BS: jax.Array
    item_sums_BF: jax.Array  # Σ count · exp(logit) · item, the total's gradient for the query


def totals(
    queries_BF: jax.Array, items_SF: jax.Array, counts_S: jax.Array, offsets_BS: jax.Array
) -> jax.Array:
    """Returns Σ count · exp(query · item + offset) over the items, for each query.

    The plain form is `jnp.exp(queries_BF @ items_SF.T + offsets_BS) @ counts_S`. An offset of −∞
    leaves an item out. The offsets are constants, and get no gradient.

    Each item's last column must be 1. One product then gives both the total and its gradient for
    the queries, so the large [B, S] array is read fewer times.
    """
    return with_gradient(_forward, _backward, queries_BF, items_SF, counts_S, offsets_BS)


def _forward(
    queries_BF: jax.Array, items_SF: jax.Array, counts_S: jax.Array, offsets_BS: jax.Array
) -> tuple[jax.Array, _Residuals]:
    # A logit is about a log-probability, so exp cannot overflow, and no maximum is subtracted.
    exp_logits_BS = jnp.exp(queries_BF @ items_SF.T + offsets_BS)
    item_sums_BF = exp_logits_BS @ (counts_S[:, None] * items_SF)
    totals_B = item_sums_BF[:, -1]
    return totals_B, _Residuals(queries_BF, counts_S, exp_logits_BS, item_sums_BF)


def _backward(residuals: _Residuals, totals_grad_B: jax.Array) -> tuple:
    queries_BF, counts_S, exp_logits_BS, item_sums_BF = residuals
    queries_grad_BF = totals_grad_B[:, None] * item_sums_BF
    weighted_queries_BF = totals_grad_B[:, None] * queries_BF
    query_sums_SF = transposed_product(exp_logits_BS, weighted_queries_BF, large_left=True)
    items_grad_SF = counts_S[:, None] * query_sums_SF
    counts_grad_S = totals_grad_B @ exp_logits_BS
    return queries_grad_BF, items_grad_SF, counts_grad_S, None
