"""A sweep's folder: whose it is, and its format version."""

from dataclasses import replace
from pathlib import Path

from bst_jax.config.experiments import Experiment
from bst_jax.core import files
from bst_jax.core.errors import UserError
from bst_jax.runs.folder import check_version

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
# By an experiment's title: the variants that it has gained since, which its old folders do not run.
_VARIANTS_SINCE_V1 = {"BST and its baselines": ("BST, even attention", "GRU", "DIEN")}


def version(workdir: Path) -> int:
    """A folder keeps the version that it began with, so that all its trials share one model."""
    stamp = workdir / "sweep.json"
    if not stamp.exists():
        return FORMAT_VERSION
    return check_version(stamp, FORMAT_VERSION)["format_version"]


def as_begun(workdir: Path, experiment: Experiment) -> Experiment:
    """The experiment to go on with. More variants would widen an old sweep's intervals."""
    added = _VARIANTS_SINCE_V1.get(experiment.title, ()) if version(workdir) == 1 else ()
    kept = {name: variant for name, variant in experiment.variants.items() if name not in added}
    return replace(experiment, variants=kept)


def claim(workdir: Path, experiment: Experiment) -> None:
    stamp, kept = workdir / "sweep.json", version(workdir)
    if not stamp.exists() and (taken := [name for name in OUTPUTS if (workdir / name).exists()]):
        raise UserError(f"{workdir} is no sweep's folder, yet has {taken[0]}. Give another one.")
    workdir.mkdir(parents=True, exist_ok=True)
    files.write_json(stamp, {"format_version": kept, "experiment": vars(experiment)})
