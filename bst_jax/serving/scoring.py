"""Scoring many candidates for one history."""

from functools import partial

import jax
import numpy as np

from bst_jax.batch import Batch
from bst_jax.model.click_model import ClickModel
from bst_jax.model.spec import ModelSpec
from bst_jax.training.step import Params

SMALL_CALL, LARGE_CALL = 128, 1024  # Two sizes, so that no number of candidates compiles again.


@partial(jax.jit, static_argnums=0)
def _logits(spec: ModelSpec, params: Params, batch: Batch) -> jax.Array:
    return ClickModel(spec).apply({"params": params}, batch)  # type: ignore[return-value]


def rank_logits(spec: ModelSpec, params: Params, batch: Batch) -> np.ndarray:
    """The logits of a batch whose one history is embedded once a call, for all its targets."""
    count, calls = len(batch.target["item"]), []
    size = SMALL_CALL if count <= 4 * SMALL_CALL else LARGE_CALL
    for start in range(0, count, size):
        rows = np.minimum(start + np.arange(size), count - 1)
        target = {table.field: batch.target[table.field][rows] for table in spec.tables}
        calls.append(_logits(spec, params, batch._replace(target=target)))
    return np.concatenate(jax.device_get(calls))[:count]
