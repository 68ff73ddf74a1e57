"""Reading and setting config keys by their dotted names."""

import ast
import difflib
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from bst_jax.errors import UserError

_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_EXAMPLES = {bool: "True or False", int: "a whole number", float: "a number", str: "text"}


def flatten(config: ConfigDict | Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in config.items():
        if isinstance(value, ConfigDict | Mapping):
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[prefix + key] = tuple(value) if isinstance(value, list) else value
    return flat


def override(config: ConfigDict, key: str, value: Any) -> None:
    """Sets a key that exists. Text, as from a command line, is parsed as the key's type."""
    keys = flatten(config)
    if key not in keys:
        closest = difflib.get_close_matches(key, keys, n=1)
        hint = f"Did you mean {closest[0]}?" if closest else "docs/config.md lists the keys."
        raise UserError(f"Unknown config key {key}. {hint}")
    *groups, name = key.split(".")
    for group in groups:
        config = config[group]
    kind = config.get_type(name)
    try:
        if value is not None and (isinstance(value, str) or kind is str):
            value = _parse(str(value), kind)
        config[name] = tuple(value) if isinstance(value, list) else value
    except (ValueError, KeyError, SyntaxError, TypeError):
        example = _EXAMPLES.get(kind, "a list such as 256,128 or \"('a', 'b')\"")
        raise UserError(f"{key} cannot be {value!r}. Give {example}.") from None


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
