"""The softmax's sum over the shared items. Its gradient is written out, which is faster."""

import jax
import jax.numpy as jnp

from bst_jax.model.precision import with_gradient
from bst_jax.model.timeline.attention import transposed_product


def totals(
    queries_BF: jax.Array, items_SF: jax.Array, counts_S: jax.Array, kept_BS: jax.Array
) -> jax.Array:
    """Σ count · exp(query · item) over the kept items. An item's last column must be 1."""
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
