"""The next-item model's ranking: one matrix product, and a second look at the items users had."""

from functools import partial
from typing import Any

import jax
import numpy as np

from bst_jax.core.batch import REPEATS, Batch
from bst_jax.data.batches.batcher import Batcher
from bst_jax.data.derived.interface import Targets
from bst_jax.evaluation.top import DenseRanker, UserBatch
from bst_jax.model.next_item.head import PairLogits
from bst_jax.model.next_item.model import PAIRS
from bst_jax.scoring.scorer import LARGE_CALL, Catalogue, in_calls, rows_of
from bst_jax.scoring.timeline import TimelineScorer
from bst_jax.training.step import Params


class NextItemScorer(TimelineScorer):
    def __init__(self, model: Any, params: Params) -> None:
        super().__init__(model, params)
        self._queries = jax.jit(lambda *args: model.apply(*args).vectors.queries_BF)
        self._items = jax.jit(lambda *args: model.apply(*args).vectors.targets_BF)

    def network_ranker(self, batcher: Batcher, catalogue: Catalogue) -> "VectorRanker":
        return VectorRanker(self, batcher, catalogue)

    vector_space = network_ranker

    def queries(self, batch: Batch) -> np.ndarray:
        """The vector of each target's past."""
        return self._by_windows(self._queries, batch)

    def item_vectors(self, batch: Batch) -> np.ndarray:
        """The vector of each target of one shared history."""
        batch, count = self.model.tables.fields_read(batch), len(batch.target["item"])
        parts = (rows_of(batch.target, start, LARGE_CALL) for start in range(0, count, LARGE_CALL))
        calls = (self._items({"params": self.params}, batch._replace(target=p)) for p in parts)
        return np.concatenate([*map(np.asarray, calls)])[:count]

    def pair_logits(
        self, queries: np.ndarray, items: np.ndarray, repeats: np.ndarray
    ) -> np.ndarray:
        logits = partial(_pair_logits, {"params": self.params["network"][PAIRS]})
        return in_calls(logits, (queries, items[:, None], repeats[:, None]))[:, 0]


@jax.jit
def _pair_logits(variables: dict, pairs: tuple) -> Any:
    with jax.default_matmul_precision("highest"):
        return PairLogits().apply(variables, *pairs)


class VectorRanker(DenseRanker):
    users_at_once = 1024

    def __init__(self, scorer: NextItemScorer, batcher: Batcher, catalogue: Catalogue) -> None:
        self._scorer, self._batcher, self.items = scorer, batcher, len(catalogue.numbers)
        self._no_repeats = 0 * batcher.sample().target[REPEATS]
        self._vectors = np.empty((self.items, scorer.model.encoder.hidden_dim + 1), np.float32)
        past, done = batcher.histories.past_of(batcher.store.train_rows[:1]), 0
        for part in catalogue.parts():
            vectors = scorer.item_vectors(batcher.complete(past, self._targets(*part)))
            self._vectors[done : (done := done + len(vectors))] = vectors

    def item_vectors(self) -> np.ndarray:
        return self._vectors[:, :-1]

    def user_vectors(self, users: UserBatch) -> np.ndarray:
        return self._queries(users)[:, :-1] / np.float32(self._scorer.model.encoder.logit_scale)

    def scores(self, users: UserBatch) -> np.ndarray:
        queries, seen = self._queries(users), users.seen
        scores = queries @ self._vectors.T
        scores[seen.owners, seen.columns] = self._scorer.pair_logits(
            queries[seen.owners], self._vectors[seen.columns], users.repeats.describe(*seen.pairs)
        )
        return scores

    def _queries(self, users: UserBatch) -> np.ndarray:
        targets = self._targets(users.codes, np.full(len(users), -1))
        batch, places = self._batcher.for_scoring(users.histories, users.spans, targets)
        return self._scorer.queries(batch)[places]

    def _targets(self, codes: dict[str, np.ndarray], numbers: np.ndarray) -> Targets:
        codes = codes | {REPEATS: np.repeat(self._no_repeats, len(numbers), 0)}
        return self._batcher.fields.blank_targets(codes, numbers, np.zeros(1, np.int64))
