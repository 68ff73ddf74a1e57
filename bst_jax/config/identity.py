"""What names a run or a trial, and how folders of format version 1 are recognised."""

from typing import Any

from ml_collections import ConfigDict

from bst_jax.config.defaults import default_config
from bst_jax.config.overrides import flatten, override

# The keys that a folder of format version 1 lacks, each with the value that behaves as it did.
ADDED_SINCE_V1: dict[str, Any] = {}


def changed_keys(config: ConfigDict, defaults: ConfigDict | None = None) -> dict[str, Any]:
    """The keys that differ from their defaults. A key that is added later changes no such set."""
    unchanged = flatten(defaults or default_config())
    return {key: value for key, value in flatten(config).items() if value != unchanged[key]}


def with_v1_defaults(config: ConfigDict) -> ConfigDict:
    """A copy in which each added key whose default is not version 1's has version 1's value."""
    copy, defaults = config.copy_and_resolve_references(), flatten(default_config())
    for key, value in ADDED_SINCE_V1.items():
        if value != defaults[key]:
            override(copy, key, value)
    return copy


def as_v1_dict(config: ConfigDict) -> dict[str, Any]:
    """The config as version 1 stored and hashed it: without the added keys."""
    settings = config.to_dict()
    for key in ADDED_SINCE_V1:
        *groups, name = key.split(".")
        group = settings
        for part in groups:
            group = group[part]
        del group[name]
    return settings
