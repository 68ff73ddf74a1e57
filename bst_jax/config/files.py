"""This module finds and runs config files: the user's, or those that ship with the package.

A config file is a Python file with a function `get_config`, which returns a `ConfigDict`.
"""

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
    """Loads a config file, applies overrides to it, and checks the result.

    Args:
        name: `FILE.py`, or `FILE.py:RECIPE`, as in "log.py:timeline". A shipped file, such as
            "configs/log.py" or just "log.py", is found from any working directory.
        overrides: Values by dotted key, such as `{"model.num_blocks": 2}`. They apply after the
            recipe. A text is parsed as the key's type, as a flag's is.

    Returns:
        A config that has every key. Its values can be changed, but no key can be added.

    Raises:
        UserError: If the file or the recipe is not found, or a key or a value is wrong.
    """
    overrides = dict(overrides or {})
    if "train.batch_size" in overrides:  # An explicit size is not halved on a small log.
        overrides.setdefault("train.min_epoch_steps", 0)

    config = load_file(name)
    if type(config) is not ConfigDict:  # The file may return a frozen one.
        config = ConfigDict(config)
    # A file can tie one key to another with `ConfigDict.get_ref`, and `resolve` cuts such ties by
    # copying the values. So the file's keys are overridden first, while tied keys still follow.
    _override_keys_of_file(config, overrides)

    config = resolve(config)
    for key, value in overrides.items():
        override(config, key, value)
    return resolve(config)


def _override_keys_of_file(config: ConfigDict, overrides: Mapping[str, Any]) -> None:
    """Applies the overrides whose keys exist in the file's config, and skips the others."""
    # The default config parses the values, since the file may have given a key another type.
    parsed = default_config()
    for key, value in overrides.items():
        override(parsed, key, value)
    with config.ignore_type():  # Entering this walks the whole config, so it is done once.
        for key in overrides:
            if has_key(config, key):
                group_name, _, name = key.rpartition(".")
                group = config[group_name] if group_name else config
                group[name] = parsed[key]


def load_file(name: str, shipped_folder: str = "configs") -> ConfigDict:
    """Runs the file of `FILE.py[:ARGUMENT]`, and returns what its `get_config` returns.

    A file that the working directory lacks is looked for among those in `shipped_folder`.
    """
    file, argument = split_name(name)
    path = file
    if not path.is_file() and file.parent in (Path(), Path(shipped_folder)):
        path = _SHIPPED / shipped_folder / file.name
    if not path.is_file():
        shipped_files = sorted((_SHIPPED / shipped_folder).glob("*.py"))
        listed = ", ".join(f"{shipped_folder}/{shipped.name}" for shipped in shipped_files)
        raise UserError(f"No config file {file}. Give your own, or one of: {listed}.")

    get_config = runpy.run_path(str(path)).get("get_config")
    if get_config is None:
        raise UserError(
            f"{file} has no get_config(). Copy a file of {shipped_folder}/ to start from."
        )
    if argument and not inspect.signature(get_config).parameters:
        raise UserError(f"get_config() of {file} takes no argument. Leave out :{argument}.")
    return get_config(argument) if argument else get_config()


def split_name(name: str) -> tuple[Path, str]:
    """Splits a config's name into its file and its argument.

    "log.py:best" gives `log.py` and "best". Both "log.py" and "log" give `log.py` and "".
    """
    stem, separator, argument = name.rpartition(".py:")
    if separator:
        return Path(stem + ".py"), argument
    return Path(name.removesuffix(".py") + ".py"), ""
