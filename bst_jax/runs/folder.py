"""A run's folder: whose it is, and whether a command may go on with it."""

import logging
import math
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
from ml_collections import ConfigDict

from bst_jax.config.checks import with_encoder_located
from bst_jax.config.overrides import flatten
from bst_jax.config.recipes import changed_keys, nearest_recipe
from bst_jax.core.errors import UserError
from bst_jax.core.files import digest, first_damaged, read_json, write_digests, write_json
from bst_jax.data.store.events import EventStore
from bst_jax.data.store.prepare import log_digest, prepare_tables
from bst_jax.runs import migrations
from bst_jax.runs.staging import OUTPUTS, keep_store, locked, stage_of, staged
from bst_jax.runs.stored import NEUTRAL_KEYS, Stamp, StoredRun
from bst_jax.settings import DataSettings

logger = logging.getLogger(__name__)
_LENGTH_KEYS = ("train.num_epochs", "train.max_steps")


def default_folder(stem: str, config: ConfigDict) -> Path:
    return Path("runs", f"{stem}-{digest(changed_keys(config))[:8]}")


def as_begun(run: StoredRun, config: ConfigDict) -> ConfigDict:
    """The config to go on with. A run keeps the defaults that it began with."""
    values = {key: run.config[key] for key in run.kept}
    for key in values.keys() & _LENGTH_KEYS:  # It can still be made longer.
        if config[key] != nearest_recipe(config)[key]:
            del values[key]
    begun = migrations.with_kept(config, values)
    if kept := changed_keys(begun, config):
        logger.warning(
            "Warning: an earlier release began %s, so it keeps %s. For today's model, give a new "
            "--workdir.",
            run.folder,
            ", ".join(f"{key}={value}" for key, value in kept.items()),
        )
    return begun


def store_as_begun(run: StoredRun, config: ConfigDict, tables: dict[str, Any]) -> EventStore:
    """For a run that keeps earlier defaults, since today's reader may read its log otherwise."""
    data = replace(DataSettings.of(config.data), spelling=run.stamp.spelling)
    extends(run, config)
    if not run.damage_in_store() and run.stamp.data == log_digest(data, tables):
        return run.store
    if config.train.init_from and run.damage_in_store():
        raise UserError(
            f"An earlier release began the update in {run.folder}, and split its log otherwise. "
            "Finish it with that release, or give a new --workdir."
        )
    return prepare_tables(data, tables)


def refit_checkpoints(folder: Path, steps: int) -> Path:
    """Named by the length of the training before it, since a run can be made longer."""
    return folder / "checkpoints" / f"refit-{steps}"


def _has_finished(run: StoredRun, config: ConfigDict, now: Stamp) -> bool:
    """Whether this very run has finished there. It refuses another run's folder."""
    folder = run.folder
    if not run.exists and (taken := [name for name in OUTPUTS if (folder / name).exists()]):
        raise UserError(
            f"{folder} is no run's folder: it has {taken[0]}, but no run.json. Give another "
            "--workdir."
        )
    if not (was := run.begun):
        return False
    if was.data != now.data:
        raise UserError(
            f"{folder} holds a run on data that has changed since. Give another --workdir.\n"
            f"  data: was {was.events:,} events (digest {was.data}), "
            f"now {now.events:,} ({now.data})"
        )
    if was.parent not in (None, now.parent):
        raise UserError(
            f"{folder} holds an update of other weights: the earlier run, "
            f"{config.train.init_from}, has changed since. Give another --workdir."
        )
    is_longer = extends(run, config)
    if was.events != now.events:
        raise UserError(
            f"An earlier release began {folder}, and read {was.events:,} events where this one "
            f"reads {now.events:,}. Give another --workdir."
        )
    return run.has_finished and not is_longer


def holds_finished(folder: Path, config: ConfigDict, stamp: Stamp, delivered: EventStore) -> bool:
    """Whether the run has finished there and is whole. It writes only to restore the store."""
    if not _has_finished(run := StoredRun(folder), config, stamp):
        return False
    if file := run.damage_in_store():
        logger.warning("%s is missing or damaged. Restoring the run's store.", file)
        with locked(folder), staged(folder) as stage:
            keep_store(stage, delivered)
    try:
        read_json(folder / "metrics.json")
        file = first_damaged(folder / "weights")
    except UserError:
        file = folder / "metrics.json"
    if file:
        logger.warning("%s is missing or damaged. Going on from the last checkpoint.", file)
    elif lost := list(_lost_results(folder)):
        logger.warning(
            "Missing or damaged: %s. To write the results again from the last checkpoint, delete "
            "metrics.json and repeat the command.",
            ", ".join(map(str, lost)),
        )
    return not file


def _lost_results(folder: Path) -> Iterator[Path]:
    if not (folder / "report.html").exists():
        yield folder / "report.html"
    if "test" in read_json(folder / "metrics.json"):
        try:
            with (folder / "predictions.parquet").open("rb") as file:
                pq.read_metadata(file)
        except (OSError, ValueError):
            yield folder / "predictions.parquet"


def claim(folder: Path, config: ConfigDict, stamp: Stamp) -> None:
    """Readies the folder for this run. A finished run keeps its config until it is replaced."""
    shutil.rmtree(stage_of(folder), ignore_errors=True)
    if not _has_finished(run := StoredRun(folder), config, stamp) and not run.has_finished:
        if run.begun and not run.damage_in_store():  # Today's format asks for its digests.
            write_digests(folder / "store")
        stamp.write(folder)
        write_json(folder / "config.json", config.to_dict())


def extends(run: StoredRun, config: ConfigDict) -> bool:
    """Whether the config trains the run longer, or adds its test or refit. Other changes raise."""
    old, new = (flatten(with_encoder_located(own)) for own in (run.config, config))
    old, new = ({key: side.get(key, "unset") for key in old | new} for side in (old, new))
    changed = [key for key in old if old[key] != new[key] and key not in NEUTRAL_KEYS]
    more = [key for key in ("train.evaluate_test", "train.refit") if new[key]]
    if new["train.schedule"] == "constant":  # Any other schedule depends on the run's length.
        more += [key for key in _LENGTH_KEYS if (new[key] or math.inf) > (old[key] or math.inf)]
    if conflicts := [key for key in changed if key not in more]:
        lines = "".join(f"\n  {key}: was {old[key]!r}, now {new[key]!r}" for key in conflicts)
        raise UserError(
            f"{run.folder} holds a run with other settings. Give another --workdir.{lines}"
        )
    return bool(changed)
