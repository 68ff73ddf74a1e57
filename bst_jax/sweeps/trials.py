"""What a sweep is made of: settings, their tuning candidates, and the trials of both."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from bst_jax.config.recipes import changed_keys
from bst_jax.core.files import digest, read_json
from bst_jax.runs import migrations
from bst_jax.runs.stored import NEUTRAL_KEYS


@dataclass(frozen=True)
class Trial:
    config: ConfigDict
    folder: Path

    @property
    def finished(self) -> bool:
        return (self.folder / "metrics.json").exists()

    @property
    def failure_file(self) -> Path:
        return self.folder / "failure.txt"

    @property
    def failed(self) -> bool:
        return not self.finished and self.failure_file.exists()

    @property
    def has_results(self) -> bool:
        return self.finished or bool(self.validations())

    @property
    def possible_stops(self) -> int:
        """At how many validations it can be judged. Where they are unknown, only its end counts."""
        train = self.config.train
        unknown = train.max_steps or (self.finished and not self.validations())
        return 1 if unknown else train.num_epochs * train.evals_per_epoch

    def metrics(self) -> dict:
        return migrations.metrics_of(self.folder) if self.finished else {}

    def validations(self) -> list[dict]:
        """Up to the run's end or its last pause."""
        path = self.folder / "validations.json"
        return read_json(path) if path.exists() else []


@dataclass(frozen=True)
class Task:
    """Training a trial to its end, or until it has been validated so many times."""

    trial: Trial
    validations: float = math.inf

    @property
    def due(self) -> bool:
        trial = self.trial
        return not (trial.finished or trial.failed or len(trial.validations()) >= self.validations)


@dataclass(frozen=True)
class Candidate:
    """One choice of the tuned keys, with a trial for each tuning seed."""

    values: dict[str, Any]
    trials: list[Trial]


@dataclass(frozen=True)
class Setting:
    """One choice of the swept keys, with a trial for each period and seed.

    A setting that is tuned has no trials until a candidate has won.
    """

    group: str  # what is compared; within a group, validation picks one setting
    values: dict[str, Any]
    trials: list[Trial]
    timing_file: Path
    candidates: list[Candidate] = field(default_factory=list)
    tuning_tasks: list[Task] = field(default_factory=list)  # what the next cut waits for
    tuned: dict[str, Any] = field(default_factory=dict)  # the winning candidate's values

    @property
    def finished(self) -> bool:
        return bool(self.trials) and all(trial.finished for trial in self.trials)

    @property
    def response_ms(self) -> float | None:
        return read_json(self.timing_file)["response_ms"] if self.timing_file.exists() else None

    @property
    def tuning_trials(self) -> list[Trial]:
        return [trial for candidate in self.candidates for trial in candidate.trials]


def trial_name(config: ConfigDict, content: str) -> str:
    """Of all that decides a trial's result but its seed. `content` is the log's digest."""
    changed = changed_keys(config)
    return digest([{k: changed[k] for k in changed.keys() - {*NEUTRAL_KEYS, "seed"}}, content])[:12]


def all_trials(settings: list[Setting]) -> list[Trial]:
    return [trial for setting in settings for trial in (*setting.tuning_trials, *setting.trials)]
