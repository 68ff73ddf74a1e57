"""Scoring with both stages. A score depends on its user and item alone, whatever else is ranked."""

from functools import partial
from typing import NamedTuple

import jax
import numpy as np

from bst_jax.core.batch import AFFINITIES, REPEATS, Batch
from bst_jax.data.batches.batcher import Batcher
from bst_jax.data.counting.affinities import Counts, codes_of
from bst_jax.data.derived.interface import Located
from bst_jax.evaluation.top import Barred, Ranker, Top, UserBatch, highest_among
from bst_jax.model.next_item.rank import Evidence, RankWeights
from bst_jax.scoring.next_item import NextItemScorer
from bst_jax.scoring.scorer import Catalogue, Scorer, in_calls
from bst_jax.second_stage.candidates import Match
from bst_jax.second_stage.fitting import folds_of

_corrections = jax.jit(RankWeights.corrections)


class Rank(NamedTuple):
    weights: RankWeights
    # The users' baskets have fitted it, so each user gets the one member that left them out.
    out_of_fold: bool = False

    def corrections(
        self, evidence: Evidence, floors: np.ndarray, users: np.ndarray | None = None
    ) -> np.ndarray:
        """Returns what to add to the priors. No corrected logit lies below its floor."""
        each = in_calls(partial(_corrections, jax.device_put(self.weights)), evidence)
        if self.out_of_fold and users is not None:
            learned = each[np.arange(len(each)), folds_of(users)]
        else:
            learned = each.mean(1)
        return np.maximum(learned, floors - evidence.priors)


class TwoStageRanker:
    def __init__(self, match: Match, rank: Rank, size: int) -> None:
        self._match, self._rank, self._size = match, rank, size
        self.items, self.users_at_once = match.items, match.users_at_once

    def top(self, users: UserBatch, k: int, barred: Barred) -> Top:
        found, k = self._match.candidates(users, max(self._size, k), barred), min(k, self.items)
        corrections = self._rank.corrections(
            found.evidence, found.floors, users.users[found.owners]
        )
        places = found.owners, found.slots()
        shape = len(users), max(places[1].max(initial=0) + 1, k)
        columns, scores = np.full(shape, -1), np.full(shape, -np.inf, np.float32)
        columns[places], scores[places] = found.columns, found.evidence.priors + corrections
        return highest_among(columns, scores, k)


class TwoStageScorer(NextItemScorer):
    """Its batches have the field AFFINITIES."""

    stages = ("network", "second_stage")

    def __init__(self, network: Scorer, counts: Counts, rank: Rank, size: int) -> None:
        vars(self).update(vars(network))  # It shares the compiled functions.
        self._counts, self._rank, self._size = counts, rank, size

    def logits(self, batch: Batch) -> np.ndarray:
        priors = super().logits(batch)
        return priors + self._corrections(priors, batch)

    def parts_and_attention(self, batch: Batch) -> tuple[list[np.ndarray], np.ndarray | None]:
        (priors,), attention = super().parts_and_attention(batch)
        return [priors, self._corrections(priors, batch)], attention

    def ranker(self, batcher: Batcher, catalogue: Catalogue) -> Ranker:
        codes = codes_of(Located(batcher.store, catalogue.numbers))
        match = Match(self.network_ranker(batcher, catalogue), self._counts, codes)
        return TwoStageRanker(match, self._rank, self._size)

    def _corrections(self, priors: np.ndarray, batch: Batch) -> np.ndarray:
        evidence = Evidence(priors[:, 0], batch.target[REPEATS], batch.target[AFFINITIES])
        floors = self._counts.floors(np.asarray(batch.target["item"])[:, 0], evidence.is_repeat)
        return self._rank.corrections(evidence, floors)[:, None]
