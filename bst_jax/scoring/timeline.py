"""This module has the timeline model's scorer, which encodes events once for many targets.

A *window* is a run of consecutive events, of one user or of several, that serves many targets.
Held-out rows usually come in windows. When a catalogue is ranked, all the targets share one history
instead.
"""

import jax
import numpy as np

from bst_jax.core.batch import WINDOW_STOP, Batch
from bst_jax.model.base import Model
from bst_jax.model.timeline.encoder import CACHE
from bst_jax.scoring.calls import call_size, padded_rows
from bst_jax.scoring.scorer import Scorer
from bst_jax.scoring.windows import apply_to_windows
from bst_jax.training.step import Params


class TimelineScorer(Scorer):
    """This `Scorer` also takes batches of windows, and caches a history that targets share."""

    def __init__(self, model: Model, params: Params) -> None:
        super().__init__(model, params)

        def encode_history(variables: dict, batch: Batch) -> dict:
            _, cache = model.apply(variables, batch, mutable=[CACHE])
            return dict(cache)

        self._encode_history = jax.jit(encode_history)

    def logits(self, batch: Batch) -> np.ndarray:
        """Returns the logits, with a row for each target and a column for each label."""
        if WINDOW_STOP in batch.target:
            windows = self.model.tables.select_fields(batch)
            return apply_to_windows(self._logits, self.params, windows)

        batch = self._model_inputs(batch)
        variables = {"params": self.params}
        shares_history = len(batch.mask) == 1
        needs_several_calls = len(batch.target["item"]) > call_size(batch)
        # With one block, encoding the events costs too little to be worth further compilations.
        has_several_blocks = self.model.encoder.num_blocks > 1
        if shares_history and needs_several_calls and has_several_blocks:
            # The history is encoded once, and every call then reads it from the model's cache.
            first_target = batch._replace(target=padded_rows(batch.target, 0, 1))
            variables |= self._encode_history(variables, first_target)
        return self._logits_in_calls(variables, batch)
