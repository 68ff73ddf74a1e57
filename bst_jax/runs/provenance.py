"""Which code decides a run's scores: the package's own, and the user's that its config names."""

import shutil
import subprocess
from functools import cache
from pathlib import Path

from ml_collections import ConfigDict

from bst_jax.core.files import digest, file_digest
from bst_jax.data.store.vectors import encoder_digest
from bst_jax.runs.own_modules import module_digests
from bst_jax.runs.stored import SCORING_CODE_KEYS, StoredRun
from bst_jax.settings import DataSettings

_PACKAGE = Path(__file__).parent.parent
_TRAINING_KEYS = (
    *("train.loss", "train.optimizer", "train.table_optimizer", "train.schedule"),
    "train.select_by",
)


def own_code(config: ConfigDict, *, training: bool) -> list[str]:
    """The config's `module:name` references. Without `training`, those that scoring imports."""
    keys = SCORING_CODE_KEYS + _TRAINING_KEYS if training else SCORING_CODE_KEYS
    values = (config[key] if isinstance(config[key], tuple) else (config[key],) for key in keys)
    return [str(value).partition("@")[0] for own in values for value in own if ":" in str(value)]


def own_code_record(config: ConfigDict, *, training: bool = True) -> dict[str, str]:
    """A digest for each of the user's modules, and for the folder of a text encoder.

    A run keeps it in run.json as "own_code". Without `training`, it covers what scoring needs.
    """
    record = module_digests(own_code(config, training=training))
    if encoder := encoder_digest(DataSettings.of(config.data)):
        record["data.features.text_encoder"] = encoder
    return record


def changed_code(run: StoredRun, config: ConfigDict, *, training: bool) -> list[str]:
    """The entries of the record that are not what the run was trained with.

    A run without a record passes, and so does a module that was only renamed or is absent.
    """
    if not run.exists or (was := run.stamp.own_code) is None:
        return []
    return [
        name
        for name, now in own_code_record(config, training=training).items()
        if (was[name] != now if name in was else now not in was.values())
    ]


def code_digest(config: ConfigDict) -> str:
    """Of the package's code and the user's, by which a sweep finds trials that other code made."""
    return digest([_package_digests(), own_code_record(config)])[:12]


@cache
def commit() -> str | None:
    """Of the checkout that the package runs from, with `-dirty` if its code was edited since."""
    root = _PACKAGE.parent
    if not ((root / ".git").exists() and shutil.which("git")):
        return None

    def git(*arguments: str) -> str:
        command = ["git", "--no-optional-locks", *arguments]
        return subprocess.run(command, cwd=root, capture_output=True, text=True).stdout.strip()

    edited = git("status", "--porcelain", "--", "bst_jax", "configs")
    return git("rev-parse", "--short", "HEAD") + ("-dirty" if edited else "") or None


@cache  # A process keeps running the code that it imported, even if a file is edited meanwhile.
def _package_digests() -> list[str]:
    parts = ("model", "data", "training", "families")
    return [file_digest(path) for part in parts for path in sorted((_PACKAGE / part).rglob("*.py"))]
