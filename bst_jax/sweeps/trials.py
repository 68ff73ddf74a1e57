"""The trials of an experiment. A trial's folder is named by all that decides its result."""

import itertools
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from bst_jax.analysis.sweep_tables import describe
from bst_jax.config.defaults import default_config
from bst_jax.config.files import load_config
from bst_jax.config.overrides import flatten
from bst_jax.data.cache import digest
from bst_jax.data.content import content_digest
from bst_jax.data.draws import random_bits
from bst_jax.data.layouts import find_files
from bst_jax.errors import UserError
from bst_jax.run_folder import NEUTRAL_KEYS, extends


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


@dataclass(frozen=True)
class Setting:
    """One choice of the swept keys, with a trial for each seed."""

    group: str  # what is compared; within a group, validation picks one setting
    values: dict[str, Any]
    trials: list[Trial]
    timing_file: Path


def plan(experiment: ConfigDict, workdir: Path) -> list[Setting]:
    if not experiment.seeds:
        raise UserError("seeds is empty. Give a list such as 0,1,2.")
    choices = _choices(experiment)
    keys = list(dict.fromkeys(key for _, values in choices for key in values))
    if "seed" in keys:
        raise UserError("seed cannot be swept as a key. List the seeds in `seeds`.")
    contents: dict[tuple, str] = {}
    settings = {}
    for variant, values in choices:
        configs = [
            load_config(experiment.base, experiment.fixed | values | {"seed": seed})
            for seed in dict.fromkeys(experiment.seeds)
        ]
        files, flat = find_files(configs[0].data), flatten(configs[0])
        paths = tuple(source.paths for source in files.sources.values())
        if paths not in contents:
            contents[paths] = content_digest(files, configs[0].data)
        name = digest([_changed_keys(flat), contents[paths]])[:12]
        typed = {key: flat[key] for key in keys}
        trials = [Trial(c, _folder(workdir, typed, f"{name}-seed{c.seed}")) for c in configs]
        compared = {experiment.compare: flat[experiment.compare]} if experiment.compare else {}
        group = variant or describe(compared)
        settings[name, group] = Setting(group, typed, trials, workdir / "timings" / f"{name}.json")
    groups = list(dict.fromkeys(group for _, group in settings))
    if experiment.reference and experiment.reference not in groups:
        raise UserError(f"reference is {experiment.reference!r}. Use one of: {'; '.join(groups)}.")
    for trial in (trial for setting in settings.values() for trial in setting.trials):
        if trial.finished:  # Its name leaves out the defaults, which an edit may have changed.
            extends(trial.folder, trial.config)
    return list(settings.values())


def shard_of(settings: list[Setting], shard: str) -> list[Trial]:
    """The trials of `I/N`. A setting's seeds stay together, to compile once, if N allows."""
    parts = re.fullmatch(r"(\d+)/(\d+)", shard)
    if not parts or int(parts[1]) >= int(parts[2]):
        raise UserError(f"--shard cannot be {shard!r}. Give I/N, with I from 0 to N-1.")
    index, count = int(parts[1]), int(parts[2])
    if len(settings) % count == 0:
        return [trial for setting in settings[index::count] for trial in setting.trials]
    return [trial for setting in settings for trial in setting.trials][index::count]


def _choices(experiment: ConfigDict) -> list[tuple[str, dict[str, Any]]]:
    """variants × grid × random draws, each with its variant's name."""
    grid = [
        dict(zip(experiment.grid, values, strict=True))
        for values in itertools.product(*experiment.grid.values())
    ]
    draws = [
        {key: _draw(key, space, number) for key, space in experiment.random.items()}
        for number in range(experiment.draws if experiment.random else 1)
    ]
    if not grid or not draws:
        raise UserError("The experiment has no trials. Give draws above 0, and values to each key.")
    return [
        (name, variant | point | drawn)
        for name, variant in (experiment.variants or {"": {}}).items()
        for point, drawn in itertools.product(grid, draws)
    ]


def _draw(key: str, space: tuple, number: int) -> Any:
    """Depends on the key and the draw's number alone, so more draws keep the earlier ones."""
    share = float(random_bits(np.array([number]), "search", key)[0] >> np.uint64(11)) / 2**53
    kind, *values = space
    if kind == "choice" and values:
        return values[int(share * len(values))]
    try:
        scale, unscale = {"log": (math.log, math.exp), "uniform": (float, float)}[kind]
        low, high = (scale(float(value)) for value in values)  # type: ignore[operator]
    except (KeyError, ValueError):
        raise UserError(
            f"random.{key} cannot be {space}. Give log,LOW,HIGH (above 0), uniform,LOW,HIGH or "
            "choice,A,B,..."
        ) from None
    return float(f"{unscale(low + share * (high - low)):.3g}")  # type: ignore[operator]


def _changed_keys(flat: dict[str, Any]) -> dict[str, Any]:
    """Keys at their default are left out, so that a key added later renames no trial."""
    defaults, ignored = flatten(default_config()), (*NEUTRAL_KEYS, "seed")
    return {k: value for k, value in flat.items() if value != defaults[k] and k not in ignored}


def _folder(workdir: Path, values: dict[str, Any], suffix: str) -> Path:
    readable = re.sub(r"[^\w.=,]+", "", describe(values), flags=re.ASCII)[:80] or "trial"
    parent = workdir / "trials"
    return next(parent.glob(f"*-{suffix}"), parent / f"{readable}-{suffix}")
