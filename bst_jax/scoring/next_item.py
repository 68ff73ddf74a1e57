"""This module scores with the next-item model, and ranks the catalogue with it.

The model gives each history a vector, its *query*, and each item another (see model/next_item/).
One matrix product of the two scores every item that is new to a user. Only the few items that the
user has had before go through the model's small MLP.

A *window* is a run of consecutive events that several histories share. *Repeats* are counts of how
often and how lately the user had an item.
"""

from functools import partial
from typing import Any

import jax
import numpy as np

from bst_jax.core.batch import REPEATS, WINDOW_STOP, Batch
from bst_jax.core.chunks import row_chunks
from bst_jax.data.batches.batcher import Batcher
from bst_jax.data.derived.interface import Targets
from bst_jax.evaluation.top import DenseRanker, UserBatch
from bst_jax.model.next_item.head import PairLogits
from bst_jax.model.next_item.model import PAIRS
from bst_jax.scoring.calls import LARGE_CALL, padded_rows
from bst_jax.scoring.scorer import Catalogue, Scorer, apply_in_calls
from bst_jax.scoring.windows import apply_to_windows
from bst_jax.training.step import Params


class NextItemScorer(Scorer):
    """This `Scorer` also takes batches of windows, and gives the vectors of histories and items."""

    def __init__(self, model: Any, params: Params) -> None:
        super().__init__(model, params)

        def queries(variables: dict, batch: Batch) -> jax.Array:
            return model.apply(variables, batch).vectors.queries_BF

        def item_vectors(variables: dict, batch: Batch) -> jax.Array:
            return model.apply(variables, batch).vectors.targets_BF

        self._queries = jax.jit(queries)
        self._item_vectors = jax.jit(item_vectors)

    def logits(self, batch: Batch) -> np.ndarray:
        """Returns the logits, with a row for each target and a single column."""
        if WINDOW_STOP not in batch.target:
            return super().logits(batch)
        return apply_to_windows(self._logits, self.params, self.model.tables.select_fields(batch))

    def network_ranker(self, batcher: Batcher, catalogue: Catalogue) -> "VectorRanker":
        return VectorRanker(self, batcher, catalogue)

    def vector_space(self, batcher: Batcher, catalogue: Catalogue) -> "VectorRanker":
        return VectorRanker(self, batcher, catalogue)

    def queries(self, batch: Batch) -> np.ndarray:
        """Returns the query of each target's history."""
        return apply_to_windows(self._queries, self.params, self.model.tables.select_fields(batch))

    def item_vectors(self, batch: Batch) -> np.ndarray:
        """Returns the vector of each target, for a batch whose targets share one history."""
        batch = self.model.tables.select_fields(batch)
        count = len(batch.target["item"])
        vectors = []
        for chunk in row_chunks(count, LARGE_CALL):
            part = batch._replace(target=padded_rows(batch.target, chunk.start, LARGE_CALL))
            vectors.append(np.asarray(self._item_vectors({"params": self.params}, part)))
        return np.concatenate(vectors)[:count]

    def pair_logits(
        self, queries: np.ndarray, items: np.ndarray, repeats: np.ndarray
    ) -> np.ndarray:
        """Returns the logit of each pair. Each argument has a row for each pair."""
        variables = {"params": self.params["network"][PAIRS]}
        pairs = (queries, items[:, None], repeats[:, None])  # Each query gets a list of one item.
        return apply_in_calls(partial(_pair_logits, variables), pairs)[:, 0]


@jax.jit
def _pair_logits(variables: dict, pairs: tuple) -> Any:
    with jax.default_matmul_precision("highest"):
        return PairLogits().apply(variables, *pairs)


class VectorRanker(DenseRanker):
    """A `VectorRanker` scores a catalogue for users, from item vectors that it computes once."""

    users_per_call = 1024

    def __init__(self, scorer: NextItemScorer, batcher: Batcher, catalogue: Catalogue) -> None:
        self.items = len(catalogue.numbers)
        self._scorer = scorer
        self._batcher = batcher
        self._no_repeats = np.zeros_like(batcher.sample().target[REPEATS])

        # An item's vector depends on no history, but a batch needs one.
        any_history = batcher.histories.history_for_rows(batcher.store.train_rows[:1])
        self._vectors = np.empty((self.items, scorer.model.encoder.hidden_dim + 1), np.float32)
        start = 0
        for part in catalogue.chunks():
            stop = start + len(part.numbers)
            batch = batcher.complete(any_history, self._targets(part.codes, part.numbers))
            self._vectors[start:stop] = scorer.item_vectors(batch)
            start = stop

    def item_vectors(self) -> np.ndarray:
        """Returns the items' unit vectors, without the last column, which is always 1."""
        return self._vectors[:, :-1]

    def user_vectors(self, users: UserBatch) -> np.ndarray:
        """Returns the users' unit vectors: their queries without the scale and the offset."""
        logit_scale = np.float32(self._scorer.model.encoder.logit_scale)
        return self._queries(users)[:, :-1] / logit_scale

    def scores(self, users: UserBatch) -> np.ndarray:
        """Returns the logits [users, items]."""
        queries = self._queries(users)
        scores = queries @ self._vectors.T

        # The items that a user has had get the model's correction for repeats.
        user_indexes = users.seen.user_indices
        item_indexes = users.seen.columns
        repeats = users.repeats.describe(*users.seen.pairs)
        scores[user_indexes, item_indexes] = self._scorer.pair_logits(
            queries[user_indexes], self._vectors[item_indexes], repeats
        )
        return scores

    def _queries(self, users: UserBatch) -> np.ndarray:
        """Returns each user's query. It depends on no target, so each user gets a blank one."""
        no_items = np.full(len(users), -1)
        targets = self._targets(users.codes, no_items)
        batch, user_rows = self._batcher.for_scoring(users.histories, users.spans, targets)
        return self._scorer.queries(batch)[user_rows]

    def _targets(self, codes: dict[str, np.ndarray], item_numbers: np.ndarray) -> Targets:
        """Returns targets with these codes, without repeats, and with every other field blank."""
        codes = codes | {REPEATS: np.repeat(self._no_repeats, len(item_numbers), axis=0)}
        return self._batcher.fields.blank_targets(codes, item_numbers, np.zeros(1, np.int64))
