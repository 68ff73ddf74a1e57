"""These classes score and rank with both stages: the network's prior plus a learned correction.

A *prior* is an item's logit from the next-item network. The correction comes from an ensemble of
small MLPs, its *members*, which read counts from the log. A *source* is one way of proposing
candidates (see candidates.py).

A score depends only on its user and its item, and not on what else is being ranked.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bst_jax.core.batch import AFFINITIES, REPEATS, Array, Batch
from bst_jax.data.batches.batcher import Batcher
from bst_jax.data.counting.affinities import Counts, Overrides, item_codes_or_unknown
from bst_jax.data.derived.interface import StoreItems
from bst_jax.evaluation.top import (
    Barred,
    FullRanker,
    Ranker,
    Top,
    UserBatch,
    pad_by_user,
    top_k_among,
)
from bst_jax.model.next_item.reranker import Evidence, RankWeights
from bst_jax.scoring.catalogue import Catalogue, VectorSpace
from bst_jax.scoring.scorer import Scorer, apply_in_calls
from bst_jax.second_stage.candidates import CandidateGenerator
from bst_jax.second_stage.fitting import user_folds

# A user without events gets a weighted mean of two logits: the network's prior, which reads their
# features, and the log of the item's share among the best sellers. This is the prior's weight.
NEW_USER_PRIOR_WEIGHT = 0.3


class _Pairs(NamedTuple):
    """These are the inputs of `_final_corrections`, with a row for each (user, item) pair."""

    evidence: Evidence
    overrides: Overrides
    members: Array | None = None  # the one member to use for each pair, in place of their mean


@jax.jit
def _final_corrections(weights: RankWeights, pairs: _Pairs) -> jax.Array:
    """Returns what to add to each pair's prior. Serving calls this, and the exports trace it."""
    by_member = weights.corrections(pairs.evidence)
    if pairs.members is None:
        corrections = by_member.mean(1)
    else:
        corrections = by_member[jnp.arange(len(by_member)), pairs.members]

    priors = pairs.evidence.priors
    floors, shares = pairs.overrides
    is_new_user = shares > 0
    best_seller_logits = jnp.log(jnp.where(is_new_user, shares, 1))
    for_new_users = (1 - NEW_USER_PRIOR_WEIGHT) * (best_seller_logits - priors)
    return jnp.maximum(jnp.where(is_new_user, for_new_users, corrections), floors - priors)


class Reranker(NamedTuple):
    """A `Reranker` applies the second stage's ensemble, and usually averages its members."""

    weights: RankWeights
    # Set this to score the validation data that the ensemble was fitted on. Each user then gets
    # only the member that was fitted without them.
    out_of_fold: bool = False

    def corrections(
        self, evidence: Evidence, overrides: Overrides, users: np.ndarray | None = None
    ) -> np.ndarray:
        """Returns what to add to each pair's prior.

        Args:
            evidence: The pairs' priors and features.
            overrides: The pairs' floors and best sellers' shares.
            users: Each pair's user number, which only `out_of_fold` needs.
        """
        members = user_folds(users) if self.out_of_fold and users is not None else None
        pairs = _Pairs(evidence, overrides, members)
        return apply_in_calls(partial(_final_corrections, self.weights), pairs)


class TwoStageRanker:
    """This `Ranker` generates each user's candidates, and orders them by their corrected logits."""

    def __init__(self, generator: CandidateGenerator, reranker: Reranker, size: int) -> None:
        self.items = generator.catalogue_size
        self.users_per_call = generator.users_per_chunk
        self._generator = generator
        self._reranker = reranker
        self._size = size  # the number of candidates from each source

    def top(self, users: UserBatch, k: int, barred: Barred) -> Top:
        """Returns each user's `k` best items that are not barred."""
        candidates = self._generator.candidates(users, max(self._size, k), barred)
        corrections = self._reranker.corrections(
            candidates.evidence, candidates.overrides, users.users[candidates.user_indices]
        )
        logits = candidates.evidence.priors + corrections
        k = min(k, self.items)
        columns, scores = pad_by_user(
            candidates.user_indices, candidates.columns, logits, len(users), min_width=k
        )
        return top_k_among(columns, scores, k)


class TwoStageScorer(Scorer):
    """This scorer wraps the network's scorer, and adds the second stage's corrections.

    Its batches must have the field AFFINITIES.

    Args:
        network: The scorer of the network alone.
        counts: The item-to-item counts.
        reranker: The fitted ensemble.
        size: The number of candidates from each source, when a catalogue is ranked.
    """

    stages = ("network", "second_stage")
    correction_fields = ("item", REPEATS, AFFINITIES)  # what the corrections read of the targets

    def __init__(self, network: Scorer, counts: Counts, reranker: Reranker, size: int) -> None:
        super().__init__(network.model, network.params)
        self._network = network
        self._counts = counts
        self._reranker = reranker
        self._size = size

    def logits(self, batch: Batch) -> np.ndarray:
        """Returns the corrected logits, as [rows, 1]."""
        priors = self._network.logits(batch)
        return priors + self.corrections(priors, batch.target)

    def stage_logits_and_attention(
        self, batch: Batch
    ) -> tuple[list[np.ndarray], np.ndarray | None]:
        """Returns the priors and their corrections, and the network's attention."""
        (priors,), attention = self._network.stage_logits_and_attention(batch)
        return [priors, self.corrections(priors, batch.target)], attention

    def ranker(self, batcher: Batcher, catalogue: Catalogue) -> Ranker:
        """Returns a ranker of the catalogue that uses both stages."""
        codes = item_codes_or_unknown(StoreItems(batcher.store, catalogue.numbers))
        generator = CandidateGenerator(self.network_ranker(batcher, catalogue), self._counts, codes)
        return TwoStageRanker(generator, self._reranker, self._size)

    def network_ranker(self, batcher: Batcher, catalogue: Catalogue) -> FullRanker:
        """Returns the network's ranker, without the second stage."""
        return self._network.network_ranker(batcher, catalogue)

    def vector_space(self, batcher: Batcher, catalogue: Catalogue) -> VectorSpace:
        """Returns the network's vectors. The second stage has none."""
        return self._network.vector_space(batcher, catalogue)

    def corrections(self, priors: np.ndarray, target: dict[str, np.ndarray]) -> np.ndarray:
        """Returns what to add to the priors of a batch's targets. Both are [rows, 1]."""
        pairs = self._pairs(priors, target)
        return self._reranker.corrections(pairs.evidence, pairs.overrides)[:, None]

    def traceable_corrections(self, priors: jax.Array, target: dict[str, jax.Array]) -> jax.Array:
        """Returns what `corrections` does, as one JAX function that an export can trace."""
        return _final_corrections(self._reranker.weights, self._pairs(priors, target))[:, None]

    def _pairs(self, priors: Array, target: dict[str, Array]) -> _Pairs:
        """Returns the evidence and the overrides of a batch's targets."""
        evidence = Evidence(priors[:, 0], target[REPEATS], target[AFFINITIES])
        codes = target["item"][:, 0]
        overrides = self._counts.overrides(codes, evidence.is_repeat, evidence.affinities)
        return _Pairs(evidence, overrides)
