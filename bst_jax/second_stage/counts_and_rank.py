"""This is the next-item model's `SecondStage`: item-to-item counts, and a model that re-ranks.

A run fits it after training the network, evaluates it, and stores it. Serving loads it again.

A *basket* is one user's positive events at one timestamp, such as the lines of an order. A *prior*
is an item's logit before the second stage corrects it. candidates.py lists the *sources* of
candidates.
"""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from bst_jax.core.chunks import map_in_chunks, row_chunks
from bst_jax.data.batches.batcher import Batcher
from bst_jax.data.batches.examples import Split
from bst_jax.data.counting.affinities import Affinities, Counts
from bst_jax.data.counting.known_baskets import KnownBaskets
from bst_jax.data.counting.period import training_precedes_validation
from bst_jax.data.derived.repeats import RepeatCounts
from bst_jax.data.store.events import EventStore
from bst_jax.evaluation.held_out import HeldOutBaskets
from bst_jax.evaluation.ranking import RankingMeasure
from bst_jax.evaluation.top import FullRanker, Ranker
from bst_jax.model.next_item.reranker import Evidence, RankWeights
from bst_jax.scoring.scorer import Scorer
from bst_jax.second_stage import stored
from bst_jax.second_stage.candidates import CandidateGenerator, FrequencyRanker
from bst_jax.second_stage.fitting import fit, identity_weights
from bst_jax.second_stage.interface import SecondStage
from bst_jax.second_stage.scorer import Reranker, TwoStageRanker, TwoStageScorer

logger = logging.getLogger(__name__)

MIN_BASKETS = 256  # The limit on time never cuts the fit to fewer baskets than this.
MAX_PAIRS = 8_000_000  # about the most (basket, candidate) pairs to fit on
_CANDIDATE_SOURCES = 3  # Each of these proposes up to `size` items; the trending ones are few.
_ROWS_PER_CHUNK = 2**16


@dataclass(frozen=True)
class CountsAndRank(SecondStage):
    """This second stage corrects the network's logits with count features.

    Attributes:
        size: The number of candidates from each source.
        seed: The run's seed.
        counts: The `Counts`, or None until the stage is fitted or loaded.
        weights: The `RankWeights`, or None until then.
        weights_without_network: Weights that were fitted on the priors of a `FrequencyRanker`. They
            show in the report what counting achieves alone, and are not stored.
    """

    size: int
    seed: int
    counts: Any = None
    weights: Any = None
    weights_without_network: RankWeights | None = None

    def loaded(self, arrays: Mapping[str, np.ndarray]) -> Self:
        """Returns the stage with the counts and the weights that a run has stored."""
        counts, weights = stored.from_arrays(arrays)
        return replace(self, counts=counts, weights=weights)

    def arrays(self) -> dict[str, np.ndarray]:
        """Returns the counts and the weights as arrays to store."""
        return stored.to_arrays(self.counts, self.weights)

    def fitted(self, network: Callable[[], FullRanker], ranking: RankingMeasure) -> Self:
        """Counts the training baskets. Weights that it lacks are fitted on the validation ones."""
        batcher = ranking.batcher
        if self.weights is not None:
            return self.with_counts(partial(ranking.known_baskets, "valid"), batcher)
        baskets = HeldOutBaskets(batcher, "valid", self._max_baskets(ranking))
        logger.info("Fitting the second stage on %s baskets", f"{len(baskets.users):,}")
        training_baskets = ranking.known_baskets("valid")
        by_clock = training_precedes_validation(batcher)
        counts = Counts.from_baskets(
            training_baskets, batcher.store.first_free_code("item"), by_clock
        )

        if not len(baskets.users):
            logger.warning(
                "Warning: no validation user has a history, so the second stage is idle."
            )
            return replace(self, counts=counts, weights=identity_weights())

        codes = batcher.store.item_codes
        generator = CandidateGenerator(network(), counts, codes)
        weights = fit(generator, baskets, self.size, self.seed)

        generator = CandidateGenerator(FrequencyRanker(counts, codes), counts, codes)
        weights_without_network = fit(generator, baskets, self.size, self.seed)
        return replace(
            self, counts=counts, weights=weights, weights_without_network=weights_without_network
        )

    def with_counts(self, known: Callable[[], KnownBaskets], batcher: Batcher) -> Self:
        """Returns the stage with the same weights, and with the counts of the `known` baskets."""
        code_count = batcher.store.first_free_code("item")
        return replace(self, counts=Counts.from_baskets(known(), code_count, self.counts.by_clock))

    def with_room(self, store: EventStore) -> Self:
        """Returns the stage with counts of 0 for the store's further item codes."""
        return replace(self, counts=self.counts.padded(store.table_rows("item")))

    def logits(self, network_logits: np.ndarray, split: Split, batcher: Batcher) -> np.ndarray:
        """Returns the corrected logits of all the examples of a held-out split."""
        store = batcher.store
        examples = split.all()
        reranker = self._reranker(self.weights, split.name)
        affinities = Affinities(self.counts, batcher.histories.in_file_order)
        logits = map_in_chunks(np.asarray, network_logits)  # a copy, on disk if it is large
        for chunk in row_chunks(len(logits), _ROWS_PER_CHUNK):
            items = store.items.take(examples.item_rows[chunk])
            pairs = batcher.make_pairs(examples.rows[chunk], items)
            evidence = Evidence(
                priors=logits[chunk, 0],
                repeats=RepeatCounts().values(pairs),
                affinities=affinities.values(pairs),
            )
            codes = store.item_codes.take(items)
            overrides = self.counts.overrides(codes, evidence.is_repeat, evidence.affinities)
            logits[chunk, 0] += reranker.corrections(evidence, overrides, pairs.users)
        return logits

    def rankers(
        self, network: FullRanker, batcher: Batcher, split: str
    ) -> tuple[Ranker, dict[str, Ranker]]:
        """Returns the ranker with both stages, and rankers by "network" or "counts" alone."""
        codes = batcher.store.item_codes

        def two_stage_ranker(prior: FullRanker, weights: RankWeights) -> Ranker:
            generator = CandidateGenerator(prior, self.counts, codes)
            return TwoStageRanker(generator, self._reranker(weights, split), self.size)

        stages_alone: dict[str, Ranker] = {"network": network}
        if self.weights_without_network is not None:
            frequencies = FrequencyRanker(self.counts, codes)
            stages_alone["counts"] = two_stage_ranker(frequencies, self.weights_without_network)
        return two_stage_ranker(network, self.weights), stages_alone

    def for_serving(self, network: Scorer, batcher: Batcher) -> tuple[Scorer, Batcher]:
        """Returns the scorer with both stages, and a batcher that adds the affinities for it."""
        scorer = TwoStageScorer(network, self.counts, Reranker(self.weights), self.size)
        affinities = Affinities(self.counts, batcher.histories.in_file_order)
        return scorer, batcher.with_pair_feature(affinities)

    def _max_baskets(self, ranking: RankingMeasure) -> int:
        """Returns how many validation baskets to fit on, within the limits of time and memory."""
        by_time = max(ranking.affordable_users, MIN_BASKETS)
        by_memory = MAX_PAIRS // (_CANDIDATE_SOURCES * self.size) + 1
        return min(by_time, by_memory)

    def _reranker(self, weights: RankWeights, split: str) -> Reranker:
        """Returns a reranker for a split, which is out of fold if it was fitted on that split."""
        # Only `fitted` sets `weights_without_network`. A loaded stage has not seen these baskets.
        was_fitted_here = self.weights_without_network is not None
        return Reranker(weights, out_of_fold=split == "valid" and was_fitted_here)
