"""A second stage is whatever a model family fits after its network, on the validation rows.

A run calls these methods for every *family*, or kind of model. Only the next-item model has a
second stage, which corrects its logits with counts from the log. The others use the base class,
which changes nothing. A *basket* is one user's positive events at one timestamp, such as the lines
of an order.
"""

from collections.abc import Callable
from functools import partial
from typing import Self

import numpy as np

from bst_jax.data.batches.batcher import Batcher
from bst_jax.data.batches.examples import Split
from bst_jax.data.counting.known_baskets import KnownBaskets
from bst_jax.data.store.events import EventStore
from bst_jax.evaluation.ranking import RankingMeasure
from bst_jax.evaluation.top import FullRanker, Ranker
from bst_jax.scoring.scorer import Scorer


class SecondStage:
    """This base class leaves the network's scores as they are.

    A second stage is immutable: `fitted` and `with_counts` return a new one. Their costly arguments
    are passed as functions, so that a stage that does not need them never computes them.
    """

    def fitted(self, network: Callable[[], FullRanker], ranking: RankingMeasure) -> Self:
        """Returns the stage fitted on the validation rows.

        A stage that has weights keeps them, and takes only its counts anew. An update may have
        just a few validation rows, and a fit on those would undo the one on many.

        Args:
            network: It returns the trained network's ranker of the catalogue.
            ranking: It gives the log's batcher, and the baskets that may be counted.
        """
        return self

    def with_counts(self, known: Callable[[], KnownBaskets], batcher: Batcher) -> Self:
        """Returns the stage with the same weights, and with the counts of the `known` baskets."""
        return self

    def with_room(self, store: EventStore) -> Self:
        """Returns a stage that takes all of the store's item codes, and the new ones as unknown."""
        return self

    def after_learning(self, batcher: Batcher) -> Self:
        """Returns the stage with counts that include all the rows that the network has learned."""
        # A run without a refit delivers the counts of its validation rows too, so those stay.
        return self.with_counts(partial(KnownBaskets, batcher.histories, "test"), batcher)

    def logits(self, network_logits: np.ndarray, split: Split, batcher: Batcher) -> np.ndarray:
        """Returns the final logits of all of a held-out split's examples, given the network's."""
        return network_logits

    def rankers(
        self, network: FullRanker, batcher: Batcher, split: str
    ) -> tuple[Ranker, dict[str, Ranker]]:
        """Returns the whole model's ranker for a held-out split, and single stages' by name."""
        return network, {}

    def for_serving(self, network: Scorer, batcher: Batcher) -> tuple[Scorer, Batcher]:
        """Returns the scorer of the whole model, and a batcher that makes the inputs it needs."""
        return network, batcher

    def arrays(self) -> dict[str, np.ndarray]:
        """Returns the arrays to store beside the network's weights, for `Family.second_stage`."""
        return {}
