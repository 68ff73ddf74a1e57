"""What a family may fit after its network, on the validation rows."""

from collections.abc import Callable
from typing import Self

import numpy as np

from bst_jax.data.batches.batcher import Batcher
from bst_jax.data.batches.examples import Split
from bst_jax.data.counting.known_baskets import KnownBaskets
from bst_jax.evaluation.ranking import RankingMeasure
from bst_jax.evaluation.top import DenseRanker, Ranker
from bst_jax.scoring.scorer import Scorer


class SecondStage:
    """This one leaves the network's scores as they are. No method changes its object."""

    def fitted(self, network: Callable[[], DenseRanker], ranking: RankingMeasure) -> Self:
        """One that was loaded is fitted on from its weights."""
        return self

    def counting(self, known: Callable[[], KnownBaskets], batcher: Batcher) -> Self:
        """With the counts of these baskets."""
        return self

    def logits(self, of_network: np.ndarray, split: Split, batcher: Batcher) -> np.ndarray:
        """For all the examples of a held-out split."""
        return of_network

    def rankers(
        self, network: DenseRanker, batcher: Batcher, split: str
    ) -> tuple[Ranker, dict[str, Ranker]]:
        """For a held-out split: the whole model's, and each stage's alone."""
        return network, {}

    def served(self, network: Scorer, batcher: Batcher) -> tuple[Scorer, Batcher]:
        return network, batcher

    def arrays(self) -> dict[str, np.ndarray]:
        """What is kept beside the network's weights, for `Family.second_stage`."""
        return {}
