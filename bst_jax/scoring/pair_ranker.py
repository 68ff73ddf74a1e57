"""This module ranks the catalogue with a click model, which has to score every (user, item) pair.

A user's pairs are divided among the devices, and each device gets the user's history once.
"""

import jax
import numpy as np
from jax import lax

from bst_jax.core.batch import Batch
from bst_jax.core.chunks import row_chunks, row_numbers
from bst_jax.data.batches.batcher import Batcher
from bst_jax.data.derived.interface import Pairs, StoreItems
from bst_jax.evaluation.top import DenseRanker, UserBatch
from bst_jax.model.base import Model
from bst_jax.scoring.calls import call_size, calls_of_targets, without_spare_padding
from bst_jax.scoring.catalogue import Catalogue
from bst_jax.scoring.placement import PlacedModel, apply_model
from bst_jax.training.devices import AXIS
from bst_jax.training.state import Params

_ITEMS_PER_CHUNK = 2**16  # The host builds the inputs of this many pairs at a time.


def main_logits(
    model: Model, large_tables: frozenset[str], params: Params, batch: Batch, cache: dict
) -> jax.Array:
    """Scores this device's items, and returns the main label's logits of all devices' items."""
    outputs = apply_model(model, large_tables, params, batch, cache)
    return lax.all_gather(outputs.logits[model.labels[0]], AXIS, tiled=True)


class PairRanker(DenseRanker):
    """This ranker runs the whole model on each (user, item) pair, with context features blank."""

    users_per_call = 8

    def __init__(self, placed: PlacedModel, batcher: Batcher, catalogue: Catalogue) -> None:
        self.items = len(catalogue.numbers)
        self._placed = placed
        self._batcher = batcher
        self._catalogue = catalogue
        # A run ranks too few users to repay a second compilation, for short histories.
        self._cuts_padding = placed.placement.serves_requests and placed.model.ignores_padding

    def scores(self, users: UserBatch) -> np.ndarray:
        """Returns the logits of the model's main label, as [users, items]."""
        return np.stack([self._score_user(users[index : index + 1]) for index in range(len(users))])

    def _score_user(self, user: UserBatch) -> np.ndarray:
        """Returns the logit of every item, for a batch of one user."""
        batcher = self._batcher
        history = user.histories.read_spans(user.spans, user.times)
        history_items = self._items_in_history_store(user)
        logits = []
        for chunk in row_chunks(self.items, _ITEMS_PER_CHUNK):
            columns = row_numbers(chunk)
            part = self._catalogue.take(columns)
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
            logits.append(self._logits(batch)[: len(columns)])
        return np.concatenate(logits)

    def _logits(self, batch: Batch) -> np.ndarray:
        """Returns the logits of targets that share one history, followed by those of padding."""
        placement = self._placed.placement
        batch = self._placed.model.tables.select_fields(batch)
        if self._cuts_padding:
            batch = without_spare_padding(batch)
        targets_per_call = call_size(batch) * placement.device_count
        calls = [placement.divide_targets(x) for x in calls_of_targets(batch, targets_per_call)]
        cache = self._history_cache(batch) if len(calls) > 1 else {}
        return placement.concatenate(self._placed.call(main_logits, call, cache) for call in calls)

    def _history_cache(self, batch: Batch) -> dict:
        """Returns any Flax collections with which several calls can share work on the history."""
        return {}

    def _items_in_history_store(self, user: UserBatch) -> np.ndarray:
        """Returns each catalogue item's number in the store of the user's history, or −1."""
        numbers = np.full(self.items, -1)
        in_catalogue = np.flatnonzero(user.columns >= 0)
        numbers[user.columns[in_catalogue]] = in_catalogue
        return numbers
