"""This module defines what a sweep is made of.

A sweep has one `Setting` for each combination of the keys that it varies, and a setting has one
`Trial` for each seed and test period. If the experiment tunes, each setting first tries several
`Candidate`s, which have trials of their own. Its final trials then get the winner's values.

A test period is the stretch of the log that a trial is tested on. Period 0 is the latest, and each
further one lies a test's length earlier (`data.split.period`).

These objects hold no progress. They read it from the trials' folders whenever they are asked,
because other processes write there too.
"""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from bst_jax.config.recipes import changed_keys
from bst_jax.core.files import digest, read_json
from bst_jax.runs.stored import NEUTRAL_KEYS, StoredRun
from bst_jax.settings import TrainSettings


@dataclass(frozen=True)
class Trial:
    """A `Trial` is one run of a sweep. Its folder is an ordinary run's folder."""

    config: ConfigDict
    folder: Path

    @property
    def finished(self) -> bool:
        """Returns whether the trial has trained to its end and published its results."""
        return StoredRun(self.folder).has_finished

    @property
    def failure_file(self) -> Path:
        """Returns the file that holds the cause, if the trial fails."""
        return self.folder / "failure.txt"

    @property
    def failed(self) -> bool:
        """Returns whether the last attempt to train the trial ended in an error."""
        return not self.finished and self.failure_file.exists()

    @property
    def has_results(self) -> bool:
        """Returns whether the trial has finished, or has paused with some validations."""
        return self.finished or self._validations_file.exists()

    @property
    def max_validations(self) -> int:
        """Returns the number of validations in a whole trial, at which tuning can pause it.

        Under `train.max_steps`, that number depends on the log's size. This then returns 1, so
        tuning judges the trial only at its end. An update on new rows has just one validation.
        """
        train = TrainSettings.of(self.config.train)
        if train.max_steps or train.learns_new_rows:
            return 1
        return train.num_epochs * train.evals_per_epoch

    def metrics(self) -> dict:
        """Returns the content of metrics.json, or an empty dict if the trial has not finished."""
        run = StoredRun(self.folder)
        return run.metrics if run.has_finished else {}

    def validations(self) -> list[dict]:
        """Returns the metrics of each validation, up to the trial's end or its last pause."""
        return read_json(self._validations_file) if self._validations_file.exists() else []

    @property
    def _validations_file(self) -> Path:
        return self.folder / "validations.json"


@dataclass(frozen=True)
class Task:
    """A `Task` is to train a trial to its end, or until it has been validated a number of times."""

    trial: Trial
    validations: float = math.inf

    @property
    def pending(self) -> bool:
        """Returns whether the task is still to be done. It is not if its trial has failed."""
        if self.trial.finished or self.trial.failed:
            return False
        return self.validations == math.inf or len(self.trial.validations()) < self.validations


@dataclass(frozen=True)
class Candidate:
    """A `Candidate` is one combination of the tuned keys, with a trial for each tuning seed."""

    values: dict[str, Any]
    trials: list[Trial]


@dataclass(frozen=True)
class Setting:
    """A `Setting` is one combination of the swept keys, with a trial for each period and seed.

    A setting that is tuned has no `trials` until one of its candidates has won.
    """

    # The results compare groups, such as "num_blocks=2". If the sweep also varies the number of
    # heads, that group has a setting for each number, and validation picks one of them.
    group: str
    values: dict[str, Any]  # of the swept keys
    trials: list[Trial]  # the final trials, by period and then by seed
    timing_file: Path  # holds the model's response time, once it is measured
    candidates: list[Candidate] = field(default_factory=list)
    tuning_tasks: list[Task] = field(default_factory=list)  # pending in tuning's current round
    tuned: dict[str, Any] = field(default_factory=dict)  # the winning candidate's values

    @property
    def finished(self) -> bool:
        """Returns whether all the final trials are known and have finished."""
        return bool(self.trials) and all(trial.finished for trial in self.trials)

    @property
    def response_ms(self) -> float | None:
        """Returns the model's response time in milliseconds, or None if it is not yet measured."""
        return read_json(self.timing_file)["response_ms"] if self.timing_file.exists() else None

    @property
    def tuning_trials(self) -> list[Trial]:
        """Returns the trials of all its candidates."""
        return [trial for candidate in self.candidates for trial in candidate.trials]


def trial_digest(config: ConfigDict, log_digest: str) -> str:
    """Returns the digest in the name of a trial's folder. It covers the log and the config.

    It leaves out the seed, which ends the folder's name. It also leaves out the keys that are at
    their defaults, so that adding a key to the package renames no trial.
    """
    keys = {
        key: value
        for key, value in changed_keys(config).items()
        if key not in NEUTRAL_KEYS and key != "seed"
    }
    return digest([keys, log_digest])[:12]


def all_trials(settings: list[Setting]) -> list[Trial]:
    """Returns the tuning trials and the final trials of all these settings."""
    return [trial for setting in settings for trial in (*setting.tuning_trials, *setting.trials)]
