"""Loading config files, the user's own or the shipped ones."""

import inspect
import runpy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from bst_jax.config.checks import resolve
from bst_jax.config.defaults import default_config
from bst_jax.config.overrides import has_key, override
from bst_jax.core.errors import UserError

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel keeps the shipped files inside the package; a checkout keeps them beside it.
_SHIPPED = _PACKAGE if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent


def load_config(name: str, overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """The config of `FILE.py[:RECIPE]`, with overrides such as {"model.num_blocks": 2}."""
    overrides = dict(overrides or {})
    if "train.batch_size" in overrides:  # A size that was asked for is never lowered.
        overrides.setdefault("train.min_epoch_steps", 0)
    # The file's own keys are set before it is copied, so that keys tied by `get_ref` follow.
    config = load_file(name)
    config = config if type(config) is ConfigDict else ConfigDict(config)  # It may be frozen.
    typed = default_config()
    for key, value in overrides.items():
        override(typed, key, value)
        if has_key(config, key):
            group, _, last = key.rpartition(".")
            with config.ignore_type():
                (config[group] if group else config)[last] = typed[key]
    config = resolve(config)
    for key, value in overrides.items():
        override(config, key, value)
    return resolve(config)


def load_file(name: str, folder: str = "configs") -> ConfigDict:
    """Calls `get_config` of `FILE.py[:ARGUMENT]`, looking in the shipped `folder` too."""
    file, argument = split_name(name)
    path = file
    if not path.is_file() and file.parent in (Path(), Path(folder)):
        path = _SHIPPED / folder / file.name
    if not path.is_file():
        shipped = sorted(f"{folder}/{p.name}" for p in (_SHIPPED / folder).glob("*.py"))
        raise UserError(f"No config file {file}. Give your own, or one of: {', '.join(shipped)}.")
    get_config = runpy.run_path(str(path)).get("get_config")
    if get_config is None:
        raise UserError(f"{file} has no get_config(). Copy a file of {folder}/ to start from.")
    if argument and not inspect.signature(get_config).parameters:
        raise UserError(f"get_config() of {file} takes no argument. Leave out :{argument}.")
    return get_config(argument) if argument else get_config()


def split_name(name: str) -> tuple[Path, str]:
    file, found, argument = name.rpartition(".py:")
    return (Path(file + ".py"), argument) if found else (Path(name.removesuffix(".py") + ".py"), "")
