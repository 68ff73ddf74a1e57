"""The timeline model's scorer encodes a window of events once for all the targets in it."""

from collections.abc import Callable

import jax
import numpy as np

from bst_jax.core.batch import WINDOW_STOP, Batch
from bst_jax.model.click_model import ClickModel
from bst_jax.model.timeline.encoder import CACHE
from bst_jax.scoring.scorer import Scorer, call_size, rows_of
from bst_jax.training.step import Params

WINDOWS_A_CALL = 16


class TimelineScorer(Scorer):
    def __init__(self, model: ClickModel, params: Params) -> None:
        super().__init__(model, params)
        self._cache = jax.jit(lambda *args: model.apply(*args, mutable=[CACHE])[1])

    def logits(self, batch: Batch) -> np.ndarray:
        """It takes windows too. A history that several calls share is encoded once."""
        if WINDOW_STOP in batch.target:
            return self._by_windows(self._logits, batch)
        batch, variables = self.model.tables.fields_read(batch), {"params": self.params}
        if len(batch.mask) == 1 and len(batch.target["item"]) > call_size(batch):
            variables |= self._cache(variables, batch._replace(target=rows_of(batch.target, 0, 1)))
        return self._by_rows(variables, batch)

    def _by_windows(self, function: Callable[[dict, Batch], jax.Array], batch: Batch) -> np.ndarray:
        batch, windows, calls = self.model.tables.fields_read(batch), len(batch.mask), []
        by_window = jax.tree.map(lambda x: x.reshape(windows, -1, *x.shape[1:]), batch)
        for start in range(0, windows, WINDOWS_A_CALL):
            part = rows_of(by_window, start, WINDOWS_A_CALL)
            flat = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), part)
            calls.append(function({"params": self.params}, flat))
        return np.concatenate(jax.device_get(calls))[: len(batch.target["item"])]
