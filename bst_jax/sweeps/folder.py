"""This module decides whether a sweep may use a folder, and claims the folder for it.

It is the only module that knows a sweep's format version. No trial is added to a folder of an
earlier format. That folder's tables and report stay as they are, and its trials load as runs.
"""

from contextlib import AbstractContextManager
from pathlib import Path

from bst_jax.config.experiments import Experiment
from bst_jax.core import files
from bst_jax.core.errors import UserError
from bst_jax.runs.migrations import read_versioned

FORMAT_VERSION = 4
# A sweep overwrites these, so it refuses a folder in which someone else has put one of them.
OUTPUTS = (
    "results.csv",
    "tuning.csv",
    "results.md",
    "results.tex",
    "table.tex",
    "report.html",
    "verdicts.json",
    "figures",
)


def refuse_other_format(workdir: Path) -> None:
    """Refuses a folder that holds a sweep of another format, and says what to do instead."""
    if not (workdir / "sweep.json").exists():
        return
    version = read_versioned(workdir / "sweep.json", FORMAT_VERSION)["format_version"]
    if version < FORMAT_VERSION:
        raise UserError(
            f"{workdir} holds a sweep of an earlier release (format {version}), which this release "
            f"reads but does not train in. Its results are in {workdir / 'report.html'}. To run "
            "trials, give a new --workdir. To compare its trials again, give the folders that its "
            "results.csv lists to python -m bst_jax.compare."
        )


def results_lock(workdir: Path) -> AbstractContextManager:
    """Waits for the lock on the files that all shards write, and returns it for a `with` block."""
    return files.acquire_lock(workdir / ".results.lock", "--workdir")


def claim(workdir: Path, experiment: Experiment) -> None:
    """Marks the folder as a sweep's, by writing the experiment to its sweep.json."""
    refuse_other_format(workdir)
    if not (workdir / "sweep.json").exists():
        for name in OUTPUTS:
            if (workdir / name).exists():
                raise UserError(
                    f"{workdir} is not a sweep's folder, yet has {name}. Give another one."
                )
    workdir.mkdir(parents=True, exist_ok=True)
    # Taking the lock also refuses a file system without locks, on which every trial would fail.
    with results_lock(workdir):
        content = {"format_version": FORMAT_VERSION, "experiment": vars(experiment)}
        files.write_json(workdir / "sweep.json", content)
