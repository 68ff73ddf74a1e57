"""The metrics that the model of `train.init_from` has on an update's own rows."""

from dataclasses import replace

import numpy as np
from ml_collections import ConfigDict

from bst_jax.config.checks import resolve
from bst_jax.config.overrides import flatten
from bst_jax.core.batch import UNKNOWN
from bst_jax.data.batches.baskets import excludes_seen
from bst_jax.data.batches.dataset import Dataset
from bst_jax.data.store.events import EventStore
from bst_jax.evaluation.attention import Attention
from bst_jax.evaluation.requests import Requests
from bst_jax.evaluation.rows import ITEM_AND_POSITION, ITEM_RATE, Evaluation
from bst_jax.families import family_of
from bst_jax.runs.building import build_ranking, build_trainer
from bst_jax.runs.held_out import Measured, evaluate_split
from bst_jax.runs.parent import Parent
from bst_jax.training import checkpoints

_OWN_KEYS = ("data.max_history", "data.history", "train.large_table_rows")


def earlier_metrics(parent: Parent, config: ConfigDict, dataset: Dataset, update: Measured) -> dict:
    """By split. The earlier model gets the same histories, negatives and catalogue."""
    keys = flatten(config) | {key: parent.config[key] for key in _OWN_KEYS}
    seen = "exclude" if excludes_seen(dataset.batcher) else "include"
    config = resolve(keys | {"train.init_rows": "all", "data.seen": seen})
    family = family_of(config)
    trainer = build_trainer(config, family.dataset(_in_codes_of(parent.store, dataset.store)))
    shapes = trainer.state_shapes.params()
    params, _ = checkpoints.load(parent.start.weights, shapes, trainer.split_arrays(shapes))
    params = family.inherited(params, parent.store, dataset.store)
    ranking = build_ranking(config, trainer)
    stage = family.second_stage(parent.start.second_stage())
    metrics = {}
    for name, own in update.evaluations.items():
        earlier = evaluate_split(trainer, params, stage, name, config, update.attention)
        metrics[name] = _with_gains(own, earlier, dataset, name, update.attention)
        if name in update.ranked_users and ranking.can_measure(name):
            whole, _ = stage.rankers(ranking.network(params), ranking.batcher, name)
            metrics[name]["ranking"] = ranking.compared(update.ranked_users[name], whole, name)
    return metrics


def _with_gains(
    own: Evaluation, earlier: Evaluation, dataset: Dataset, split: str, attention: Attention | None
) -> dict:
    """The earlier model's metrics, with the intervals of the update's gains over it."""
    of_rules = ("auc_gain", *(f"{rule}_auc" for rule in (ITEM_RATE, ITEM_AND_POSITION)))
    metrics = {key: value for key, value in earlier.metrics.items() if key not in of_rules}
    metrics["model_gain"] = {"auc": own.auc_gain_over(earlier.scores[:, 0], dataset.store)}
    if "requests" in metrics:
        metrics["requests"] |= Requests(dataset.splits[split]).gains_over(
            own.main_logits, earlier.main_logits, dataset.batcher.histories, attention
        )
    return metrics


def _in_codes_of(earlier: EventStore, store: EventStore) -> EventStore:
    """The store's events, with all that is new since `earlier` unknown and uncounted."""
    arrays, fields = dict[str, np.ndarray](), dict(store.schema.fields)
    coded = {"user": ["user_codes"], "item": ["item_codes"]}
    for feature in store.features:
        if feature.kind in ("categorical", "multi"):
            coded[feature.field] = [feature.field + ("_lists" if feature.holds_lists else "")]
    for field in store.schema.ready_made:
        coded[field].append(f"past_{field}")
    for field, names in coded.items():
        rows = earlier.table_rows(field)
        fields[field] = replace(fields[field], rows=rows)
        arrays |= {name: np.where(store[name] < rows, store[name], UNKNOWN) for name in names}
    training, splits = store.train_rows, dict(store.schema.splits)
    trained = training[store.already_trained(training)]
    if store.labels.take(trained).any():  # Trends count these.
        arrays["train_rows"], splits["train"] = trained, earlier.schema.splits["train"]
    schema = replace(
        store.schema, fields=fields, splits=splits, earlier_rows=earlier.schema.earlier_rows
    )
    return store.replacing(arrays=store.arrays | arrays, schema=schema)
