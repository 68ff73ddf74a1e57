"""From a config and its data set to the trainer."""

from dataclasses import replace
from functools import partial

import jax
from ml_collections import ConfigDict

from bst_jax.build.imports import imported
from bst_jax.build.model import model_for
from bst_jax.build.optimizers import build_optimizers
from bst_jax.build.start import Start
from bst_jax.data.batches.dataset import Dataset
from bst_jax.errors import UserError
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
