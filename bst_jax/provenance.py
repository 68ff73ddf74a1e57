"""Which code decides a run's scores: the package's own, and the user's that its config names."""

import importlib
from functools import cache
from pathlib import Path

from ml_collections import ConfigDict

from bst_jax.data.cache import digest
from bst_jax.files import file_digest

_SCORING_KEYS = ("model.name", "data.features.derived")
_TRAINING_KEYS = ("train.loss", "train.optimizer", "train.table_optimizer", "train.schedule")


def own_code(config: ConfigDict, keys: tuple[str, ...] = _SCORING_KEYS) -> list[str]:
    """The `module:name` references under these keys. By default, those that scoring imports."""
    values = (config[key] if isinstance(config[key], tuple) else (config[key],) for key in keys)
    return [str(value) for listed in values for value in listed if ":" in str(value)]


def code_digest(config: ConfigDict) -> str:
    """A digest of the source files, by which a sweep finds trials that other code made."""
    names = (name.partition(":")[0] for name in own_code(config, _SCORING_KEYS + _TRAINING_KEYS))
    paths = (getattr(importlib.import_module(name), "__file__", None) for name in names)
    package, parts = Path(__file__).parent, ("model", "data", "training", "build")
    own = [path for part in parts for path in sorted((package / part).rglob("*.py"))]
    users = [Path(path) for path in paths if path and Path(path).is_file()]
    return digest([*map(_first_digest, own + users)])[:12]


# A process keeps running the code that it imported, even if the file is edited meanwhile.
_first_digest = cache(file_digest)
