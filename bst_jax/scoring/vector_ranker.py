"""This module ranks the catalogue with the next-item model, on the devices.

The model gives each history a vector, its *query*, and each item another (see model/next_item/).
Their dot product scores every item that is new to a user, so `search.py` finds the best of those.
Only the few items that the user has had before go through the model's small MLP.

A *window* is a run of consecutive events that several histories share. *Repeats* are counts of how
often and how lately the user had an item.
"""

from typing import Any

import jax
import numpy as np
from jax import lax

from bst_jax.core.batch import REPEATS, Batch
from bst_jax.core.count_columns import REPEAT_WIDTH
from bst_jax.data.batches.batcher import Batcher
from bst_jax.data.batches.windows import WindowBatcher
from bst_jax.data.derived.interface import Targets
from bst_jax.evaluation.top import Allowed, Barred, FullRanker, Ranker, Shortlist, Top, UserBatch
from bst_jax.model.base import Model
from bst_jax.model.next_item.head import PairLogits
from bst_jax.model.next_item.model import PAIRS
from bst_jax.scoring.calls import calls_of_histories, padded_rows
from bst_jax.scoring.catalogue import Catalogue, VectorSpace
from bst_jax.scoring.placement import PlacedModel, apply_model
from bst_jax.scoring.search import ItemIndex
from bst_jax.training import tables
from bst_jax.training.devices import AXIS
from bst_jax.training.state import Params

# These are the sizes of one device's part of a call.
WINDOWS_PER_DEVICE = 16
PAIRS_PER_DEVICE = 4096


def item_vectors(
    model: Model, large_tables: frozenset[str], params: Params, batch: Batch
) -> jax.Array:
    """Returns the vectors of this device's targets, which share one history."""
    return apply_model(model, large_tables, params, batch).vectors.targets_BF


def queries(model: Model, large_tables: frozenset[str], params: Params, batch: Batch) -> jax.Array:
    """Encodes this device's windows, and returns the queries of all devices' targets."""
    queries_BF = apply_model(model, large_tables, params, batch).vectors.queries_BF
    return lax.all_gather(queries_BF, AXIS, tiled=True)


def seen_logits(
    _model: Model, _large_tables: frozenset[str], params: Params, vectors_SF: jax.Array, pairs: Any
) -> jax.Array:
    """Returns the logits of all devices' pairs, each of a query, an item's column and repeats."""
    queries_BF, columns_B, repeats_BR = pairs
    # The items' vectors are split over the devices in the same way as a large table.
    items_BF = tables.read_rows(vectors_SF, columns_B, is_split=True)
    variables = {"params": params["network"][PAIRS]}
    with jax.default_matmul_precision("highest"):
        # Each query gets a list of one item.
        logits_B1: Any = PairLogits().apply(
            variables, queries_BF, items_BF[:, None], repeats_BR[:, None]
        )
    return lax.all_gather(logits_B1[:, 0], AXIS, tiled=True)


class VectorRanker(FullRanker):
    """A `VectorRanker` ranks a catalogue for users, from item vectors that it computes once."""

    users_per_call = 1024

    def __init__(self, placed: PlacedModel, batcher: Batcher, catalogue: Catalogue) -> None:
        self.items = len(catalogue.numbers)
        self._placed = placed
        assert isinstance(batcher, WindowBatcher)
        self._batcher = batcher
        # An item's vector depends on no history, but a batch needs one.
        any_history = batcher.histories.history_for_rows(batcher.store.train_rows[:1])

        def vectors_of(columns: np.ndarray) -> jax.Array:
            part = catalogue.take(columns)
            batch = batcher.complete(any_history, self._targets(part.codes, part.numbers))
            batch = placed.model.tables.select_fields(batch)
            return placed.call(item_vectors, placed.placement.divide_targets(batch))

        self._index = ItemIndex(placed.placement, self.items, vectors_of)

    def shortlist(
        self, users: UserBatch, k: int, allowed: Allowed, asked: np.ndarray | None = None
    ) -> Shortlist:
        user_queries = self._queries(users)
        unseen, asked_scores = self._index.search(user_queries, k, allowed.is_hidden, asked)
        seen = allowed.seen
        if not len(seen.columns):
            return Shortlist(unseen, np.zeros(0, np.float32), asked_scores)

        placement = self._placed.placement
        repeats = users.repeats.describe(*seen.pairs)
        pairs = (user_queries[seen.user_indices], seen.columns.astype(np.int32), repeats)
        size = PAIRS_PER_DEVICE * placement.device_count
        calls = (padded_rows(pairs, start, size) for start in range(0, len(repeats), size))
        seen_scores = placement.concatenate(
            self._placed.call(seen_logits, self._index.vectors, placement.divide(call))
            for call in calls
        )
        return Shortlist(unseen, seen_scores[: len(seen.columns)], asked_scores)

    def vector_index(self) -> Ranker:
        return DotProductRanker(self, self.items)

    def item_vectors(self) -> np.ndarray:
        """Returns the items' unit vectors, without the last column, which is always 1.

        It brings all of them to the host, so it is meant for a loaded model.
        """
        vectors = np.asarray(self._index.vectors)
        return vectors.reshape(-1, vectors.shape[-1])[: self.items, :-1]

    def user_vectors(self, users: UserBatch) -> np.ndarray:
        """Returns the users' unit vectors: their queries without the scale and the offset."""
        scaled = self._queries(users)[:, :-1]
        return scaled / np.linalg.norm(scaled, axis=1, keepdims=True).clip(min=1e-12)

    def nearest_items(self, vectors: np.ndarray, k: int, is_hidden: np.ndarray) -> Top:
        """Returns the k items with the highest cosine for each unit vector, if not hidden."""
        without_offset = np.pad(vectors, ((0, 0), (0, 1)))
        return self._index.search(without_offset, k, is_hidden)[0]

    def _queries(self, users: UserBatch) -> np.ndarray:
        """Returns each user's query. It depends on no target, so each user gets a blank one."""
        no_items = np.full(len(users), -1)
        targets = self._targets(users.codes, no_items)
        batch, user_rows = self._batcher.for_users(users.histories, users.spans, targets)
        batch = self._placed.model.tables.select_fields(batch)

        placement = self._placed.placement
        is_one_request = len(batch.mask) == 1 and placement.serves_requests
        windows_per_device = 1 if is_one_request else WINDOWS_PER_DEVICE
        calls = calls_of_histories(batch, windows_per_device * placement.device_count)
        padded = placement.concatenate(
            self._placed.call(queries, placement.divide(call)) for call in calls
        )
        return padded[user_rows]

    def _targets(self, codes: dict[str, np.ndarray], item_numbers: np.ndarray) -> Targets:
        """Returns targets with these codes, without repeats, and with every other field blank."""
        codes = codes | {REPEATS: np.zeros((len(item_numbers), REPEAT_WIDTH), np.int32)}
        return self._batcher.fields.blank_targets(codes, item_numbers, np.zeros(1, np.int64))


class DotProductRanker:
    """This `Ranker` orders the items as a vector index does: by their dot product with the user.

    It uses the unit vectors that an export writes, so it makes no correction for repeats.
    """

    users_per_call = VectorRanker.users_per_call

    def __init__(self, space: VectorSpace, item_count: int) -> None:
        self.items = item_count
        self._space = space

    def top(self, users: UserBatch, k: int, barred: Barred) -> Top:
        """Returns each user's best k items, without the barred ones."""
        is_hidden = np.zeros((len(users), self.items), bool)
        is_hidden[barred] = True
        return self._space.nearest_items(self._space.user_vectors(users), k, is_hidden)
