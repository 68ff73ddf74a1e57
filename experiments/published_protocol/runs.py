"""This module finds the runs to measure, and trains the auxiliary run that fits a second stage."""

import csv
from pathlib import Path

from ml_collections import ConfigDict

from bst_jax import load_dataset, train_and_evaluate
from bst_jax.config.overrides import flatten, override
from bst_jax.core.errors import UserError
from bst_jax.runs.stored import NEUTRAL_KEYS, StoredRun

_HELD_OUT_SPLITS = 2  # A given run's validation and test each hold one basket of a user.


def given_runs(folders: list[Path]) -> list[StoredRun]:
    """Opens the runs in some folders of sweeps or runs, and refuses any that cannot be measured."""
    runs = [StoredRun.finished(run) for folder in folders for run in _run_folders(folder)]
    if not runs:
        raise UserError("Give the folder of a finished sweep, or those of finished runs.")
    for run in runs:
        if fault := _fault(run) or _difference(run, runs[0]):
            raise UserError(f"The run in {run.folder} {fault}.")
    return runs


def train_auxiliary(given: StoredRun, overrides: dict[str, str], folder: Path) -> None:
    """Trains a run like the given one on its training events alone, or resumes that."""
    config = _auxiliary_config(given, overrides)
    events = load_dataset(config).store.schema.examples
    training_events = given.store.schema.splits["train"].events
    if events != training_events:
        raise UserError(
            f"The auxiliary run would have {events:,} events, but {given.folder} trained on "
            f"{training_events:,}. Give the same log, and change no key of how it is read or split."
        )
    train_and_evaluate(config, folder)


def _auxiliary_config(given: StoredRun, overrides: dict[str, str]) -> ConfigDict:
    """Returns the given run's config for a log that ends with each user's last training basket."""
    config = ConfigDict(given.config.to_dict())
    for key, value in overrides.items():
        override(config, key, value)
    # Without a test split, the last basket that the period leaves is held out for validation. The
    # later ones are dropped, so their items do not even enter the catalogue.
    config.data.split.period = given.config.data.split.period + _HELD_OUT_SPLITS
    config.data.split.test_fraction = 0.0
    config.data.split.test_start = ""
    # A replay would take time, and change nothing in the second stage's weights.
    config.train.refit = False
    config.train.replay = False
    config.train.learn_every = 0.0
    return config


def _run_folders(folder: Path) -> list[Path]:
    """Returns the folders of a sweep's final trials, or the folder itself if it is no sweep's."""
    if not (folder / "sweep.json").exists():
        return [folder]
    if not (folder / "results.csv").exists():
        raise UserError(f"The sweep in {folder} has not finished. Repeat its command.")
    with (folder / "results.csv").open(encoding="utf-8", newline="") as file:
        return [folder / row["folder"] for row in csv.DictReader(file)]


def _fault(run: StoredRun) -> str:
    """Returns why a run does not follow the published protocol, as a sentence's end, or ""."""
    config = run.config
    if config.model.name != "next_item" or not config.model.candidates:
        return "is not a next-item model with a second stage. Train with the recipe :next_item"
    if "refit" in run.metrics:
        return "has learned from its held-out events. Train with train.refit=False"
    if "saved" in run.metrics or config.train.init_from:
        return "went on from another run's weights. Give a run that was trained from the start"
    if config.data.split.by != "user" or config.data.columns.split:
        return "is not split by user. Train with data.split.by=user, and no split column"
    if "test" not in run.store.schema.splits:
        return "has no test split. Train with a data.split.test_fraction above 0"
    return ""


def _difference(run: StoredRun, first: StoredRun) -> str:
    """Returns how a run differs from the first beyond its seed, as a sentence's end, or ""."""
    first_keys = flatten(first.config)
    for key, value in flatten(run.config).items():
        if key not in ("seed", *NEUTRAL_KEYS) and value != first_keys.get(key):
            return f"has another {key} than {first.folder}. Give runs that differ only in the seed"
    if run.stamp.data != first.stamp.data:
        return f"has another log than {first.folder}. Measure each log by itself"
    return ""
