"""Planning an experiment's trials. A trial's folder is named by all that decides its result."""

import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from bst_jax.config.experiments import Experiment, trial_config
from bst_jax.config.overrides import flatten
from bst_jax.core.errors import UserError
from bst_jax.data.layouts import find_files
from bst_jax.data.store.content import content_digest
from bst_jax.reports.sweep_tables import describe
from bst_jax.runs import migrations
from bst_jax.runs.folder import extends
from bst_jax.runs.parent import completed
from bst_jax.runs.stored import StoredRun
from bst_jax.settings import DataSettings
from bst_jax.sweeps.folder import Begun
from bst_jax.sweeps.halving import race
from bst_jax.sweeps.spaces import choices, tuning_points
from bst_jax.sweeps.trials import Candidate, Setting, Trial, all_trials, trial_name


def plan(experiment: Experiment, workdir: Path) -> list[Setting]:
    settings = Planner(experiment, workdir).settings()
    groups = list(dict.fromkeys(setting.group for setting in settings))
    if experiment.reference and experiment.reference not in groups:
        raise UserError(f"reference is {experiment.reference!r}. Use one of: {'; '.join(groups)}.")
    for trial in all_trials(settings):
        if trial.has_results:  # Its name leaves out the defaults, which an edit may have changed.
            extends(StoredRun(trial.folder), trial.config)
    return settings


class Planner:
    """It can be asked again and again, as the tuning stage goes on."""

    def __init__(self, experiment: Experiment, workdir: Path) -> None:
        self._experiment, self._workdir = experiment, workdir
        self._begun = Begun.of(workdir)
        skipped = self._begun.skipped.get(experiment.title, ())
        self._points = [point for point in choices(experiment) if point[0] not in skipped]
        self._swept_keys = list(dict.fromkeys(key for _, values in self._points for key in values))
        if "seed" in (*self._swept_keys, *experiment.tune):
            raise UserError("seed cannot be swept as a key. List the seeds in `seeds`.")
        self._contents: dict[tuple, str] = {}
        self._configs: dict[str, ConfigDict] = {}

    def settings(self) -> list[Setting]:
        planned = (self._setting(variant, values) for variant, values in self._points)
        return list({(s.timing_file, s.group): s for s in planned}.values())

    def _setting(self, variant: str, values: dict[str, Any]) -> Setting:
        experiment, config = self._experiment, self._config(values)
        flat = values | flatten(config)
        compared = {experiment.compare: flat[experiment.compare]} if experiment.compare else {}
        setting = Setting(
            group=variant or describe(compared),
            values={key: flat.get(key) for key in self._swept_keys},
            trials=[],
            timing_file=self._timing_file(config),
        )
        if experiment.tune:
            candidates = [self._candidate(values, p) for p in tuning_points(experiment.tune, flat)]
            winner, due = race(candidates, experiment.metric)
            setting = replace(setting, candidates=candidates, tuning_tasks=due)
            if winner is None:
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
        flat = point | flatten(trials[0].config)
        return Candidate({key: flat[key] for key in point}, trials)

    def _in_period(self, period: int) -> dict[str, int]:
        return {"data.split.period": period} if self._experiment.periods > 1 else {}

    def _trials(self, values: dict[str, Any], seeds: Iterable[int]) -> list[Trial]:
        configs = [self._config(values | {"seed": seed}) for seed in dict.fromkeys(seeds)]
        flat, name = values | flatten(configs[0]), self._name(configs[0])
        shown = describe(
            {key: flat.get(key) for key in (*self._swept_keys, *self._experiment.tune)}
        )
        readable = re.sub(r"[^\w.=,-]+", "", shown, flags=re.ASCII)[:80] or "trial"
        parent, trials = self._workdir / "trials", []
        for config in configs:
            suffix = f"{name}-seed{config.seed}"
            folder = next(parent.glob(f"*-{suffix}"), parent / f"{readable}-{suffix}")
            trials.append(Trial(config, folder))
        return trials

    def _config(self, values: dict[str, Any]) -> ConfigDict:
        if (key := repr(values)) not in self._configs:
            self._configs[key] = self._loaded(self._experiment.fixed | values)
        return self._configs[key]

    def _loaded(self, overrides: dict[str, Any]) -> ConfigDict:
        kept = self._begun.kept
        config = trial_config(self._experiment.base, {"train.refit": False} | kept | overrides)
        if migrations.predates_requests(kept):
            return migrations.with_kept(config, {key: config[key] for key in kept})
        return completed(config)

    def _timing_file(self, config: ConfigDict) -> Path:
        return self._workdir / "timings" / f"{self._name(config)}.json"

    def _name(self, config: ConfigDict) -> str:
        data = DataSettings.of(config.data)
        files = find_files(data)
        paths = tuple(source.paths for source in files.sources.values())
        if paths not in self._contents:
            self._contents[paths] = content_digest(files, data)
        name = trial_name(config, self._contents[paths])
        return self._begun.names.get(name, name)
