"""This module writes a loaded model, with all that it has observed and learned, as a run's folder.

Such a folder is called a *save*. It opens and can be updated like any run's. Nothing has measured
its weights, so it has no report and no predictions, and its metrics.json keeps the figures of the
run that it came from apart, under `saved`.
"""

import shutil
import uuid
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from bst_jax.core import files
from bst_jax.core.errors import UserError
from bst_jax.data.reading.times import format_time
from bst_jax.data.store.events import EventStore
from bst_jax.data.store.learned import unlearned_rows
from bst_jax.data.store.writing import write_store
from bst_jax.runs import staging
from bst_jax.runs.stored import Stamp, settings_digest
from bst_jax.second_stage.interface import SecondStage
from bst_jax.training import checkpoints, devices
from bst_jax.training.state import Params

# These entries of metrics.json measure no weights, and further training reads them.
_KEPT_ENTRIES = ("batch_size", "steps", "labelled", "predicts_labels", "code", "commit", "learning")


class LearnerState(Protocol):
    """A `LearnerState` is what a model needs beside its weights in order to go on learning."""

    def write(self, folder: Path) -> None:
        """Writes its files into a run's folder, under names that `staging.OUTPUTS` lists."""


class Origin(NamedTuple):
    """An `Origin` is what a loaded model keeps of the folder that it was loaded from."""

    folder: Path
    config: dict  # in the current format, and without any override of how inputs are read
    stamp: Stamp
    metrics: dict


class ModelToSave(NamedTuple):
    """These are the parts of a loaded model that a save holds."""

    origin: Origin
    store: EventStore  # with the observed events
    params: Params
    split: Any  # for each of the parameters, whether it is split over the devices
    second_stage: SecondStage
    learner: LearnerState | None


def save_model(folder: Path, model: ModelToSave, own_saves: Collection[str]) -> str:
    """Writes a save, all of it or nothing, and returns its id.

    Args:
        folder: A folder that is new or empty, or that holds one of the model's own saves.
        model: What to write.
        own_saves: The ids of the saves that the model has written.
    """
    own_saves = {*own_saves, _save_id(model.origin.metrics)} - {""}
    checkpoints.refuse_unusable_path(folder)
    _refuse_other_content(folder, own_saves)  # Taking the lock would leave a file in the folder.
    with staging.locked(folder):
        _refuse_other_content(folder, own_saves)
        shutil.rmtree(staging.staging_folder(folder), ignore_errors=True)
        with staging.staged(folder) as staged, files.writing(folder):
            return _write_files(staged, model)


def refuse_training_in_save(folder: Path) -> None:
    """Refuses a `--workdir` that holds a save, and says what to do instead."""
    if _stored_save_id(folder):
        raise UserError(
            f"{folder} holds a model that `save` has written, and no training can resume there. "
            f"Give a new --workdir. Add --config.train.init_from={folder} to start from its "
            "weights and learn newer events."
        )


def _write_files(folder: Path, model: ModelToSave) -> str:
    """Writes a save's files into an empty folder, and returns the save's id."""
    stacked = devices.from_host(model.params, model.split)
    second_stage = model.second_stage.arrays()
    checkpoints.save(folder / "weights", stacked, model.split, host_arrays=second_stage)
    write_store(model.store, folder / "store")
    if model.learner is not None:
        model.learner.write(folder)
    files.write_json(folder / "config.json", model.origin.config)
    replace(model.origin.stamp, events=model.store.event_count).write(folder)
    metrics = _metrics(model.origin, model.store) | {"settings": settings_digest(folder)}
    files.write_json(folder / "metrics.json", metrics)
    return _save_id(metrics)


def _metrics(origin: Origin, store: EventStore) -> dict:
    """Returns the content of a save's metrics.json."""
    source = origin.metrics
    metrics = {name: source[name] for name in _KEPT_ENTRIES if name in source}
    if "first_run" in source.get("parent", {}):
        metrics["parent"] = {"first_run": source["parent"]["first_run"]}
    # The save of a loaded save still names the run that was trained and measured.
    trained_run = source.get("saved", {}).get("source")
    metrics["saved"] = {
        "id": uuid.uuid4().hex,
        "trained_until": format_time(store.schema.splits["train"].end),
        "known_until": format_time(store.schema.known_until),
        "unlearned_examples": len(unlearned_rows(store)),
        "source": trained_run or {"folder": str(origin.folder), "metrics": source},
    }
    return metrics


def _refuse_other_content(folder: Path, own_saves: Collection[str]) -> None:
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Save to a new or empty folder.")
    save_id = _stored_save_id(folder)
    if save_id in own_saves:
        return
    if save_id:
        raise UserError(
            f"{folder} holds a save of another model, which would be lost. Save to a new or empty "
            "folder."
        )
    leftovers = (".lock", staging.staging_folder(folder).name)  # of a save that failed
    if any(path.name not in leftovers for path in folder.glob("*")):
        content = "a run, which stays as it is" if (folder / "run.json").exists() else "other files"
        raise UserError(f"{folder} holds {content}. Save to a new or empty folder.")


def _stored_save_id(folder: Path) -> str:
    """Returns the id of the save in a folder, or "" if it holds none."""
    if not (folder / "metrics.json").is_file():
        return ""
    try:
        return _save_id(files.read_json(folder / "metrics.json"))
    except (UserError, AttributeError):  # The file is damaged, or is someone else's.
        return ""


def _save_id(metrics: dict) -> str:
    return metrics.get("saved", {}).get("id", "")
