"""Scoring a batch of any size on one device."""

from functools import partial

import jax
import numpy as np

from bst_jax.batch import Batch
from bst_jax.model.click_model import ClickModel, fields_read, last_attention
from bst_jax.model.spec import ModelSpec
from bst_jax.training.step import Params

SMALL_CALL, LARGE_CALL = 128, 1024  # Two sizes, so that no number of rows compiles again.


@partial(jax.jit, static_argnums=0)
def _logits(spec: ModelSpec, params: Params, batch: Batch) -> jax.Array:
    return ClickModel(spec.for_scoring()).apply({"params": params}, batch)  # type: ignore[return-value]


def logits_of(spec: ModelSpec, params: Params, batch: Batch) -> np.ndarray:
    """A history of one row is shared by all the targets, and is embedded once a call."""
    batch, count, calls = fields_read(spec, batch), len(batch.target["item"]), []
    size = SMALL_CALL if count <= 4 * SMALL_CALL else LARGE_CALL
    for start in range(0, count, size):
        take = partial(np.take, indices=start + np.arange(size), axis=0, mode="clip")
        part = (
            jax.tree.map(take, batch)
            if len(batch.mask) > 1
            else batch._replace(target=jax.tree.map(take, batch.target))
        )
        calls.append(_logits(spec, params, part))
    return np.concatenate(jax.device_get(calls))[:count]


@partial(jax.jit, static_argnums=0)
def attention_of(spec: ModelSpec, params: Params, batch: Batch) -> tuple[jax.Array, jax.Array]:
    """(logits_B, attention_BHT): what the target attends to in the last block."""
    model = ClickModel(spec.for_scoring())
    logits, sown = model.apply({"params": params}, batch, mutable=["intermediates"])
    return logits, last_attention(spec, sown["intermediates"]["network"])  # type: ignore[return-value]
