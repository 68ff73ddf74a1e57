"""This module measures an update's parent on the update's own held-out rows.

The parent is the run that `train.init_from` names. Scoring both models on the same rows tells
the user whether the update is better than the model that it would replace.
"""

from dataclasses import replace

import numpy as np
from ml_collections import ConfigDict

from bst_jax.config.checks import resolve
from bst_jax.config.overrides import flatten
from bst_jax.core.batch import UNKNOWN
from bst_jax.data.batches.baskets import excludes_seen
from bst_jax.data.batches.dataset import Dataset
from bst_jax.data.store.events import EventStore
from bst_jax.evaluation.requests import Requests
from bst_jax.evaluation.rows import ITEM_AND_POSITION, ITEM_RATE, Evaluation
from bst_jax.families import family_of
from bst_jax.runs.building import build_trainer
from bst_jax.runs.measuring import FittedModel, Measurements, evaluate_split
from bst_jax.runs.parent import Parent
from bst_jax.runs.ranking import build_ranking
from bst_jax.training import checkpoints

# An update may change these keys, but the parent's model is scored with the values that it had.
_KEYS_FROM_PARENT = ("data.max_history", "data.history", "train.large_table_rows")
# These metrics are about the simple rules, which the update's own metrics report already.
_RULE_METRICS = ("auc_gain", f"{ITEM_RATE}_auc", f"{ITEM_AND_POSITION}_auc")


def measure_parent(
    parent: Parent, config: ConfigDict, dataset: Dataset, update: Measurements
) -> dict:
    """Returns the parent's metrics by split, with the intervals of the update's gains over them.

    The parent's model gets the same histories, negatives and catalogue as the update's.

    Args:
        parent: The run that the update started from.
        config: The update's final config.
        dataset: The update's data set.
        update: What was measured of the update's model.
    """
    config = _config_for_parent(parent, config, dataset)
    family = family_of(config)
    store = _with_parent_vocabularies(dataset.store, parent.store)
    trainer = build_trainer(config, family.dataset(store))

    shapes = trainer.state_shapes.params()
    params, _ = checkpoints.load(parent.warm_start.weights, shapes, trainer.split_arrays(shapes))
    params = family.adapt_params(params, parent.store, dataset.store)
    ranking = build_ranking(config, trainer)
    model = FittedModel(params, family.second_stage(parent.warm_start.second_stage()))

    metrics = {}
    for name in update.evaluations:
        evaluation = evaluate_split(config, trainer, model, name, update.attention)
        metrics[name] = _metrics_with_gains(evaluation, update, dataset, name)
        if name in update.user_rankings and ranking.can_measure(name):
            ranker, _ = model.second_stage.rankers(ranking.network(params), ranking.batcher, name)
            metrics[name]["ranking"] = ranking.compare_with(
                update.user_rankings[name], ranker, name
            )
    return metrics


def _config_for_parent(parent: Parent, config: ConfigDict, dataset: Dataset) -> ConfigDict:
    """Returns the update's config, changed so that it builds the parent's model."""
    keys = flatten(config)
    keys |= {key: parent.config[key] for key in _KEYS_FROM_PARENT}
    # Under "auto", the two models could be ranked on different catalogues.
    keys["data.seen"] = "exclude" if excludes_seen(dataset.batcher) else "include"
    keys["train.init_rows"] = "all"  # Its data set has no training row that is new to it.
    return resolve(keys)


def _metrics_with_gains(
    parent_evaluation: Evaluation, update: Measurements, dataset: Dataset, split_name: str
) -> dict:
    """Returns the parent's metrics on one split, with the intervals of the update's gains."""
    update_evaluation = update.evaluations[split_name]
    metrics = {
        name: value
        for name, value in parent_evaluation.metrics.items()
        if name not in _RULE_METRICS
    }
    parent_scores = parent_evaluation.scores[:, 0]  # The first label is the main one.
    metrics["model_gain"] = {"auc": update_evaluation.auc_gain_over(parent_scores)}
    if "requests" in metrics:
        metrics["requests"] |= Requests(dataset.splits[split_name]).gains_over(
            update_evaluation.main_logits,
            parent_evaluation.main_logits,
            dataset.batcher.histories,
            update.attention,
        )
    return metrics


def _with_parent_vocabularies(store: EventStore, parent_store: EventStore) -> EventStore:
    """Returns the update's events as the parent's model sees them.

    An update gives its new ids and values the codes after the parent's. So a code from the parent's
    first free one on is unknown to the parent.
    """
    arrays = dict(store.arrays)
    fields = dict(store.schema.fields)
    for field in store.vocabulary_fields:
        fields[field] = replace(fields[field], rows=parent_store.table_rows(field))
        names = [f"{field}_codes"]
        if field in store.schema.ready_made:
            names.append(f"past_{field}")
        for name in names:
            codes = store.arrays[name]
            arrays[name] = np.where(codes < parent_store.first_free_code(field), codes, UNKNOWN)

    # The item trends count the training rows, so the parent gets only those that it trained on.
    splits = dict(store.schema.splits)
    parent_train_rows = store.train_rows[store.already_trained(store.train_rows)]
    if store.labels.take(parent_train_rows).any():
        arrays["train_rows"] = parent_train_rows
        splits["train"] = parent_store.schema.splits["train"]

    schema = replace(
        store.schema, fields=fields, splits=splits, earlier_rows=parent_store.schema.earlier_rows
    )
    return store.replacing(arrays=arrays, schema=schema)
