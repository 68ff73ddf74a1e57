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
from bst_jax.scoring.pair_ranker import PairRanker
from bst_jax.scoring.placement import apply_model
from bst_jax.scoring.scorer import Scorer
from bst_jax.scoring.windows import apply_to_windows
from bst_jax.training.step import Params


def encode_history(
    model: Model, large_tables: frozenset[str], params: Params, batch: Batch
) -> dict:
    """Returns the model's cache of a batch's sole history, on this device."""
    _, cache = apply_model(model, large_tables, params, batch, mutable=[CACHE])
    return dict(cache)


class TimelineRanker(PairRanker):
    """This `PairRanker` encodes a user's history once for all the calls that score their items."""

    def _history_cache(self, batch: Batch) -> dict:
        if not _is_worth_caching(self._placed.model):
            return {}
        first_target = batch._replace(target=padded_rows(batch.target, 0, 1))
        return self._placed.call(encode_history, self._placed.placement.copy(first_target))


def _is_worth_caching(model: Model) -> bool:
    """With one block, encoding the events costs too little to be worth further compilations."""
    return model.encoder.num_blocks > 1


class TimelineScorer(Scorer):
    """This `Scorer` also takes batches of windows, and caches a history that targets share."""

    ranker_class = TimelineRanker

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
        if shares_history and needs_several_calls and _is_worth_caching(self.model):
            # The history is encoded once, and every call then reads it from the model's cache.
            first_target = batch._replace(target=padded_rows(batch.target, 0, 1))
            variables |= self._encode_history(variables, first_target)
        return self._logits_in_calls(variables, batch)
