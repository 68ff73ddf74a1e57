"""A loss of one's own."""

import jax
import optax


def smoothed(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """Cross-entropy against labels that are moved 5% toward one half."""
    return optax.sigmoid_binary_cross_entropy(logits, 0.95 * labels + 0.025)
