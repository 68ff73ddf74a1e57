"""Reading and setting config keys by their dotted names."""

import ast
import difflib
import json
from collections.abc import Mapping
from datetime import date
from numbers import Number
from os import PathLike
from typing import Any

from ml_collections import ConfigDict

from bst_jax.config.defaults import OPEN_GROUPS
from bst_jax.core.errors import UserError

_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_AS_TEXT = (str, PathLike, Number, date, type(None))  # what a key for text takes
_EXAMPLES = {bool: "True or False", int: "a whole number", float: "a number", str: "text"}


def flatten(config: ConfigDict | Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in config.items():
        if isinstance(value, ConfigDict | Mapping):
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[prefix + key] = _with_tuples(value)
    return flat


def _with_tuples(value: Any) -> Any:
    """JSON has only lists, and a config that was stored must equal the one that was given."""
    return tuple(map(_with_tuples, value)) if isinstance(value, list | tuple) else value


def is_option(key: str) -> bool:
    return key.startswith(tuple(f"{group}." for group in OPEN_GROUPS))


def has_key(config: ConfigDict, key: str) -> bool:
    try:
        return not isinstance(config[key], ConfigDict)
    except (KeyError, TypeError):
        return False


def override(config: ConfigDict, key: str, value: Any) -> None:
    """Sets a key that exists, or an option. Text, as from a flag, is parsed as the key's type."""
    if is_option(key):
        return set_option(config, key, _parse_option(value) if isinstance(value, str) else value)
    if not has_key(config, key):
        closest = difflib.get_close_matches(key, flatten(config), n=1)
        hint = f"Did you mean {closest[0]}?" if closest else "docs/config.md lists the keys."
        raise UserError(f"Unknown config key {key}. {hint}")
    *groups, name = key.split(".")
    for group in groups:
        config = config[group]
    kind = config.get_type(name)
    if kind is str and not isinstance(value, _AS_TEXT):
        raise UserError(
            f"{key} cannot be a {type(value).__name__}. Give text. A table in memory goes to "
            "train_and_evaluate or load_dataset, as events, users, items, behaviour or clicks."
        )
    try:
        if value is not None and (isinstance(value, str) or kind is str):
            value = _parse(str(value), kind)
        config[name] = tuple(value) if isinstance(value, list) else value
    except (ValueError, KeyError, SyntaxError, TypeError):
        example = _EXAMPLES.get(kind, "a list such as 256,128 or \"('a', 'b')\"")
        raise UserError(f"{key} cannot be {value!r}. Give {example}.") from None


def set_option(config: ConfigDict, key: str, value: Any) -> None:
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        raise UserError(
            f"{key} cannot be {value!r}, since config.json must hold it. Give a finite number, "
            "text, True, False, None or a list of these."
        ) from None
    *groups, name = key.split(".")
    for group in groups:
        with config.unlocked():
            if group not in config:
                config[group] = ConfigDict()
        config = config[group]
    with config.unlocked(), config.ignore_type():
        config[name] = _with_tuples(value)


def _parse_option(text: str) -> Any:
    """An option has no declared type, so it is a Python literal or else plain text."""
    try:
        return ast.literal_eval(text.capitalize() if text in ("true", "false") else text)
    except (ValueError, SyntaxError):
        return text


def _parse(text: str, kind: type) -> Any:
    if kind is bool:
        return _BOOLEANS[text.lower()]
    if kind is float and text == "None":
        return None
    return parse_list(text) if kind is tuple else kind(text)


def parse_list(text: str) -> tuple:
    """`a,b` or a Python literal."""
    if not text.startswith(("(", "[")):
        parts = [part.strip() for part in text.split(",") if part.strip()]
        return tuple(int(p) if p.isdecimal() and str(int(p)) == p else p for p in parts)
    value = ast.literal_eval(text)
    return tuple(value) if isinstance(value, tuple | list) else (value,)
