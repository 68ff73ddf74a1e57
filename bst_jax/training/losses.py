"""Losses. Each maps logits [B] and labels [B] to a loss for each row."""

from collections.abc import Callable

import jax
import optax

from bst_jax.batch import Supervision
from bst_jax.errors import UserError
from bst_jax.model.interfaces import Outputs

Loss = Callable[[jax.Array, jax.Array], jax.Array]

LOSSES: dict[str, Loss] = {
    "cross_entropy": optax.sigmoid_binary_cross_entropy,
    "focal": optax.sigmoid_focal_loss,
}


def batch_loss(loss: Loss, outputs: Outputs, supervision: Supervision) -> jax.Array:
    """The weighted mean over the rows, summed over the labels."""

    def mean(logits_B: jax.Array, labels_B: jax.Array) -> jax.Array:
        losses_B, weights_B = loss(logits_B, labels_B), supervision.weights
        if losses_B.shape != labels_B.shape and (losses_B.shape or weights_B is not None):
            raise UserError(
                f"train.loss returned the shape {losses_B.shape}. Return one loss for each row; "
                "a single number is accepted only for BST without data.columns.weight."
            )
        return (losses_B if weights_B is None else losses_B * weights_B).mean()

    first, *others = (mean(outputs.logits[name], y) for name, y in supervision.labels.items())
    return sum(others, first)
