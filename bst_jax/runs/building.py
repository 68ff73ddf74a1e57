"""From a config to its data set, its model, its trainer and its measure of ranking."""

from dataclasses import replace
from functools import cache, partial
from typing import Any

import jax
from ml_collections import ConfigDict

from bst_jax.config.checks import resolve
from bst_jax.data.batches.dataset import Dataset
from bst_jax.data.store.indexes import training_item_rows
from bst_jax.data.store.prepare import prepare_tables
from bst_jax.evaluation.ranking import RankingMeasure
from bst_jax.evaluation.top import DenseRanker
from bst_jax.families import family_of
from bst_jax.model.click_model import ClickModel
from bst_jax.runs.parent import Parent, completed
from bst_jax.runs.start import Start
from bst_jax.scoring.scorer import Catalogue
from bst_jax.settings import PATH_KEYS
from bst_jax.training import devices
from bst_jax.training.compilation import reused
from bst_jax.training.optimizer import build_optimizers
from bst_jax.training.schedule import Schedule
from bst_jax.training.step import Params, Steps
from bst_jax.training.tables import large_tables, touched_tables
from bst_jax.training.trainer import CompiledSteps, Trainer


def build_trainer(config: ConfigDict, dataset: Dataset, start: Start | None = None) -> Trainer:
    """Without a `start`, its first weights are random."""
    family = family_of(config)
    train, model = family.train, family.model(dataset.batcher)
    family.parts.check_block_positions(dataset.batcher.histories.timed)
    last_step = Schedule(train, dataset.stream.steps_per_epoch).last_step

    def compile_steps() -> CompiledSteps:
        large = large_tables(model.tables, train.large_table_rows)
        splits_tables = bool(large) and jax.device_count() > 1
        optimizers = build_optimizers(train, dataset.batch_size, last_step, splits_tables)
        touched = touched_tables(model.tables, train.table_update, optimizers[1])
        return CompiledSteps(
            Steps(model, family.objective(model), *optimizers, train.clip_norm, touched, large)
        )

    # Runs that differ only in their seed or in when they stop can share their compiled steps.
    endless = replace(train, num_epochs=0, max_steps=0, patience=0, checkpoint_every_steps=0)
    sizes = (dataset.batch_size, 0 if train.schedule == "constant" else last_step)
    settings = repr((config.model.to_dict(), replace(endless, evaluate_test=False)))
    key = (family.identity(model), settings, config.data.max_history, *sizes)
    inherit = partial(start.inherited, family, model.tables, dataset.batcher) if start else None
    compiled = reused(key, compile_steps)
    trainer = Trainer(dataset, compiled, config.seed, train.steps_per_dispatch, inherit)
    trainer.require_memory()
    return trainer


def load_dataset(
    config: ConfigDict,
    *,
    events: Any = None,
    users: Any = None,
    items: Any = None,
    behaviour: Any = None,
    clicks: Any = None,
) -> Dataset:
    """Prepares the config's log, or takes it from the cache.

    The keyword arguments are pandas, Polars or Arrow tables, in place of the config's files.
    """
    config = completed(resolve(config))
    tables = given_tables(events, users, items, behaviour, clicks)
    family, parent = family_of(config), Parent.of(config)
    return family.dataset(prepare_tables(family.data, tables, parent.store if parent else None))


def given_tables(
    events: Any, users: Any, items: Any, behaviour: Any, clicks: Any
) -> dict[str, Any]:
    """The tables that were given, by the path keys whose place they take."""
    tables = zip(PATH_KEYS, (events, users, items, behaviour, clicks), strict=True)
    return {key: table for key, table in tables if table is not None}


def build_model(config: ConfigDict, dataset: Dataset) -> ClickModel:
    """The model that `bst_jax.main` trains, with tables sized for this data set."""
    family = family_of(resolve(config))
    model = family.model(dataset.batcher)
    family.parts.check_block_positions(dataset.batcher.histories.timed)
    return model


def build_ranking(config: ConfigDict, trainer: Trainer) -> RankingMeasure:
    """Without labels, and for a model that predicts none, the catalogue is always ranked."""
    family, batcher = family_of(config), trainer.dataset.batcher
    scorer, item_rows = family.scorer(trainer.model, {}), cache(training_item_rows)

    def network(params: Params) -> DenseRanker:
        shapes = trainer.state_shapes.params()
        whole = devices.to_host(params, trainer.split_arrays(params), shapes)
        scorer.params = jax.device_put(whole, jax.local_devices()[0])
        return scorer.network_ranker(batcher, Catalogue.of(batcher, item_rows(batcher.store)))

    wanted = not (family.predicts_labels and batcher.store.labelled)
    return RankingMeasure(batcher, family.train, network, wanted, family.affordable_scores)
