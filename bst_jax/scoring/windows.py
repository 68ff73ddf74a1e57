"""This module scores a batch of windows, for the timeline and next-item models' scorers.

A window is a run of events that serves several consecutive targets (see model/timeline/).
"""

from collections.abc import Callable

import jax
import numpy as np

from bst_jax.core.batch import Batch
from bst_jax.core.chunks import row_chunks
from bst_jax.scoring.scorer import padded_rows
from bst_jax.training.step import Params

WINDOWS_PER_CALL = 16


def apply_to_windows(
    function: Callable[[dict, Batch], jax.Array], params: Params, batch: Batch
) -> np.ndarray:
    """Returns `function(variables, batch)`, a row for each target, for any number of windows.

    Every call gets WINDOWS_PER_CALL windows, so the function is compiled only once.
    """
    windows = len(batch.mask)
    # With the windows as the first axis of every array, a slice takes windows with their targets.
    by_window = jax.tree.map(lambda x: x.reshape(windows, -1, *x.shape[1:]), batch)
    results = []
    for chunk in row_chunks(windows, WINDOWS_PER_CALL):
        padded = padded_rows(by_window, chunk.start, WINDOWS_PER_CALL)
        part = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), padded)
        results.append(function({"params": params}, part))
    return np.concatenate(jax.device_get(results))[: len(batch.target["item"])]
