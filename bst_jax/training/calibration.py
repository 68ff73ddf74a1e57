"""After training, this module shifts the model's logits so that its mean score is the click rate.

A softmax over each request does not change when a constant is added to all logits. So a model that
trains with one is only loosely calibrated. It has a parameter, LEVEL, that is added to the logit of
the main (first) label and that training leaves alone. This module fits it on the validation split.

A *request* is the list of items that a user was shown at one time.
"""

import jax
import numpy as np

from bst_jax.core.chunks import map_in_chunks
from bst_jax.data.batches.examples import Split
from bst_jax.evaluation.row_metrics import weighted_calibration
from bst_jax.model.click_model import LEVEL
from bst_jax.training import devices
from bst_jax.training.state import Params
from bst_jax.training.trainer import Trainer

_MAX_SHIFT = 50.0  # A shift of the logits is sought between minus and plus this.
_NEGLIGIBLE_SHIFT = 1e-4
_MAX_ROUNDS = 8
_add_on_devices = jax.pmap(lambda level, shift: level + shift, devices.AXIS)


def calibrate(
    trainer: Trainer, params: Params, logits: np.ndarray | None
) -> tuple[Params, np.ndarray]:
    """Returns parameters whose mean score on validation is the mean label, and their logits there.

    The model adds LEVEL first, and then lowers the logits of items that were displayed further down
    their list. Raising LEVEL by 1 raises those logits by less than 1, so the fit may take a few
    rounds.

    Args:
        trainer: It scores the validation split.
        params: The trained parameters.
        logits: Their logits on the validation split, or None if those are not known.
    """
    valid = trainer.dataset.splits["valid"]
    if logits is None:
        logits = trainer.score(params, valid)
    for _ in range(_MAX_ROUNDS):
        shift = _calibrating_shift(valid, logits[:, 0])
        if abs(shift) < _NEGLIGIBLE_SHIFT:
            break
        network = params["network"]
        level = _add_on_devices(network[LEVEL], devices.for_each_device(np.float32(shift)))
        params = params | {"network": network | {LEVEL: level}}
        if valid.store.schema.position_bias:
            logits = trainer.score(params, valid)
        else:  # The main logit has risen by just that shift.
            logits = logits.copy()
            logits[:, 0] += shift
    return params, logits


def _calibrating_shift(split: Split, logits: np.ndarray) -> float:
    """Returns the s with Σ weight · sigmoid(logit + s) = Σ weight · label, or 0 if none exists."""
    from scipy.optimize import brentq  # Few runs need it, and it is slow to import.

    examples = split.all()
    main_labels = next(iter(split.outcomes(examples).values()))
    weights = np.broadcast_to(1, len(split))
    if split.store.schema.weighted and split.store.weights is not None:
        weights = map_in_chunks(split.store.weights.take, examples.rows)

    def overshoot(shift: float) -> float:
        calibration = weighted_calibration(main_labels, logits, weights, shift)
        return calibration - 1 if calibration else 0.0

    if not overshoot(-_MAX_SHIFT) < 0 < overshoot(_MAX_SHIFT):
        return 0.0
    return brentq(overshoot, -_MAX_SHIFT, _MAX_SHIFT)
