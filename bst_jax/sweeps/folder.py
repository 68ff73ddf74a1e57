"""A sweep's folder. One of an earlier format is read as today's, and becomes so when it runs."""

from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from bst_jax.config.experiments import Experiment
from bst_jax.core import files
from bst_jax.core.errors import UserError
from bst_jax.runs import migrations
from bst_jax.runs.stored import StoredRun
from bst_jax.sweeps.trials import trial_name

FORMAT_VERSION = 3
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
        names = {}
        for run in map(StoredRun, workdir.glob("trials/*-*-seed*")):
            with suppress(UserError):  # A damaged trial need not be one of those that are planned.
                names[trial_name(run.config, run.stamp.data)] = run.folder.name.split("-")[-2]
        newer = _VARIANTS_SINCE_V1 if version == 1 else {}
        return cls(migrations.KEPT_DEFAULTS[version], newer, names)


def claim(workdir: Path, experiment: Experiment) -> None:
    stamp, begun = workdir / "sweep.json", asdict(Begun.of(workdir))
    if not stamp.exists() and (taken := [name for name in OUTPUTS if (workdir / name).exists()]):
        raise UserError(f"{workdir} is no sweep's folder, yet has {taken[0]}. Give another one.")
    workdir.mkdir(parents=True, exist_ok=True)
    files.write_json(
        stamp, {"format_version": FORMAT_VERSION, "experiment": vars(experiment), "begun": begun}
    )
