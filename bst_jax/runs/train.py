"""One run, from a config to its folder of results."""

import contextlib
import logging
import math
import shutil
import time
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
from ml_collections import ConfigDict

from bst_jax.core import files
from bst_jax.runs import folder as run_folder
from bst_jax.runs import staging
from bst_jax.reports.run_report import render_run_report
from bst_jax.runs.building import dataset_of
from bst_jax.runs.building import given_tables
from bst_jax.families.parts import build_encoder
from bst_jax.runs.parent import Parent
from bst_jax.runs.start import Start
from bst_jax.runs.building import build_trainer
from bst_jax.config.checks import resolve, with_encoder_located
from bst_jax.config.identity import changed_keys
from bst_jax.data.cache import cache_root
from bst_jax.data.store.events import EventStore
from bst_jax.data.store.prepare import log_digest, prepare_tables, prepare_with_whole
from bst_jax.reports.run_report import model_warnings
from bst_jax.runs.earlier_model import earlier_metrics
from bst_jax.core.errors import UserError
from bst_jax.runs.held_out import Measured
from bst_jax.runs.held_out import scored_splits
from bst_jax.runs.held_out import train_and_measure
from bst_jax.runs.provenance import changed_code
from bst_jax.runs.provenance import code_digest
from bst_jax.runs.provenance import commit
from bst_jax.runs.provenance import own_code_record
from bst_jax.evaluation.ranking import RankingMeasure
from bst_jax.runs.refit import refit
from bst_jax.runs.refit import refit_config
from bst_jax.settings import DataSettings, TrainSettings
from bst_jax.training import checkpoints, hosts
from bst_jax.training.compilation import cache_compilations
from bst_jax.training.memory import explaining_exhaustion

logger = logging.getLogger(__name__)


def train_and_evaluate(
    config: ConfigDict,
    workdir: str | Path,
    *,
    events: Any = None,
    users: Any = None,
    items: Any = None,
) -> dict:
    """Trains, or goes on from the folder's last checkpoint. Returns what `metrics.json` holds.

    `events`, `users` and `items` are pandas, Polars or Arrow tables, in place of files.
    """
    tables = given_tables(events, users, items)
    return train_until(math.inf, config, Path(workdir).expanduser(), tables)


@explaining_exhaustion()
def train_until(validations: float, config: ConfigDict, workdir: Path, tables: dict) -> dict:
    """`train_and_evaluate`, but a run that has not ended by then pauses, and has no metrics."""
    started = time.perf_counter()
    config, parent = _settled(config, workdir)
    data = DataSettings.of(config.data)
    earlier = parent.store if parent else None
    if config.train.refit:
        store, delivered = prepare_with_whole(data, tables, earlier)
    else:
        begun = run_folder.store_as_begun(workdir, config, partial(log_digest, data, tables))
        store = delivered = begun or prepare_tables(data, tables, earlier)
    dataset, code = dataset_of(config, store), {"code": code_digest(config), "commit": commit()}
    cache_compilations(cache_root(config.data.cache_dir) / "compiled")
    trainer = build_trainer(config, dataset, parent.start if parent else None)
    record = parent.record() if parent else {}
    inputs = run_folder.inputs_of(store, own_code_record(config), record.get("weights"))
    finished = hosts.is_lead() and run_folder.holds_finished(workdir, config, inputs, delivered)
    if hosts.from_lead(finished):
        logger.info("This run is finished already.")
        return _with_warnings(files.read_json(workdir / "metrics.json"), config)
    ranking = RankingMeasure(trainer, TrainSettings.of(config.train))
    with staging.locked(workdir) if hosts.is_lead() else contextlib.nullcontext():
        if hosts.is_lead():
            run_folder.claim(workdir, config, inputs)
            checkpoints.remove_unfinished(workdir / "checkpoints")
        hosts.wait_for_all("claimed")
        measured = train_and_measure(config, workdir, trainer, ranking, validations)
        if measured is None:
            return {}
        del trainer, ranking  # The next models need their memory.
        metrics: dict = measured.metrics | code
        if parent:
            splits = scored_splits(config, dataset)
            metrics["parent"] = record | earlier_metrics(parent, config, dataset, splits)
        if config.train.refit:
            metrics["refit"] = _refit(config, workdir, store, delivered, metrics)
        if hosts.is_lead():
            _publish(config, workdir, measured, metrics, delivered, started)
        hosts.wait_for_all("results")
        return _with_warnings(metrics, config)


def _settled(config: ConfigDict, workdir: Path) -> tuple[ConfigDict, Parent | None]:
    """The config that this folder's run has. What cannot work is refused before a log is read."""
    checkpoints.refuse_unusable_path(workdir)
    config = run_folder.as_begun(workdir, with_encoder_located(resolve(config)))
    if parent := Parent.of(config):
        if workdir.resolve().is_relative_to(parent.folder.resolve()):
            raise UserError(
                f"{parent.folder} is train.init_from, which stays as it is. Give another --workdir."
            )
        if run_folder.version_of(workdir) == run_folder.FORMAT_VERSION:
            given, config = config, parent.update_config(config)
            if taken := changed_keys(config, given):
                listed = ", ".join(f"{key}={value}" for key, value in taken.items())
                logger.info("As an update of %s, this run has %s.", parent.folder, listed)
    build_encoder(config.model)
    if run_folder.holds_work(workdir) and (changed := changed_code(workdir, config, training=True)):
        raise UserError(
            f"The code has changed since the run in {workdir} was trained: {', '.join(changed)}. "
            "Give another --workdir, or restore that code."
        )
    return config, parent


def _refit(
    config: ConfigDict, workdir: Path, held_out: EventStore, whole: EventStore, metrics: dict
) -> dict:
    logger.info("Refitting on the whole log")
    start = Start(staging.stage_of(workdir) / "weights", workdir / "checkpoints", held_out)
    saved_in = run_folder.refit_checkpoints(workdir, metrics["steps"])
    if hosts.is_lead():
        for stale in set(start.checkpoints.glob("refit-*")) - {saved_in}:
            shutil.rmtree(stale)
        checkpoints.remove_unfinished(saved_in)
    hosts.wait_for_all("refit")
    return refit(refit_config(config, metrics["batch_size"]), whole, start, workdir, saved_in)


def _with_warnings(metrics: dict, config: ConfigDict) -> dict:
    for warning in model_warnings(metrics, config.model.even_attention):
        logger.warning("Warning: %s", warning)
    return metrics


def _publish(
    config: ConfigDict,
    workdir: Path,
    measured: Measured,
    metrics: dict,
    store: EventStore,
    started: float,
) -> None:
    warnings = measured.warnings + model_warnings(metrics, config.model.even_attention)
    report = render_run_report(config.to_dict(), metrics, warnings=warnings, **measured.report)
    with staging.staged(workdir) as stage, files.writing(workdir):
        staging.keep_store(stage, store)
        for name, table in measured.tables.items():
            with (stage / name).open("wb") as file:
                pq.write_table(table, file)
        files.write_json(stage / "validations.json", measured.validations)
        files.write_text(stage / "report.html", report)
        run_folder.write_config(stage, workdir, config)
        metrics["settings"] = run_folder.settings_digest(stage)
        metrics["total_seconds"] = time.perf_counter() - started
        files.write_json(stage / "metrics.json", metrics)
