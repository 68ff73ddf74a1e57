"""The next-item model's counts and its rank model, from their fitting to a run's folder."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from bst_jax.core.chunks import map_in_chunks
from bst_jax.data.batches.batcher import Batcher
from bst_jax.data.batches.examples import Split
from bst_jax.data.counting.affinities import Affinities, Counts
from bst_jax.data.counting.known_baskets import KnownBaskets
from bst_jax.data.counting.period import period_of
from bst_jax.data.derived.repeats import RepeatCounts
from bst_jax.data.store.indexes import changes
from bst_jax.evaluation.ranking import HeldOutBaskets, RankingMeasure
from bst_jax.evaluation.top import DenseRanker, Ranker
from bst_jax.model.next_item.rank import Evidence, RankWeights
from bst_jax.scoring.scorer import Scorer
from bst_jax.second_stage import stored
from bst_jax.second_stage.candidates import Frequencies, Match
from bst_jax.second_stage.fitting import LEARNING_RATE, fit, idle
from bst_jax.second_stage.interface import SecondStage
from bst_jax.second_stage.scorer import Rank, TwoStageRanker, TwoStageScorer

logger = logging.getLogger(__name__)
FEWEST_BASKETS, MOST_PAIRS = 256, 8_000_000  # to fit on, if the log has them
_ROWS_AT_ONCE = 2**16


@dataclass(frozen=True)
class CountsAndRank(SecondStage):
    size: int  # of the candidates from each source
    seed: int
    network_learning_rate: float
    counts: Any = None  # `Counts`, once it is fitted
    weights: Any = None  # `RankWeights`, then too
    without_network: RankWeights | None = None  # They only show what counting does alone.

    def loaded(self, arrays: Mapping[str, np.ndarray]) -> Self:
        counts, weights = stored.from_arrays(arrays)
        return replace(self, counts=counts, weights=weights)

    def arrays(self) -> dict[str, np.ndarray]:
        return stored.to_arrays(self.counts, self.weights)

    def fitted(self, network: Callable[[], DenseRanker], ranking: RankingMeasure) -> Self:
        batcher, codes = ranking.batcher, ranking.batcher.store.item_codes
        most = min(max(ranking.affordable_users, FEWEST_BASKETS), MOST_PAIRS // (3 * self.size) + 1)
        baskets = HeldOutBaskets(batcher, "valid", most)
        logger.info("Fitting the second stage on %s baskets", f"{len(baskets.users):,}")
        known = ranking.known("valid")
        by_clock = _ends_before_validation(known, batcher)
        counts = Counts.of(known, batcher.store.table_rows("item"), by_clock)
        if not (len(baskets.users) or self.weights):
            logger.warning("Warning: no validation user has a past, so the second stage is idle.")
            return replace(self, counts=counts, weights=idle())
        rate = LEARNING_RATE
        if self.weights:  # An update moves these weights no faster than the network's.
            rate = min(rate, self.network_learning_rate)
        with_network = Match(network(), counts, codes)
        whole = fit(with_network, baskets, self.size, self.seed, self.weights, rate)
        without_network = Match(Frequencies(counts, codes), counts, codes)
        alone = fit(without_network, baskets, self.size, self.seed)
        return replace(self, counts=counts, weights=whole, without_network=alone)

    def counting(self, known: Callable[[], KnownBaskets], batcher: Batcher) -> Self:
        rows = batcher.store.table_rows("item")
        return replace(self, counts=Counts.of(known(), rows, self.counts.by_clock))

    def logits(self, of_network: np.ndarray, split: Split, batcher: Batcher) -> np.ndarray:
        examples, rank = split.all(), self._rank(self.weights, split.name)
        logits = map_in_chunks(np.asarray, of_network)
        affinities = Affinities(self.counts, batcher.histories.in_file_order)
        for start in range(0, len(logits), _ROWS_AT_ONCE):
            own = slice(start, start + _ROWS_AT_ONCE)
            items = batcher.store.items.take(examples.item_rows[own])
            pairs = batcher.pairs_of(examples.rows[own], items)
            known = RepeatCounts().values(pairs), affinities.values(pairs)
            evidence = Evidence(logits[own, 0], *known)
            floors = self.counts.floors(batcher.store.item_codes.take(items), evidence.is_repeat)
            logits[own, 0] += rank.corrections(evidence, floors, pairs.users)
        return logits

    def rankers(
        self, network: DenseRanker, batcher: Batcher, split: str
    ) -> tuple[Ranker, dict[str, Ranker]]:
        codes = batcher.store.item_codes

        def ranker(prior: DenseRanker, weights: RankWeights) -> Ranker:
            match = Match(prior, self.counts, codes)
            return TwoStageRanker(match, self._rank(weights, split), self.size)

        stages: dict[str, Ranker] = {"network": network}
        if self.without_network:
            stages["counts"] = ranker(Frequencies(self.counts, codes), self.without_network)
        return ranker(network, self.weights), stages

    def served(self, network: Scorer, batcher: Batcher) -> tuple[Scorer, Batcher]:
        scorer = TwoStageScorer(network, self.counts, Rank(self.weights), self.size)
        return scorer, batcher.adding(Affinities(self.counts, batcher.histories.in_file_order))

    def _rank(self, weights: RankWeights, split: str) -> Rank:
        """Weights that were loaded have not seen this run's validation baskets."""
        return Rank(weights, out_of_fold=split == "valid" and self.without_network is not None)


def _ends_before_validation(training: KnownBaskets, batcher: Batcher) -> bool:
    """Tells whether recent popularity is safe. Otherwise it counts other users' later events."""
    if batcher.data.split.by != "time":
        return False
    # The log's own split column need not follow the clock.
    store = batcher.store
    users = store.users.take(store.valid_rows)
    times = store.times.take(store.valid_rows)
    validation = period_of(times[changes(users, times)])
    return training.period.end <= validation.start
