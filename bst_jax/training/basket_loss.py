"""The next-item model's loss: a softmax over each basket's own items and the shared ones."""

import inspect
from collections.abc import Callable

import jax
import jax.numpy as jnp

from bst_jax.core.batch import LABEL
from bst_jax.core.errors import UserError
from bst_jax.data.batches.basket_stream import Choices
from bst_jax.data.batches.shared_items import unmarked
from bst_jax.model.interfaces import Outputs
from bst_jax.model.precision import with_gradient
from bst_jax.model.timeline.attention import transposed_product
from bst_jax.training.devices import AXIS


def softmax_loss(outputs: Outputs, choices: Choices) -> jax.Array:
    """The mean over the baskets of their items' negative log-probability."""
    queries_BF, own_BK, shared_SF, counts_S = _gathered(outputs, choices)
    own = choices.counts_BK * jnp.exp(jnp.where(choices.counts_BK > 0, own_BK, 0))
    kept_BS = unmarked(choices.marks_BW, len(counts_S))
    log_total_B = jnp.log(totals(queries_BF, shared_SF, counts_S, kept_BS) + own.sum(1))
    losses_B = (choices.shares_BK * (log_total_B[:, None] - own_BK)).sum(1)
    # This adds 0, with the gradient that moves the offset alone towards a total of 1.
    stop, offset_B = jax.lax.stop_gradient, queries_BF[:, -1]
    return ((losses_B + stop(log_total_B) * (offset_B - stop(offset_B))) * choices.weights_B).mean()


def own_loss(loss: Callable, outputs: Outputs, choices: Choices) -> jax.Array:
    """The same mean, of the user's `loss(logits_BN, labels_BN, counts_BN)` for each basket."""
    queries_BF, own_BK, shared_SF, counts_S = _gathered(outputs, choices)
    logits_BN = jnp.hstack([own_BK, queries_BF @ shared_SF.T])
    labels_BN = jnp.pad(choices.shares_BK, ((0, 0), (0, len(counts_S))))
    kept_BS = unmarked(choices.marks_BW, len(counts_S))
    counts_BN = jnp.hstack([choices.counts_BK, jnp.where(kept_BS, counts_S, 0)])
    try:
        inspect.signature(loss).bind(logits_BN, labels_BN, counts_BN)
    except TypeError:
        raise UserError(
            "The next-item model's train.loss takes logits, labels and counts."
        ) from None
    if (losses_B := loss(logits_BN, labels_BN, counts_BN)).shape != choices.weights_B.shape:
        raise UserError(
            f"train.loss returned the shape {losses_B.shape}. Return one loss a basket."
        )
    return (losses_B * choices.weights_B).mean()


def _gathered(outputs: Outputs, choices: Choices) -> tuple[jax.Array, ...]:
    """The queries, their own items' logits, and all devices' shared items with their counts."""
    assert outputs.vectors is not None
    queries_BF, _, shared_SF = outputs.vectors
    shared = jax.lax.all_gather((shared_SF, choices.counts_S), AXIS, tiled=True)
    return queries_BF, outputs.logits[LABEL].reshape(choices.shares_BK.shape), *shared


def totals(
    queries_BF: jax.Array, items_SF: jax.Array, counts_S: jax.Array, kept_BS: jax.Array
) -> jax.Array:
    """Σ count · exp(query · item) over the kept items. An item's last column must be 1.

    Its gradient is written out, which is faster.
    """
    return with_gradient(_forward, _backward, queries_BF, items_SF, counts_S, kept_BS)


def _forward(
    queries_BF: jax.Array, items_SF: jax.Array, counts_S: jax.Array, kept_BS: jax.Array
) -> tuple[jax.Array, tuple]:
    # A logit is about a log-probability, so no row's maximum has to be found first.
    powers_BS = jnp.exp(jnp.where(kept_BS, queries_BF @ items_SF.T, -jnp.inf))
    sums_BF = powers_BS @ (counts_S[:, None] * items_SF)
    return sums_BF[:, -1], (queries_BF, counts_S, powers_BS, sums_BF)


def _backward(kept: tuple, of_totals_B: jax.Array) -> tuple:
    queries_BF, counts_S, powers_BS, sums_BF = kept
    of_items_SF = transposed_product(powers_BS, of_totals_B[:, None] * queries_BF)
    of_counts_S = of_totals_B @ powers_BS
    return of_totals_B[:, None] * sums_BF, counts_S[:, None] * of_items_SF, of_counts_S, None
