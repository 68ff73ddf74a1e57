"""This module scores a batch of windows, for the timeline and next-item models' scorers.

A window is a run of events that serves several consecutive targets (see model/timeline/).
"""

from collections.abc import Callable

import jax
import numpy as np

from bst_jax.core.batch import Batch
from bst_jax.data.batches.histories import SHORT_HISTORY
from bst_jax.scoring.calls import calls_of_histories, joined
from bst_jax.training.step import Params

WINDOWS_PER_CALL = 16
_SHORT_WINDOWS_PER_CALL = 32


def apply_to_windows(
    function: Callable[[dict, Batch], jax.Array], params: Params, batch: Batch
) -> np.ndarray:
    """Returns `function(variables, batch)`, a row for each target, for any number of windows.

    Every call gets the same number of windows, so the function is compiled once for their shape.
    """
    are_short = batch.mask.shape[1] == SHORT_HISTORY
    calls = calls_of_histories(batch, _SHORT_WINDOWS_PER_CALL if are_short else WINDOWS_PER_CALL)
    results = [function({"params": params}, call) for call in calls]
    return joined(results, len(batch.target["item"]))
