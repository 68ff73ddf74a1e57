"""A sweep's folder: whose it is, and its format version."""

from pathlib import Path

from bst_jax import files
from bst_jax.config.experiments import Experiment
from bst_jax.errors import UserError
from bst_jax.run_folder import check_version

FORMAT_VERSION = 2
OUTPUTS = (
    "results.csv",
    "tuning.csv",
    "results.md",
    "results.tex",
    "report.html",
    "verdicts.json",
    "figures",
)


def version(workdir: Path) -> int:
    """A folder keeps the version that it began with, so that all its trials share one model."""
    stamp = workdir / "sweep.json"
    if not stamp.exists():
        return FORMAT_VERSION
    return check_version(stamp, FORMAT_VERSION)["format_version"]


def claim(workdir: Path, experiment: Experiment) -> None:
    stamp, kept = workdir / "sweep.json", version(workdir)
    if not stamp.exists() and (taken := [name for name in OUTPUTS if (workdir / name).exists()]):
        raise UserError(f"{workdir} is no sweep's folder, yet has {taken[0]}. Give another one.")
    workdir.mkdir(parents=True, exist_ok=True)
    files.write_json(stamp, {"format_version": kept, "experiment": vars(experiment)})
