"""The trials of an experiment. A trial's folder is named by all that decides its result."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from bst_jax.analysis.ranking import metric_in
from bst_jax.analysis.sweep_tables import describe
from bst_jax.build.parent import Parent
from bst_jax.config.defaults import default_config
from bst_jax.config.experiments import Experiment
from bst_jax.config.files import load_config
from bst_jax.config.identity import changed_keys, with_defaults_of
from bst_jax.config.overrides import flatten
from bst_jax.data.cache import digest
from bst_jax.data.layouts import find_files
from bst_jax.data.store.content import content_digest
from bst_jax.errors import UserError
from bst_jax.files import read_json
from bst_jax.run_folder import NEUTRAL_KEYS, extends
from bst_jax.settings import DataSettings
from bst_jax.sweeps import folder as sweep_folder
from bst_jax.sweeps.spaces import choices, tuning_points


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

    def metrics(self) -> dict:
        return read_json(self.folder / "metrics.json") if self.finished else {}


@dataclass(frozen=True)
class Candidate:
    """One choice of the tuned keys, with a trial for each tuning seed."""

    values: dict[str, Any]
    trials: list[Trial]


@dataclass(frozen=True)
class Setting:
    """One choice of the swept keys, with a trial for each period and seed.

    A setting that is tuned has no trials until all its candidates have been run.
    """

    group: str  # what is compared; within a group, validation picks one setting
    values: dict[str, Any]
    trials: list[Trial]
    timing_file: Path
    candidates: list[Candidate] = field(default_factory=list)
    tuned: dict[str, Any] = field(default_factory=dict)  # the winning candidate's values

    @property
    def finished(self) -> bool:
        return bool(self.trials) and all(trial.finished for trial in self.trials)

    @property
    def tuning_trials(self) -> list[Trial]:
        return [trial for candidate in self.candidates for trial in candidate.trials]


def plan(experiment: Experiment, workdir: Path) -> list[Setting]:
    points = choices(sweep_folder.as_begun(workdir, experiment))
    keys = list(dict.fromkeys(key for _, values in points for key in values))
    if "seed" in (*keys, *experiment.tune):
        raise UserError("seed cannot be swept as a key. List the seeds in `seeds`.")
    planner = _Planner(experiment, workdir, keys)
    planned = (planner.setting(variant, values) for variant, values in points)
    settings = list({(s.timing_file, s.group): s for s in planned}.values())
    groups = list(dict.fromkeys(setting.group for setting in settings))
    if experiment.reference and experiment.reference not in groups:
        raise UserError(f"reference is {experiment.reference!r}. Use one of: {'; '.join(groups)}.")
    for trial in (trial for s in settings for trial in (*s.tuning_trials, *s.trials)):
        if trial.finished:  # Its name leaves out the defaults, which an edit may have changed.
            extends(trial.folder, trial.config)
    return settings


def shard_of(settings: list[Setting], shard: str) -> list[Trial]:
    """The trials of `I/N`.

    A setting's trials stay together if N allows, so that they compile once. Those of a tuned
    setting always do, so that no shard waits for another.
    """
    parts = re.fullmatch(r"(\d+)/(\d+)", shard)
    if not parts or int(parts[1]) >= int(parts[2]):
        raise UserError(f"--shard cannot be {shard!r}. Give I/N, with I from 0 to N-1.")
    index, count = int(parts[1]), int(parts[2])
    if len(settings) % count == 0 or settings[0].candidates:
        return [trial for s in settings[index::count] for trial in (*s.tuning_trials, *s.trials)]
    return [trial for setting in settings for trial in setting.trials][index::count]


class _Planner:
    def __init__(self, experiment: Experiment, workdir: Path, swept_keys: list[str]) -> None:
        self._experiment, self._workdir, self._swept_keys = experiment, workdir, swept_keys
        self._version = sweep_folder.version(workdir)
        self._defaults = with_defaults_of(self._version, default_config())
        self._contents: dict[tuple, str] = {}

    def setting(self, variant: str, values: dict[str, Any]) -> Setting:
        experiment, config = self._experiment, self._config(values)
        flat = flatten(config)
        compared = {experiment.compare: flat[experiment.compare]} if experiment.compare else {}
        setting = Setting(
            group=variant or describe(compared),
            values={key: flat.get(key) for key in self._swept_keys},
            trials=[],
            timing_file=self._timing_file(config),
        )
        if experiment.tune:
            points = tuning_points(experiment.tune, flat)
            setting = replace(setting, candidates=[self._candidate(values, p) for p in points])
            if (winner := _winner(setting.candidates, experiment.metric)) is None:
                return setting
            values = values | winner.values
            timing_file = self._timing_file(self._config(values))
            setting = replace(setting, tuned=winner.values, timing_file=timing_file)
        for period in range(experiment.periods):
            setting.trials.extend(self._trials(values | self._in_period(period), experiment.seeds))
        return setting

    def _candidate(self, values: dict[str, Any], point: dict[str, Any]) -> Candidate:
        """It runs in the earliest period, whose validation rows no period tests on."""
        stage = self._in_period(self._experiment.periods - 1) | {"train.evaluate_test": False}
        trials = self._trials(values | point | stage, self._experiment.tuning_seeds)
        flat = flatten(trials[0].config)
        return Candidate({key: flat[key] for key in point}, trials)

    def _in_period(self, period: int) -> dict[str, int]:
        return {"data.split.period": period} if self._experiment.periods > 1 else {}

    def _trials(self, values: dict[str, Any], seeds: Iterable[int]) -> list[Trial]:
        configs = [self._config(values | {"seed": seed}) for seed in dict.fromkeys(seeds)]
        flat, name = flatten(configs[0]), self._name(configs[0])
        shown = describe(
            {key: flat.get(key) for key in (*self._swept_keys, *self._experiment.tune)}
        )
        readable = re.sub(r"[^\w.=,]+", "", shown, flags=re.ASCII)[:80] or "trial"
        parent, trials = self._workdir / "trials", []
        for config in configs:
            suffix = f"{name}-seed{config.seed}"
            folder = next(parent.glob(f"*-{suffix}"), parent / f"{readable}-{suffix}")
            trials.append(Trial(config, folder))
        return trials

    def _config(self, values: dict[str, Any]) -> ConfigDict:
        overrides = self._experiment.fixed | values
        config = load_config(self._experiment.base, {"train.refit": False} | overrides)
        if self._version < sweep_folder.FORMAT_VERSION:
            return with_defaults_of(self._version, config, keep=overrides)
        parent = Parent.of(config)
        return parent.update_config(config) if parent else config

    def _timing_file(self, config: ConfigDict) -> Path:
        return self._workdir / "timings" / f"{self._name(config)}.json"

    def _name(self, config: ConfigDict) -> str:
        data = DataSettings.of(config.data)
        files = find_files(data)
        paths = tuple(source.paths for source in files.sources.values())
        if paths not in self._contents:
            self._contents[paths] = content_digest(files, data)
        changed = changed_keys(config, self._defaults)
        deciding = {k: value for k, value in changed.items() if k not in (*NEUTRAL_KEYS, "seed")}
        return digest([deciding, self._contents[paths]])[:12]


def _winner(candidates: list[Candidate], metric: str) -> Candidate | None:
    """The best on validation, once all have been run. One that failed, as by diverging, loses."""
    if not all(trial.finished or trial.failed for c in candidates for trial in c.trials):
        return None
    return max(
        (candidate for candidate in candidates if all(t.finished for t in candidate.trials)),
        key=lambda c: np.mean([metric_in(trial.metrics()["valid"], metric) for trial in c.trials]),
        default=None,
    )
