"""What training minimises. A `Loss` maps logits [B] and labels [B] to a loss for each row."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from bst_jax.core.batch import Supervision
from bst_jax.core.errors import UserError
from bst_jax.model.interfaces import Outputs

Loss = Callable[[jax.Array, jax.Array], jax.Array]
Objective = Callable[[Outputs, Any], jax.Array]  # of one device's share of a batch

LOSSES: dict[str, Loss] = {
    "cross_entropy": optax.sigmoid_binary_cross_entropy,
    "focal": optax.sigmoid_focal_loss,
}


def batch_loss(
    loss: Loss, label_weights: Mapping[str, float], outputs: Outputs, supervision: Supervision
) -> jax.Array:
    """The weighted mean over the rows, summed over the labels. A missing label adds nothing."""

    def mean(name: str, labels_B: jax.Array) -> jax.Array:
        weights_B = supervision.weights
        if label_weights:
            known_B = label_weights[name] * ~jnp.isnan(labels_B)
            weights_B = known_B if weights_B is None else known_B * weights_B
            labels_B = jnp.nan_to_num(labels_B)
        losses_B = loss(outputs.logits[name], labels_B)
        if losses_B.shape != labels_B.shape and (losses_B.shape or weights_B is not None):
            raise UserError(
                f"train.loss returned the shape {losses_B.shape}. Return one loss for each row; "
                "a single number is accepted only for BST with one label and no weights."
            )
        return (losses_B if weights_B is None else losses_B * weights_B).mean()

    first, *others = (mean(*named) for named in supervision.labels.items())
    return sum(others, first)
