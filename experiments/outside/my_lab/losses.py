"""This module is an example of a custom loss, which `train.loss` names."""

import jax
import optax


def smoothed(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """Returns each example's cross-entropy, with its label moved 5% of the way to one half."""
    return optax.sigmoid_binary_cross_entropy(logits, 0.95 * labels + 0.025)
