"""The model that a run delivers: the weights that validation chose, caught up with the log."""

import time
from pathlib import Path

from ml_collections import ConfigDict

from bst_jax.config.checks import resolve
from bst_jax.config.overrides import flatten
from bst_jax.config.updates import catch_up_rates
from bst_jax.data.reading.times import describe
from bst_jax.data.store.events import EventStore
from bst_jax.families import family_of
from bst_jax.runs.building import build_trainer
from bst_jax.runs.staging import stage_of
from bst_jax.runs.start import Start
from bst_jax.settings import TrainSettings
from bst_jax.training import checkpoints
from bst_jax.training.loop import Loop


def refit_config(config: ConfigDict, batch_size: int) -> ConfigDict:
    """An update's rates are those of a catch-up already."""
    keys = flatten(config)
    if not config.train.init_from or config.train.init_rows == "all":
        keys |= catch_up_rates(keys, batch_size)
    return resolve(keys | {"train.init_rows": "new"})


def refit(
    config: ConfigDict, whole: EventStore, start: Start | None, workdir: Path, saved_in: Path
) -> dict:
    """Trains on the store that holds nothing out, and stages the weights. Returns a record."""
    started = time.perf_counter()
    trainer = build_trainer(config, family_of(config).dataset(whole), start)
    loop = Loop(trainer, TrainSettings.of(config.train), workdir, saved_in=saved_in)
    loop.run()
    params, stream = loop.best_params, trainer.dataset.stream
    checkpoints.save(stage_of(workdir) / "weights", params, trainer.split_arrays(params))
    return {
        "trained_until": describe(whole.schema.end),
        "whole_pass": loop.progress.step >= stream.steps_per_epoch,
        "steps": loop.progress.step,
        "examples": round(loop.progress.step * stream.rows_per_step),
        "resumed_from_step": loop.resumed_from_step,
        "seconds": time.perf_counter() - started,
    }
