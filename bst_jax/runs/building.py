"""From a config and its data set to the trainer."""

from typing import Any
from ml_collections import ConfigDict
from bst_jax.core.imports import imported
from bst_jax.families.parts import build_encoder
from bst_jax.runs.parent import Parent
from bst_jax.config.checks import resolve
from bst_jax.data.batches.batcher import Batcher
from bst_jax.data.batches.dataset import Dataset
from bst_jax.data.batches.timeline_batchers import NextItemBatcher, TimelineBatcher
from bst_jax.data.derived.crosses import Crosses
from bst_jax.data.derived.interface import DerivedFeature
from bst_jax.data.derived.positions import Clock, Era, EventsBack, TimeGap
from bst_jax.data.derived.trends import ItemTrends
from bst_jax.data.store.events import EventStore
from bst_jax.data.store.prepare import prepare_tables
from bst_jax.core.errors import UserError
from bst_jax.model.interfaces import Traits
from bst_jax.settings import DataSettings, TrainSettings

from dataclasses import replace
from functools import partial

import jax
from ml_collections import ConfigDict

from bst_jax.core.imports import imported
from bst_jax.families.parts import model_for
from bst_jax.training.optimizer import build_optimizers
from bst_jax.runs.start import Start
from bst_jax.data.batches.dataset import Dataset
from bst_jax.core.errors import UserError
from bst_jax.model.click_model import ClickModel
from bst_jax.model.interfaces import Traits
from bst_jax.settings import TrainSettings
from bst_jax.training.compilation import reused
from bst_jax.training.losses import LOSSES, Objective, batch_loss, softmax_loss
from bst_jax.training.schedule import Schedule
from bst_jax.training.step import Steps
from bst_jax.training.tables import large_tables
from bst_jax.training.trainer import CompiledSteps, Trainer


def build_trainer(config: ConfigDict, dataset: Dataset, start: Start | None = None) -> Trainer:
    """Without a `start`, its first weights are random."""
    train, model = TrainSettings.of(config.train), model_for(config.model, dataset.batcher)
    last_step = Schedule(train, dataset.stream.steps_per_epoch).last_step

    def compile_steps() -> CompiledSteps:
        large = large_tables(model.tables, train.large_table_rows)
        splits_tables = bool(large) and jax.device_count() > 1
        optimizers = build_optimizers(train, dataset.batch_size, last_step, splits_tables)
        touched_only = train.table_update == "touched"
        steps = Steps(
            model, _objective(model, train), *optimizers, train.clip_norm, touched_only, large
        )
        return CompiledSteps(steps)

    # Runs that differ only in their seed or in when they stop can share their compiled steps.
    endless = replace(train, num_epochs=0, max_steps=0, patience=0, checkpoint_every_steps=0)
    decay_steps = last_step * (train.schedule != "constant")
    settings = repr((config.model.to_dict(), replace(endless, evaluate_test=False)))
    sizes = (dataset.batch_size, config.data.max_history, decay_steps)
    key: tuple = (
        settings,
        type(model.encoder),
        model.tables,
        model.labels,
        getattr(model, "items", 0),
        *sizes,
    )
    inherit = (
        partial(start.inherited, tables=model.tables, batcher=dataset.batcher) if start else None
    )
    compiled = reused(key, compile_steps)
    trainer = Trainer(dataset, compiled, config.seed, train.steps_per_dispatch, inherit)
    trainer.require_memory()
    return trainer


def _objective(model: ClickModel, train: TrainSettings) -> Objective:
    name, labels = train.loss, model.labels if len(model.labels) > 1 else ()
    if Traits.of(model.encoder).picks_from_catalogue:
        if name != "cross_entropy":
            raise UserError("The next-item model has a softmax as its loss. Unset train.loss.")
        return softmax_loss
    if name not in LOSSES and ":" not in name:
        raise UserError(
            f"train.loss cannot be {name!r}. Use one of: {', '.join(LOSSES)}; or module:function."
        )
    weights = dict(zip(labels, train.label_weights or [1.0] * len(labels), strict=False))
    return partial(batch_loss, LOSSES.get(name) or imported(name, "train.loss"), weights)







def load_dataset(
    config: ConfigDict, *, events: Any = None, users: Any = None, items: Any = None
) -> Dataset:
    """Prepares the config's log, or takes it from the cache.

    `events`, `users` and `items` are pandas, Polars or Arrow tables, in place of files.
    """
    config = resolve(config)
    if parent := Parent.of(config):
        config = parent.update_config(config)
    tables = given_tables(events, users, items)
    store = prepare_tables(DataSettings.of(config.data), tables, parent.store if parent else None)
    return dataset_of(config, store)


def given_tables(events: Any, users: Any, items: Any) -> dict[str, Any]:
    """By the path keys whose place they take."""
    tables = {"path": events, "users_path": users, "items_path": items}
    return {key: table for key, table in tables.items() if table is not None}


def dataset_of(config: ConfigDict, store: EventStore) -> Dataset:
    return Dataset(build_batcher(config, store), TrainSettings.of(config.train), config.seed)


def build_batcher(config: ConfigDict, store: EventStore) -> Batcher:
    data, model, derived = DataSettings.of(config.data), config.model, list[DerivedFeature]()
    timed = not store.facts["ready_made"]  # Ready-made histories hold no times.
    encoder = build_encoder(model)
    traits = Traits.of(encoder)
    if traits.reads_timeline:
        derived += [Clock()] * (model.position == "gap" and timed)
    elif model.position == "gap" and timed:
        derived.append(TimeGap(model.position_dim))
    elif model.position in ("gap", "index"):
        derived.append(EventsBack(model.position_dim, data.max_history))
    if traits.picks_from_catalogue:
        # Under a split by user, validation and test do not lie after the training period.
        derived += [Era(store, model.era_dim, data.split.by == "time")] if model.era_dim else []
        return _next_item_batcher(store, data, derived, encoder.context)
    if data.item_trends and timed:
        derived.append(ItemTrends(store, model.trend_dim))
    for reference in data.features.derived:
        derived.append(imported(str(reference), "data.features.derived", DerivedFeature)(store))
    derived.append(Crosses(store, data))
    if traits.reads_timeline:
        return TimelineBatcher(store, data, derived, encoder.context * timed)
    return Batcher(store, data, derived)


def _next_item_batcher(
    store: EventStore, data: DataSettings, derived: list[DerivedFeature], context: int
) -> Batcher:
    if store.facts["ready_made"]:
        raise UserError(
            "The next-item model needs a log of events, and this one has ready-made histories. "
            "Use the recipe :timeline."
        )
    if store.outcomes:
        raise UserError(
            "The next-item model predicts items, not outcomes. Unset data.columns.labels."
        )
    if data.item_trends or data.features.derived:
        raise UserError(
            "An item has one vector in the next-item model, whoever asks and when. Unset "
            "data.item_trends and data.features.derived."
        )
    return NextItemBatcher(store, data, derived, context)
