"""This file scores a batch of any size on one device, and gives rankers of a catalogue.

A batch is cut into *calls* of a few fixed shapes, as `calls.py` describes.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from bst_jax.core.batch import Batch
from bst_jax.core.errors import UserError
from bst_jax.data.batches.batcher import Batcher
from bst_jax.evaluation.top import FullRanker, Ranker
from bst_jax.model.base import Model
from bst_jax.scoring.calls import (
    call_size,
    calls_of_histories,
    calls_of_targets,
    joined,
    padded_rows,
    without_spare_padding,
)
from bst_jax.scoring.catalogue import Catalogue, VectorSpace
from bst_jax.scoring.pair_ranker import PairRanker
from bst_jax.scoring.placement import OneDevice, PlacedModel, Placement
from bst_jax.training.state import Params

# This is the size of the calls of `apply_in_calls`. Even a small request pays for a whole one.
PAIRS_PER_CALL = 1024


class Scorer:
    """A `Scorer` holds a model with its trained parameters, and the compiled functions to apply it.

    Attributes:
        stages: The names of the parts whose logits add up to the score.
        ranker_class: It ranks a catalogue with the network.
    """

    stages: tuple[str, ...] = ("network",)
    ranker_class: Callable[[PlacedModel, Batcher, Catalogue], Any] = PairRanker

    def __init__(self, model: Model, params: Params) -> None:
        self.model = model
        self.params = params
        self._ignores_padding = model.ignores_padding
        self._ranking_programs: dict = {}

        def logits_and_attention(
            variables: dict, batch: Batch
        ) -> tuple[jax.Array, jax.Array | None]:
            outputs: Any = model.apply(variables, batch)
            return model.stacked_logits(outputs), outputs.encoded.attention_BHT

        def logits_only(variables: dict, batch: Batch) -> jax.Array:
            logits, _ = logits_and_attention(variables, batch)
            return logits

        self._logits_and_attention = jax.jit(logits_and_attention)
        self._logits = jax.jit(logits_only)

    def logits(self, batch: Batch) -> np.ndarray:
        """Returns the logits as [rows, labels]. A history may serve several targets."""
        return self._logits_in_calls({"params": self.params}, self._model_inputs(batch))

    def stage_logits_and_attention(
        self, batch: Batch
    ) -> tuple[list[np.ndarray], np.ndarray | None]:
        """Returns each stage's part of the logits, and the encoder's attention [B, H, T] if any.

        The whole batch goes into one call, so this is meant for a few rows.
        """
        batch = self.model.tables.select_fields(batch)
        outputs = self._logits_and_attention({"params": self.params}, batch)
        logits, attention = jax.device_get(outputs)
        return [logits], attention

    def ranker(self, batcher: Batcher, catalogue: Catalogue) -> Ranker:
        """Returns a ranker of the catalogue that uses all of the model's stages."""
        return self.network_ranker(batcher, catalogue)

    def network_ranker(self, batcher: Batcher, catalogue: Catalogue) -> FullRanker:
        """Returns a ranker of the catalogue that uses only the network."""
        return self.placed_ranker(self.params, OneDevice(), batcher, catalogue)

    def placed_ranker(
        self, params: Params, placement: Placement, batcher: Batcher, catalogue: Catalogue
    ) -> FullRanker:
        """Does what `network_ranker` does for other parameters, such as a run's stacked ones."""
        placed = PlacedModel(self.model, params, placement, self._ranking_programs)
        return self.ranker_class(placed, batcher, catalogue)

    def vector_space(self, batcher: Batcher, catalogue: Catalogue) -> VectorSpace:
        """Returns the users' and items' vectors, or raises a `UserError` if the model has none."""
        raise UserError(
            "This run's model has no vector for each user and item. Train with the recipe "
            ":next_item."
        )

    def _model_inputs(self, batch: Batch) -> Batch:
        """Returns what the model needs of a batch whose histories are padded on the left."""
        batch = self.model.tables.select_fields(batch)
        return without_spare_padding(batch) if self._ignores_padding else batch

    def _logits_in_calls(self, variables: dict, batch: Batch) -> np.ndarray:
        """Computes the logits in calls that each take a fixed number of the batch's rows."""
        count = len(batch.target["item"])
        size = call_size(batch)
        if len(batch.mask) == 1:
            calls = calls_of_targets(batch, size)
        else:
            targets_per_history = count // len(batch.mask)
            calls = calls_of_histories(batch, max(size // targets_per_history, 1))
        return joined([self._logits(variables, call) for call in calls], count)


def apply_in_calls(function: Callable[[Any], jax.Array], inputs: Any) -> np.ndarray:
    """Applies a compiled function that works row by row to a tree of arrays of any length."""
    count = len(jax.tree.leaves(inputs)[0])
    if not count:
        empty = jax.eval_shape(function, inputs)
        return np.zeros(empty.shape, empty.dtype)
    results = [
        function(padded_rows(inputs, start, PAIRS_PER_CALL))
        for start in range(0, count, PAIRS_PER_CALL)
    ]
    return joined(results, count)
