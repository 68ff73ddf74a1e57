"""One run, from a config to its folder of results."""

import contextlib
import itertools
import logging
import math
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from ml_collections import ConfigDict

from bst_jax.config.checks import resolve, with_encoder_located
from bst_jax.config.recipes import changed_keys
from bst_jax.core import files
from bst_jax.core.errors import UserError
from bst_jax.data.cache import cache_root
from bst_jax.data.store.events import EventStore
from bst_jax.data.store.prepare import prepare_tables, prepare_with_whole
from bst_jax.data.store.titles import titles_of
from bst_jax.evaluation.metrics import metric_named
from bst_jax.families import family_of
from bst_jax.reports.run_report import model_warnings, render_run_report
from bst_jax.reports.shown_lists import shown_tables
from bst_jax.runs import folder as run_folder
from bst_jax.runs import staging
from bst_jax.runs.building import build_ranking, build_trainer, given_tables
from bst_jax.runs.earlier_model import earlier_metrics
from bst_jax.runs.held_out import Measured, train_and_measure
from bst_jax.runs.migrations import predates_requests
from bst_jax.runs.parent import Parent, completed
from bst_jax.runs.provenance import changed_code, code_digest, commit, own_code_record
from bst_jax.runs.refit import catch_up
from bst_jax.runs.stored import Stamp, StoredRun, settings_digest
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
    behaviour: Any = None,
    clicks: Any = None,
) -> dict:
    """Trains, or goes on from the folder's last checkpoint. Returns what `metrics.json` holds.

    The keyword arguments are pandas, Polars or Arrow tables, in place of the config's files.
    """
    tables = given_tables(events, users, items, behaviour, clicks)
    return train_until(math.inf, config, Path(workdir).expanduser(), tables)


@explaining_exhaustion()
def train_until(
    validations: float, config: ConfigDict, workdir: Path, tables: dict, held: bool = False
) -> dict:
    """`train_and_evaluate`, but a run that has not ended by then pauses, and has no metrics.

    With `held`, the caller has locked the folder of an unfinished run.
    """
    started = time.perf_counter()
    stored = StoredRun(workdir)
    config, parent = _settled(config, stored)
    family, earlier = family_of(config), parent.store if parent else None
    if predates_requests(stored.kept):
        store = delivered = run_folder.store_as_begun(stored, config, tables)
    elif config.train.refit:
        store, delivered = prepare_with_whole(family.data, tables, earlier)
    else:
        store = delivered = prepare_tables(family.data, tables, earlier)
    dataset, code = family.dataset(store), {"code": code_digest(config), "commit": commit()}
    cache_compilations(cache_root(config.data.cache_dir) / "compiled")
    trainer = build_trainer(config, dataset, parent.start if parent else None)
    record, schema = parent.record() if parent else {}, store.schema
    inputs = (schema.content, len(store.users), own_code_record(config), record.get("weights"))
    stamp = Stamp(*inputs, stored.kept, schema.spelling)
    finished = hosts.is_lead() and run_folder.holds_finished(workdir, config, stamp, delivered)
    if hosts.from_lead(finished):
        logger.info("This run is finished already.")
        _warn(stored.metrics, config)
        return files.read_json(workdir / "metrics.json")
    ranking = build_ranking(config, trainer)
    with staging.locked(workdir) if hosts.is_lead() and not held else contextlib.nullcontext():
        if hosts.is_lead():
            run_folder.claim(workdir, config, stamp)
            checkpoints.remove_unfinished(workdir / "checkpoints")
        hosts.wait_for_all("claimed")
        stage = family.second_stage(parent.start.second_stage() if parent else None)
        measured = train_and_measure(config, workdir, trainer, ranking, stage, validations)
        if measured is None:
            return {}
        del trainer, ranking, stage  # The next models need their memory.
        metrics: dict = measured.metrics | code
        if parent:
            metrics["parent"] = record | earlier_metrics(parent, config, dataset, measured)
        if config.train.refit:
            metrics["refit"] = catch_up(config, workdir, store, delivered, metrics)
        if hosts.is_lead():
            titles = partial(titles_of, data=family.data, tables=tables)
            lists = shown_tables(measured.shown, store.tables["item"]["value"], titles)
            measured.report["lists"] = lists
            _publish(config, stamp, workdir, measured, metrics, delivered, started)
        hosts.wait_for_all("results")
        _warn(metrics, config)
        return metrics


def _settled(config: ConfigDict, stored: StoredRun) -> tuple[ConfigDict, Parent | None]:
    """The config that this folder's run has. What cannot work is refused before a log is read."""
    checkpoints.refuse_unusable_path(workdir := stored.folder)
    config = run_folder.as_begun(stored, with_encoder_located(resolve(config)))
    if parent := Parent.of(config):
        if workdir.resolve().is_relative_to(parent.folder.resolve()):
            raise UserError(
                f"{parent.folder} is train.init_from, which stays as it is. Give another --workdir."
            )
        if not predates_requests(stored.kept):
            given, config = config, completed(config)
            if taken := changed_keys(config, given):
                listed = ", ".join(f"{key}={value}" for key, value in taken.items())
                logger.info("As an update of %s, this run has %s.", parent.folder, listed)
    metric_named(config.train.select_by)
    if stored.begun and (changed := changed_code(stored, config, training=True)):
        raise UserError(
            f"The code has changed since the run in {workdir} was trained: {', '.join(changed)}. "
            "Give another --workdir, or restore that code."
        )
    return config, parent


def _warn(metrics: dict, config: ConfigDict) -> None:
    for warning in model_warnings(metrics, config.model.even_attention):
        logger.warning("Warning: %s", warning)


def _publish(
    config: ConfigDict,
    stamp: Stamp,
    workdir: Path,
    measured: Measured,
    metrics: dict,
    store: EventStore,
    started: float,
) -> None:
    warnings = measured.warnings + model_warnings(metrics, config.model.even_attention)
    report = render_run_report(config.to_dict(), metrics, warnings, **measured.report)
    with staging.staged(workdir) as stage, files.writing(workdir):
        staging.keep_store(stage, store)
        for name, parts in measured.tables.items():
            _write_parts(stage / name, iter(parts))
        files.write_json(stage / "validations.json", measured.validations)
        files.write_text(stage / "report.html", report)
        files.write_json(stage / "config.json", config.to_dict())
        stamp.write(stage)
        metrics["settings"] = settings_digest(stage)
        metrics["total_seconds"] = time.perf_counter() - started
        files.write_json(stage / "metrics.json", metrics)


def _write_parts(path: Path, parts: Iterator[pa.Table]) -> None:
    first = next(parts)
    with path.open("wb") as file, pq.ParquetWriter(file, first.schema) as writer:
        for part in itertools.chain([first], parts):
            writer.write_table(part)
