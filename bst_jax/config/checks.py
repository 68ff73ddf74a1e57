"""Refusing a config that cannot work, before any data is read."""

import math
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from bst_jax.config.defaults import OPEN_GROUPS, default_config
from bst_jax.config.overrides import flatten, is_option, override, set_option
from bst_jax.errors import UserError
from bst_jax.model.encoders import ENCODERS

_CHOICES = {
    "data.history": ("all", "positive"),
    "data.quotes": ("", "double", "none"),
    "data.split.by": ("time", "user"),
    "model.position": ("gap", "index", "sinusoid", "none"),
    "model.readout": ("target", "flatten", "mean"),
    "model.dtype": ("float32", "bfloat16"),
    "train.table_update": ("touched", "dense"),
}
_POSITIVE = """
    data.max_history data.min_count data.num_negatives data.split.last_events
    data.split.valid_fraction data.split.test_fraction data.features.numeric_buckets
    data.features.max_cross_rows data.shop.users data.shop.events_per_user model.num_blocks
    model.num_heads model.item_dim model.position_dim model.feature_dim train.batch_size
    train.num_epochs train.learning_rate train.evals_per_epoch train.steps_per_dispatch
    model.trend_dim model.small_table_scale model.encoder_scale
""".split()  # noqa: SIM905
_BELOW_ONE = ("model.dropout_rate", "train.id_dropout_rate", "train.average_decay")


def resolve(config: ConfigDict | Mapping[str, Any]) -> ConfigDict:
    """A checked copy of the config, with the defaults for any key that it lacks."""
    resolved = default_config()
    for key, value in flatten(config).items():
        (set_option if is_option(key) else override)(resolved, key, value)
    for key, value in flatten(resolved).items():
        if not is_option(key):
            _check_value(key, value)
    if resolved.model.name not in ENCODERS and ":" not in resolved.model.name:
        raise UserError(
            f"model.name cannot be {resolved.model.name!r}. Use one of: {', '.join(ENCODERS)}; "
            "or module:Class for an encoder of your own."
        )
    if not all(isinstance(width, int) and width > 0 for width in resolved.model.mlp_dims):
        raise UserError("model.mlp_dims must hold positive whole numbers, as in 256,128,64.")
    if resolved.data.split.valid_fraction + resolved.data.split.test_fraction >= 1:
        raise UserError(
            "data.split.valid_fraction and test_fraction leave no rows for training. Lower them."
        )
    resolved.lock()
    for group in OPEN_GROUPS:
        resolved[group].unlock()
    return resolved


def _check_value(key: str, value: object) -> None:
    choices = _CHOICES.get(key)
    if choices and value not in choices:
        listed = ", ".join(filter(None, choices))
        raise UserError(f"{key} cannot be {value!r}. Use one of: {listed}.")
    if value is None and key not in ("data.label.threshold", "train.adagrad_accumulator"):
        raise UserError(f"{key} cannot be None. Give a value.")
    if not isinstance(value, int | float) or key == "data.label.threshold":
        return
    if not math.isfinite(value) or value < 0 or (key in _POSITIVE and value == 0):
        bound = "above 0" if key in _POSITIVE else "of at least 0"
        raise UserError(f"{key} is {value}. Give a finite number {bound}.")
    if key in _BELOW_ONE and value >= 1:
        raise UserError(f"{key} is {value}. Give a number from 0 to below 1.")
    if key == "seed" and value >= 2**32:
        raise UserError(f"seed is {value}. Give a number below 2**32.")
