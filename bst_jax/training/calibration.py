"""Setting the scores' level on validation, since a softmax over each request leaves it loose."""

import numpy as np

from bst_jax.data.batches.examples import Split
from bst_jax.evaluation.row_metrics import weighted_calibration
from bst_jax.model.click_model import LEVEL
from bst_jax.training import devices
from bst_jax.training.step import Params
from bst_jax.training.trainer import Trainer

_LARGEST_SHIFT = 50.0
_SMALLEST_SHIFT = 1e-4
_MOST_ROUNDS = 8
_added = devices.on_each_device(lambda level, shift: level + shift)


def calibrated(
    trainer: Trainer, params: Params, logits: np.ndarray | None
) -> tuple[Params, np.ndarray]:
    """The weights whose mean score on validation is its mean label, and their logits there.

    Pass the `logits` of these `params` if they are known. The level belongs to the appeal, so it
    moves the logits of lower positions by less than itself, and may take a few rounds to find.
    """
    valid = trainer.dataset.splits["valid"]
    logits = trainer.score(params, valid) if logits is None else logits
    for _ in range(_MOST_ROUNDS):
        shift = _calibrating_shift(valid, logits[:, 0])
        if abs(shift) < _SMALLEST_SHIFT:
            break
        level = _added(params["network"][LEVEL], devices.for_each_device(np.float32(shift)))
        params = params | {"network": params["network"] | {LEVEL: level}}
        logits = trainer.score(params, valid)
    return params, logits


def _calibrating_shift(split: Split, logits: np.ndarray) -> float:
    """What the main label's logits lack for the mean score to be the split's mean label."""
    from scipy.optimize import brentq  # Few runs need it, and it is slow to import.

    examples, store = split.all(), split.store
    labels, weights = next(iter(split.outcomes(examples).values())), np.broadcast_to(1, len(split))
    if store.schema.weighted:
        weights = store.column("weight", examples.rows)

    def excess(shift: float) -> float:
        return (weighted_calibration(labels, logits, weights, shift) or 1) - 1

    if not excess(-_LARGEST_SHIFT) < 0 < excess(_LARGEST_SHIFT):
        return 0.0
    return brentq(excess, -_LARGEST_SHIFT, _LARGEST_SHIFT)
