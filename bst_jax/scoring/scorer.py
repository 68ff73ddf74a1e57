"""This file scores a batch of any size on one device, and ranks a catalogue by such scores.

A batch is cut into *calls* of a few fixed shapes, as `calls.py` describes.

An item's *number* is its index among all the items of a *store*, which is a log in its prepared
form. Its *code* is its embedding row, and its *column* is its index in the catalogue.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from bst_jax.core.batch import Batch
from bst_jax.core.chunks import row_chunks
from bst_jax.core.errors import UserError
from bst_jax.data.batches.batcher import Batcher
from bst_jax.data.derived.interface import Pairs, StoreItems
from bst_jax.evaluation.top import DenseRanker, Ranker, UserBatch
from bst_jax.model.base import Model
from bst_jax.scoring.calls import (
    call_size,
    calls_of_histories,
    calls_of_targets,
    joined,
    padded_rows,
    without_spare_padding,
)
from bst_jax.training.state import Params

PAIRS_PER_CALL = 4096  # the size of the calls of `apply_in_calls`
_ITEMS_PER_CHUNK = 2**16


class Catalogue(NamedTuple):
    """A `Catalogue` holds the items that can be recommended."""

    codes: dict[str, np.ndarray]  # [items, K] for each field that describes an item
    numbers: np.ndarray  # each item's number in the run's store, or −1 if the store lacks it

    @classmethod
    def from_store(cls, batcher: Batcher, rows: np.ndarray) -> "Catalogue":
        """Returns every item of the log. Item i takes its features from the event `rows[i]`."""
        codes = {field: batcher.store.target_codes(field, rows) for field in batcher.fields.item}
        return cls(codes, np.arange(len(rows)))

    def chunks(self) -> list["Catalogue"]:
        """Cuts the catalogue into consecutive chunks that are small enough to score at once."""
        parts = []
        for chunk in row_chunks(len(self.numbers), _ITEMS_PER_CHUNK):
            codes = {field: values[chunk] for field, values in self.codes.items()}
            parts.append(Catalogue(codes, self.numbers[chunk]))
        return parts


class VectorSpace(Protocol):
    """A `VectorSpace` gives unit vectors for users and items.

    Their dot products order the items that a user has not had in the same way as the network does.
    """

    def item_vectors(self) -> np.ndarray:
        """Returns a vector for each item of the catalogue."""

    def user_vectors(self, users: UserBatch) -> np.ndarray:
        """Returns a vector for each of these users."""


class Scorer:
    """A `Scorer` holds a model with its trained parameters, and the compiled functions to apply it.

    Attributes:
        stages: The names of the parts whose logits add up to the score.
    """

    stages: tuple[str, ...] = ("network",)

    def __init__(self, model: Model, params: Params) -> None:
        self.model = model
        self.params = params
        self._ignores_padding = model.ignores_padding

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

    def network_ranker(self, batcher: Batcher, catalogue: Catalogue) -> DenseRanker:
        """Returns a ranker of the catalogue that uses only the network."""
        return PairRanker(self, batcher, catalogue)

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


class PairRanker(DenseRanker):
    """This ranker runs the whole model on each (user, item) pair, with context features blank."""

    users_per_call = 8

    def __init__(self, scorer: Scorer, batcher: Batcher, catalogue: Catalogue) -> None:
        self.items = len(catalogue.numbers)
        self._scorer = scorer
        self._batcher = batcher
        self._catalogue_parts = catalogue.chunks()

    def scores(self, users: UserBatch) -> np.ndarray:
        """Returns the logits of the model's main label, as [users, items]."""
        return np.stack([self._score_user(users[index : index + 1]) for index in range(len(users))])

    def _score_user(self, user: UserBatch) -> np.ndarray:
        """Returns the logit of every item, for a batch of one user."""
        batcher = self._batcher
        history = user.histories.read_spans(user.spans, user.times)
        history_items = self._items_in_history_store(user)
        logits = []
        start = 0
        for part in self._catalogue_parts:
            columns = np.arange(start, start + len(part.numbers))
            start += len(columns)
            repeated_user = user[np.zeros_like(columns)]
            codes = part.codes | repeated_user.codes
            targets = batcher.fields.blank_targets(codes, part.numbers, user.times)
            pairs = Pairs(
                StoreItems(user.histories.store, history_items[columns]),
                repeated_user.users,
                repeated_user.stops,
                repeated_user.times,
                StoreItems(user.everyone.store, user.everyone.items[columns]),
            )
            batch = batcher.complete(history, batcher.add_pair_features(targets, pairs))
            logits.append(self._scorer.logits(batch)[:, 0])
        return np.concatenate(logits)

    def _items_in_history_store(self, user: UserBatch) -> np.ndarray:
        """Returns each catalogue item's number in the store of the user's history, or −1."""
        numbers = np.full(self.items, -1)
        in_catalogue = np.flatnonzero(user.columns >= 0)
        numbers[user.columns[in_catalogue]] = in_catalogue
        return numbers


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
