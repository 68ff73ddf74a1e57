"""The model that a run delivers: the weights that validation chose, caught up with the log."""

import logging
import shutil
import time
from functools import partial
from pathlib import Path

from ml_collections import ConfigDict

from bst_jax.config.checks import resolve
from bst_jax.config.overrides import flatten
from bst_jax.config.updates import catch_up_rates
from bst_jax.data.counting.known_baskets import KnownBaskets
from bst_jax.data.reading.times import describe
from bst_jax.data.store.events import EventStore
from bst_jax.families import family_of
from bst_jax.runs.building import build_trainer
from bst_jax.runs.folder import refit_checkpoints
from bst_jax.runs.held_out import stage_weights
from bst_jax.runs.staging import stage_of
from bst_jax.runs.start import Start
from bst_jax.settings import TrainSettings
from bst_jax.training import checkpoints, hosts
from bst_jax.training.loop import Loop

logger = logging.getLogger(__name__)


def catch_up(
    config: ConfigDict, workdir: Path, held_out: EventStore, whole: EventStore, metrics: dict
) -> dict:
    """Refits the staged weights, which were trained on `held_out` and have these metrics."""
    logger.info("Refitting on the whole log")
    start = Start(stage_of(workdir) / "weights", workdir / "checkpoints", held_out)
    saved_in, keys = refit_checkpoints(workdir, metrics["steps"]), flatten(config)
    if hosts.is_lead():
        for stale in set(start.checkpoints.glob("refit-*")) - {saved_in}:
            shutil.rmtree(stale)
        checkpoints.remove_unfinished(saved_in)
    hosts.wait_for_all("refit")
    if not config.train.init_from or config.train.init_rows == "all":  # An update has these rates.
        keys |= catch_up_rates(keys, metrics["batch_size"])
    config = resolve(keys | {"train.init_rows": "new"})
    return refit(config, whole, start, start.second_stage(), workdir, saved_in)


def refit(
    config: ConfigDict,
    whole: EventStore,
    start: Start | None,
    second_stage: dict,
    workdir: Path,
    saved_in: Path,
) -> dict:
    """Trains on the store that holds nothing out, and stages the weights. Returns a record.

    The `second_stage` keeps its weights, which need held-out rows, and counts all rows anew.
    """
    started, family = time.perf_counter(), family_of(config)
    trainer = build_trainer(config, family.dataset(whole), start)
    stage = family.second_stage(second_stage)
    loop = Loop(trainer, TrainSettings.of(config.train), workdir, saved_in=saved_in)
    loop.run()
    batcher, stream = trainer.dataset.batcher, trainer.dataset.stream
    stage = stage.counting(partial(KnownBaskets, batcher.histories, "test"), batcher)
    stage_weights(workdir, trainer, loop.best_params, stage)
    return {
        "trained_until": describe(whole.schema.end),
        "whole_pass": loop.progress.step >= stream.steps_per_epoch,
        "steps": loop.progress.step,
        "examples": round(loop.progress.step * stream.rows_per_step),
        "resumed_from_step": loop.resumed_from_step,
        "seconds": time.perf_counter() - started,
    }
