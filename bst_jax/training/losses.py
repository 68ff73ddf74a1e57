"""What training minimises. A `Loss` maps logits [B] and labels [B] to a loss for each row."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from bst_jax.core.batch import LABEL, RequestSupervision, Supervision
from bst_jax.core.errors import UserError
from bst_jax.model.interfaces import Outputs

Loss = Callable[[jax.Array, jax.Array], jax.Array]
Objective = Callable[[Outputs, Any], jax.Array]  # of one device's share of a batch

LOSSES: dict[str, Loss] = {
    "cross_entropy": optax.sigmoid_binary_cross_entropy,
    "focal": optax.sigmoid_focal_loss,
}


def batch_loss(
    loss: Loss,
    label_weights: Mapping[str, float],
    request_weight: float,
    outputs: Outputs,
    supervision: Supervision | RequestSupervision,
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
    if isinstance(supervision, RequestSupervision):
        main = next(iter(label_weights), LABEL)
        # The attention by position is known, so only the appeal may be sharpened.
        appeal_B = outputs.logits[main] - outputs.position_terms
        logits_B = outputs.sharpness * appeal_B + outputs.position_terms
        rows = logits_B, supervision.labels[main], *supervision[1:]
        others.append(request_weight * label_weights.get(main, 1) * request_softmax(*rows))
    return sum(others, first)


def request_softmax(
    logits_B: jax.Array, labels_B: jax.Array, weights_B: jax.Array, starts_B: jax.Array
) -> jax.Array:
    """−log softmax within a request, as a mean over its positives. Each of its rows bears that.

    It is the weighted mean over the rows. A row without a label is left out of its request.
    """
    requests_B, size = jnp.cumsum(starts_B) - 1, len(starts_B)

    def of_request(values_B: jax.Array, reduce: Callable = jax.ops.segment_sum) -> jax.Array:
        return reduce(values_B, requests_B, size, indices_are_sorted=True)[requests_B]

    known_B, labels_B = ~jnp.isnan(labels_B), jnp.nan_to_num(labels_B)
    logits_B = jnp.where(known_B, logits_B, -1e9)
    logits_B -= of_request(jax.lax.stop_gradient(logits_B), jax.ops.segment_max)
    surprise_B = jnp.log(of_request(jnp.exp(logits_B))) - logits_B
    shares_B = labels_B * of_request(known_B * 1.0) / jnp.maximum(of_request(labels_B), 1)
    return (weights_B * shares_B * surprise_B).mean()
