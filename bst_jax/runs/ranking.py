"""This module connects a run's model to the measure of how well it ranks the catalogue."""

from functools import cache

import jax
from ml_collections import ConfigDict

from bst_jax.data.store.indexes import training_item_rows
from bst_jax.evaluation.ranking import RankingMeasure
from bst_jax.evaluation.top import DenseRanker
from bst_jax.families import family_of
from bst_jax.scoring.scorer import Catalogue
from bst_jax.training import devices
from bst_jax.training.state import Params
from bst_jax.training.trainer import Trainer


def build_ranking(config: ConfigDict, trainer: Trainer) -> RankingMeasure:
    """Builds the measure of how well the trainer's model ranks the whole catalogue."""
    family = family_of(config)
    batcher = trainer.dataset.batcher
    scorer = family.scorer(trainer.model, {})
    cached_item_rows = cache(training_item_rows)

    def network_ranker(params: Params) -> DenseRanker:
        # Training splits large tables over the devices, but ranking needs them whole on one.
        shapes = trainer.state_shapes.params()
        whole_params = devices.to_host(params, trainer.split_arrays(params), shapes)
        scorer.params = jax.device_put(whole_params, jax.local_devices()[0])
        catalogue = Catalogue.from_store(batcher, cached_item_rows(batcher.store))
        return scorer.network_ranker(batcher, catalogue)

    # Without labels, and for a model that predicts none, ranking is the only useful measure.
    always_ranks = not (family.predicts_labels and batcher.store.labelled)
    return RankingMeasure(
        batcher, family.train, network_ranker, always_ranks, family.max_ranking_scores
    )
