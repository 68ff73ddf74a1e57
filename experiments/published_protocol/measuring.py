"""This module ranks the catalogue for all test users, with counts of the training events alone."""

from pathlib import Path

import numpy as np

from bst_jax.data.batches.baskets import excludes_seen
from bst_jax.data.batches.batcher import Batcher
from bst_jax.data.counting.known_baskets import KnownBaskets
from bst_jax.data.store.indexes import training_item_rows
from bst_jax.evaluation.held_out import HeldOutBaskets
from bst_jax.evaluation.list_metrics import metrics_by_user
from bst_jax.evaluation.rules import baselines
from bst_jax.evaluation.top import Ranker, top_columns
from bst_jax.families import family_of
from bst_jax.runs.stored import StoredRun
from bst_jax.scoring.catalogue import Catalogue
from bst_jax.second_stage.interface import SecondStage
from bst_jax.serving.saved import open_run

K = 10
RECALL = f"recall@{K}"
NDCG = f"ndcg@{K}"

ByUser = dict[str, np.ndarray]  # each test user's value of each metric


class PublishedProtocol:
    """A `PublishedProtocol` measures the networks of runs that share one log and one config.

    Args:
        run: Any of those runs.
        auxiliary: The folder of the finished auxiliary run.

    Attributes:
        known: The training events, which are all that the second stage and the rules count.
        second_stage: The auxiliary run's weights, with the counts of those events.
        baskets: Each user's test basket. Their history includes their validation events.
    """

    def __init__(self, run: StoredRun, auxiliary: Path) -> None:
        batcher: Batcher = family_of(run.config).batcher(run.store)
        self._batcher = batcher
        self._excludes_seen = excludes_seen(batcher)
        self.known = KnownBaskets(batcher.histories, before="valid")
        fitted = open_run(auxiliary).second_stage
        self.second_stage: SecondStage = fitted.with_counts(lambda: self.known, batcher)
        self.baskets = HeldOutBaskets(batcher, "test", max_returning=run.store.user_count)

    def measure_run(self, folder: Path) -> tuple[ByUser, ByUser]:
        """Returns the metrics of a run's network with the second stage, and without it."""
        batcher = self._batcher
        catalogue = Catalogue.from_store(batcher, training_item_rows(batcher.store))
        network = open_run(folder).network.network_ranker(batcher, catalogue)
        model, _ = self.second_stage.rankers(network, batcher, "test")
        return self._measure(model), self._measure(network)

    def measure_rules(self) -> dict[str, ByUser]:
        """Returns the metrics of each simple rule, by its name."""
        return {name: self._measure(rule) for name, rule in baselines(self.known).items()}

    def _measure(self, ranker: Ranker) -> ByUser:
        top = top_columns(ranker, self.baskets.users, K, self._excludes_seen)
        return metrics_by_user(top, self.baskets.truth, (RECALL, NDCG))
