"""This module writes a trained run's weights, metrics, predictions and report to its folder.

It trains and measures nothing. Every file first goes to the staging folder (see `staging.py`),
so a failure on the way leaves the folder's earlier results as they were.

A store is a log that has been read, split and encoded. A second stage is the next-item model's
re-ranker, whose arrays are saved with the weights.
"""

import time
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from ml_collections import ConfigDict

from bst_jax.core import files
from bst_jax.data.store.events import EventStore
from bst_jax.data.store.titles import read_item_titles
from bst_jax.data.store.writing import write_store
from bst_jax.learning import stored
from bst_jax.learning.state import LearningState
from bst_jax.reports.run_report import model_warnings, render_run_report
from bst_jax.reports.shown_lists import shown_tables
from bst_jax.runs import staging
from bst_jax.runs.measuring import Measurements
from bst_jax.runs.stored import Stamp, settings_digest
from bst_jax.second_stage.interface import SecondStage
from bst_jax.settings import DataSettings
from bst_jax.training import checkpoints
from bst_jax.training.state import Params
from bst_jax.training.trainer import Trainer


class ResultFiles(NamedTuple):
    """This is the content of a finished run's files, apart from its weights and its config."""

    metrics: dict  # becomes metrics.json
    measurements: Measurements  # gives the Parquet files and validations.json
    report: str  # becomes report.html
    store: EventStore  # becomes store/; it maps ids to the staged weights' embedding rows


class Delivered(NamedTuple):
    """This is the model that a run delivers."""

    params: Params
    second_stage: SecondStage
    store: EventStore  # It maps ids to the weights' embedding rows.
    learning_state: LearningState | None  # None if the weights have never learned in rounds


def stage_weights(workdir: Path, trainer: Trainer, model: Delivered) -> None:
    """Saves a model's weights and its learning state in the staging folder. All hosts call it."""
    folder = staging.staging_folder(workdir)
    state = model.learning_state
    split = (state.steps if state else trainer).split_arrays(model.params)
    checkpoints.save(
        folder / "weights", model.params, split, host_arrays=model.second_stage.arrays()
    )
    if state:
        state.write(folder / stored.FOLDER)


def render_report(
    config: ConfigDict,
    metrics: dict,
    measurements: Measurements,
    data_warnings: list[str],
    store: EventStore,
    tables: dict[str, Any],
) -> str:
    """Returns the HTML of a run's report.

    Args:
        config: The run's final config.
        metrics: What `metrics.json` will hold.
        measurements: What was measured on the held-out rows.
        data_warnings: The warnings about the log.
        store: The store on which the model was measured.
        tables: The tables in memory that replace the config's files. The titles of the items in
            the report's example lists are looked up there.
    """
    look_up_titles = partial(read_item_titles, data=DataSettings.of(config.data), tables=tables)
    item_ids = store.tables["item"]["value"]
    lists = shown_tables(measurements.example_lists, item_ids, look_up_titles)
    warnings = data_warnings + model_warnings(metrics, config.model.even_attention)
    return render_run_report(
        config.to_dict(), metrics, warnings, lists=lists, **measurements.report_arguments
    )


def publish_results(
    workdir: Path, config: ConfigDict, stamp: Stamp, results: ResultFiles, start_time: float
) -> None:
    """Stages the remaining files, and then moves them and the staged weights into the folder.

    It adds two entries to `results.metrics`: `settings`, the digest of the config, and
    `total_seconds`, the time since the `time.perf_counter()` value `start_time`.
    """
    with staging.staged(workdir) as staged, files.writing(workdir):
        write_store(results.store, staged / "store")
        for file_name, chunks in results.measurements.tables.items():
            _write_parquet(staged / file_name, chunks)
        files.write_json(staged / "validations.json", results.measurements.validations)
        files.write_text(staged / "report.html", results.report)
        files.write_json(staged / "config.json", config.to_dict())
        stamp.write(staged)
        results.metrics["settings"] = settings_digest(staged)
        results.metrics["total_seconds"] = time.perf_counter() - start_time
        files.write_json(staged / "metrics.json", results.metrics)


def _write_parquet(path: Path, chunks: Iterable[pa.Table]) -> None:
    """Writes one table chunk by chunk, so that it never has to fit into memory."""
    remaining = iter(chunks)
    first = next(remaining)
    with path.open("wb") as file, pq.ParquetWriter(file, first.schema) as writer:
        writer.write_table(first)
        for chunk in remaining:
            writer.write_table(chunk)
