"""This module connects a run's model to the measure of how well it ranks the catalogue."""

from functools import cache

from ml_collections import ConfigDict

from bst_jax.data.store.indexes import training_item_rows
from bst_jax.evaluation.ranking import RankingMeasure
from bst_jax.evaluation.top import FullRanker
from bst_jax.families import family_of
from bst_jax.scoring.catalogue import Catalogue
from bst_jax.scoring.placement import AllDevices
from bst_jax.training.state import Params
from bst_jax.training.trainer import Trainer


def build_ranking(config: ConfigDict, trainer: Trainer) -> RankingMeasure:
    """Builds the measure of how well the trainer's model ranks the whole catalogue."""
    family = family_of(config)
    batcher = trainer.dataset.batcher
    scorer = family.scorer(trainer.model, {})
    placement = AllDevices(trainer.steps.large_tables)
    cached_item_rows = cache(training_item_rows)

    def network_ranker(params: Params) -> FullRanker:
        catalogue = Catalogue.from_store(batcher, cached_item_rows(batcher.store))
        return scorer.placed_ranker(params, placement, batcher, catalogue)

    # Without labels, and for a model that predicts none, ranking is the only useful measure.
    always_ranks = not (family.predicts_labels and batcher.store.labelled)
    return RankingMeasure(
        batcher, family.train, network_ranker, always_ranks, family.max_ranking_scores
    )
