"""This module reads and sets config keys by their dotted names, such as "model.num_blocks".

Most keys exist in the default config, and have the type of their default. An option is a key in
one of the `OPEN_GROUPS`, such as "model.options.width". It can have any name and any type.
"""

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
# A key for text also takes these types, as a path or a date, and converts them to text.
_TYPES_FOR_TEXT_KEYS = (str, PathLike, Number, date, type(None))
_TYPE_DESCRIPTIONS = {
    bool: "True or False",
    int: "a whole number",
    float: "a number",
    str: "text",
}
_LIST_DESCRIPTION = "a list such as 256,128 or \"('a', 'b')\""


def flatten(config: ConfigDict | Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns a nested config as one dict by dotted keys. Its lists become tuples."""
    flat = {}
    for key, value in config.items():
        if isinstance(value, ConfigDict | Mapping):
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[prefix + key] = _lists_to_tuples(value)
    return flat


def _lists_to_tuples(value: Any) -> Any:
    """Converts nested lists to tuples, so that a config read from JSON equals the one written."""
    if isinstance(value, list | tuple):
        return tuple(_lists_to_tuples(element) for element in value)
    return value


def is_option(key: str) -> bool:
    """Returns whether the key lies in one of the groups that take any key."""
    return key.startswith(tuple(f"{group}." for group in OPEN_GROUPS))


def has_key(config: ConfigDict, key: str) -> bool:
    """Returns whether the config has this dotted key. A group, such as "model", is not a key."""
    try:
        return not isinstance(config[key], ConfigDict)
    except (KeyError, TypeError):
        return False


def override(config: ConfigDict, key: str, value: Any) -> None:
    """Sets a key that exists, or an option. Text, as from a flag, is parsed as the key's type."""
    if is_option(key):
        set_option(config, key, _parse_option(value) if isinstance(value, str) else value)
        return
    if not has_key(config, key):
        closest = difflib.get_close_matches(key, flatten(config), n=1)
        hint = f"Did you mean {closest[0]}?" if closest else "docs/config.md lists the keys."
        raise UserError(f"Unknown config key {key}. {hint}")

    group_name, _, name = key.rpartition(".")
    group = config[group_name] if group_name else config
    key_type = group.get_type(name)
    if key_type is str and not isinstance(value, _TYPES_FOR_TEXT_KEYS):
        raise UserError(
            f"{key} cannot be a {type(value).__name__}. Give text. A table in memory goes to "
            "train_and_evaluate or load_dataset, as events, users, items, behaviour or clicks."
        )
    try:
        if value is not None and (isinstance(value, str) or key_type is str):
            value = _parse(str(value), key_type)
        group[name] = tuple(value) if isinstance(value, list) else value
    except (ValueError, KeyError, SyntaxError, TypeError):
        expected = _TYPE_DESCRIPTIONS.get(key_type, _LIST_DESCRIPTION)
        raise UserError(f"{key} cannot be {value!r}. Give {expected}.") from None


def set_option(config: ConfigDict, key: str, value: Any) -> None:
    """Sets an option to the value as it is, and creates any groups that its name needs."""
    try:
        json.dumps(value, allow_nan=False)
    except (TypeError, ValueError):
        raise UserError(
            f"{key} cannot be {value!r}, since config.json must hold it. Give a finite number, "
            "text, True, False, None or a list of these."
        ) from None

    *group_names, name = key.split(".")
    group = config
    for group_name in group_names:
        with group.unlocked():
            if group_name not in group:
                group[group_name] = ConfigDict()
        group = group[group_name]
    with group.unlocked(), group.ignore_type():
        group[name] = _lists_to_tuples(value)


def _parse_option(text: str) -> Any:
    """Parses an option's text. It has no declared type, so it is a Python literal or plain text."""
    literal = text.capitalize() if text in ("true", "false") else text
    try:
        return ast.literal_eval(literal)
    except (ValueError, SyntaxError):
        return text


def _parse(text: str, key_type: type) -> Any:
    """Parses a flag's text as a value of the key's type."""
    if key_type is bool:
        return _BOOLEANS[text.lower()]
    if key_type is tuple:
        return parse_list(text)
    if key_type is float and text == "None":
        return None
    return key_type(text)


def parse_list(text: str) -> tuple:
    """Parses a list that is written as `a,b` or as a Python literal.

    In the first form, only plain whole numbers become numbers: "8,a,007" gives (8, "a", "007").
    """
    if text.startswith(("(", "[")):
        value = ast.literal_eval(text)
        return tuple(value) if isinstance(value, tuple | list) else (value,)

    elements: list[int | str] = []
    for part in text.split(","):
        word = part.strip()
        if word.isdecimal() and str(int(word)) == word:
            elements.append(int(word))
        elif word:
            elements.append(word)
    return tuple(elements)
