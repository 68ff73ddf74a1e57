"""A sweep's folder. One of an earlier format is read as today's, and becomes so when it runs."""

from collections import Counter
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from bst_jax.config.experiments import Experiment
from bst_jax.config.overrides import flatten
from bst_jax.core import files
from bst_jax.core.errors import UserError
from bst_jax.runs import migrations
from bst_jax.runs.stored import StoredRun
from bst_jax.sweeps.trials import trial_name

FORMAT_VERSION = 4
OUTPUTS = (
    "results.csv",
    "tuning.csv",
    "results.md",
    "results.tex",
    "report.html",
    "verdicts.json",
    "figures",
)
_VARIANTS_SINCE_V1 = {"BST and its baselines": ("BST, even attention", "GRU", "DIEN")}


@dataclass(frozen=True)
class Begun:
    """What a folder keeps from the release that began it, so that its trials share one model."""

    kept: dict[str, Any] = field(default_factory=dict)  # defaults that have changed since
    # By an experiment's title: its newer variants, which would widen the intervals.
    skipped: dict[str, Any] = field(default_factory=dict)
    names: dict[str, str] = field(default_factory=dict)  # of its trials, by `trial_name`

    @classmethod
    def of(cls, workdir: Path) -> Self:
        if not (workdir / "sweep.json").exists():
            return cls()
        stamp = migrations.read_versioned(workdir / "sweep.json", FORMAT_VERSION)
        if (version := stamp["format_version"]) == FORMAT_VERSION:
            return cls(**stamp.get("begun", {}))
        names, recipes = {}, []
        for run in map(StoredRun, workdir.glob("trials/*-*-seed*")):
            with suppress(UserError):  # A damaged trial need not be one of those that are planned.
                names[trial_name(run.config, run.stamp.data)] = run.folder.name.split("-")[-2]
                recipes.append(migrations.kept_recipe(flatten(run.config)))
        if version == 3:
            begun = cls(**stamp.get("begun", {}))
            return cls(begun.kept | migrations.KEPT_DEFAULTS[version], begun.skipped, names)
        newer = _VARIANTS_SINCE_V1 if version == 1 else {}
        recipe = _of_base(recipes, stamp.get("experiment", {}).get("variants", {}))
        return cls(migrations.KEPT_DEFAULTS[version] | recipe, newer, names)


def _of_base(trials: list[dict], variants: dict[str, dict]) -> dict[str, Any]:
    """Each key's most common value among the trials, passing over those that a variant set."""
    values = {}
    for key in {key for trial in trials for key in trial}:
        found = Counter(trial[key] for trial in trials if key in trial)
        varied = [variant.get(key) for variant in variants.values()]
        values[key] = max((value not in varied, count, value) for value, count in found.items())[2]
    return dict(sorted(values.items()))


def claim(workdir: Path, experiment: Experiment) -> None:
    stamp, begun = workdir / "sweep.json", asdict(Begun.of(workdir))
    if not stamp.exists() and (taken := [name for name in OUTPUTS if (workdir / name).exists()]):
        raise UserError(f"{workdir} is no sweep's folder, yet has {taken[0]}. Give another one.")
    workdir.mkdir(parents=True, exist_ok=True)
    files.write_json(
        stamp, {"format_version": FORMAT_VERSION, "experiment": vars(experiment), "begun": begun}
    )
