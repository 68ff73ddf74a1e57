"""Scoring a batch of any size on one device."""

from typing import Any

import jax
import numpy as np

from bst_jax.batch import LABEL, Batch
from bst_jax.model.click_model import ClickModel
from bst_jax.model.interfaces import Traits
from bst_jax.model.timeline.encoder import CACHE
from bst_jax.training.step import Params

SMALL_CALL, LARGE_CALL = 128, 1024  # Batches are padded to one of two sizes, so each compiles once.
WINDOWS_A_CALL = 16


class Scorer:
    def __init__(self, model: ClickModel, params: Params) -> None:
        self.model, self.params = model, params

        def outputs(variables: dict, batch: Batch) -> tuple[jax.Array, jax.Array | None]:
            result: Any = model.apply(variables, batch)
            return result.logits[LABEL], result.encoded.attention_BHT

        self._with_attention = jax.jit(outputs)
        self._logits = jax.jit(lambda variables, batch: outputs(variables, batch)[0])
        self._cache = jax.jit(lambda *args: model.apply(*args, mutable=[CACHE])[1])

    def logits(self, batch: Batch) -> np.ndarray:
        """A history of one row is shared by all the targets."""
        batch, count, calls = self.model.tables.fields_read(batch), len(batch.target["item"]), []
        size = SMALL_CALL if count <= 4 * SMALL_CALL else LARGE_CALL
        variables, shared = {"params": self.params}, len(batch.mask) == 1
        if shared and Traits.of(self.model.encoder).reads_timeline:
            variables |= self._cache(variables, batch._replace(target=_rows(batch.target, 0, 1)))
        for start in range(0, count, size):
            part = (
                batch._replace(target=_rows(batch.target, start, size))
                if shared
                else _rows(batch, start, size)
            )
            calls.append(self._logits(variables, part))
        return np.concatenate(jax.device_get(calls))[:count]

    def window_logits(self, batch: Batch) -> np.ndarray:
        """The logits of a batch of windows."""
        batch, windows, calls = self.model.tables.fields_read(batch), len(batch.mask), []
        by_window = jax.tree.map(lambda x: x.reshape(windows, -1, *x.shape[1:]), batch)
        for start in range(0, windows, WINDOWS_A_CALL):
            part = _rows(by_window, start, WINDOWS_A_CALL)
            flat = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), part)
            calls.append(self._logits({"params": self.params}, flat))
        return np.concatenate(jax.device_get(calls))[: len(batch.target["item"])]

    def logits_and_attention(self, batch: Batch) -> tuple[np.ndarray, np.ndarray | None]:
        """The attention is [B, H, T], or None for an encoder that reports none."""
        batch = self.model.tables.fields_read(batch)
        return jax.device_get(self._with_attention({"params": self.params}, batch))


def _rows(tree: Any, start: int, count: int) -> Any:
    """The last row fills up what is missing."""
    return jax.tree.map(lambda x: x.take(start + np.arange(count), axis=0, mode="clip"), tree)
