"""Scoring a batch of any size on one device."""

from functools import partial
from typing import Any

import jax
import numpy as np

from bst_jax.batch import LABEL, Batch
from bst_jax.model.click_model import ClickModel
from bst_jax.training.step import Params

SMALL_CALL, LARGE_CALL = 128, 1024  # Batches are padded to one of two sizes, so each compiles once.


class Scorer:
    def __init__(self, model: ClickModel, params: Params) -> None:
        self.model, self.params = model, params

        def outputs(params: Params, batch: Batch) -> tuple[jax.Array, jax.Array | None]:
            result: Any = model.apply({"params": params}, batch)
            return result.logits[LABEL], result.encoded.attention_BHT

        self._with_attention = jax.jit(outputs)
        self._logits = jax.jit(lambda params, batch: outputs(params, batch)[0])

    def logits(self, batch: Batch) -> np.ndarray:
        """A history of one row is shared by all the targets, and is embedded once for each call."""
        batch, count, calls = self.model.tables.fields_read(batch), len(batch.target["item"]), []
        size = SMALL_CALL if count <= 4 * SMALL_CALL else LARGE_CALL
        for start in range(0, count, size):
            take = partial(np.take, indices=start + np.arange(size), axis=0, mode="clip")
            part = (
                jax.tree.map(take, batch)
                if len(batch.mask) > 1
                else batch._replace(target=jax.tree.map(take, batch.target))
            )
            calls.append(self._logits(self.params, part))
        return np.concatenate(jax.device_get(calls))[:count]

    def logits_and_attention(self, batch: Batch) -> tuple[np.ndarray, np.ndarray | None]:
        """The attention is [B, H, T], or None for an encoder that reports none."""
        return jax.device_get(
            self._with_attention(self.params, self.model.tables.fields_read(batch))
        )
