"""Refusing a config that cannot work, before any data is read."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from bst_jax.config.defaults import OPEN_GROUPS, default_config
from bst_jax.config.overrides import flatten, is_option, override, set_option
from bst_jax.core.errors import UserError
from bst_jax.evaluation.metrics import check_metric
from bst_jax.model.encoders import ENCODERS
from bst_jax.settings import MAX_WIDTH

_DEFAULTS = flatten(default_config())
_CHOICES = {
    "data.history": ("all", "positive", "auto"),
    "data.same_time": ("hidden", "file_order"),
    "data.seen": ("auto", "include", "exclude"),
    "data.negatives": ("uniform", "popular"),
    "data.quotes": ("", "double", "none"),
    "data.split.by": ("time", "user"),
    "data.split.ties": ("together", "file_order"),
    "model.position": ("gap", "index", "sinusoid", "none"),
    "model.readout": ("target", "flatten", "mean"),
    "model.dtype": ("float32", "bfloat16"),
    "model.matmul_precision": ("", "bfloat16", "tensorfloat32", "float32"),
    "train.init_rows": ("new", "all"),
    "train.table_update": ("auto", "touched", "dense"),
}
_POSITIVE = """
    data.max_history data.min_count data.num_negatives data.split.last_events
    data.split.valid_fraction data.features.numeric_buckets
    data.features.max_cross_rows data.shop.users data.shop.events_per_user model.num_blocks
    model.num_heads model.item_dim model.position_dim model.feature_dim train.batch_size
    train.num_epochs train.learning_rate train.evals_per_epoch train.steps_per_dispatch
    model.trend_dim model.small_table_scale model.encoder_scale model.hidden_dim model.event_reach
    train.batch_windows train.softmax_items model.logit_scale data.features.vector_dim
""".split()  # noqa: SIM905
MAX_LAYERS = 100
# Widths have the limit MAX_WIDTH.
LIMITS = {
    "data.max_history": 100_000,
    "data.num_negatives": 10_000,
    "data.features.numeric_buckets": 10_000,
    "data.features.max_cross_rows": 2**30,
    "data.shop.users": 10_000_000,
    "data.shop.events_per_user": 100_000,
    "model.num_blocks": MAX_LAYERS,
    "model.event_reach": 10_000,
    "model.candidates": 10_000,
    "train.batch_size": 2**22,
    "train.steps_per_dispatch": 10_000,
}
_BELOW_ONE = ("model.dropout_rate", "train.id_dropout_rate", "train.average_decay")


def resolve(config: ConfigDict | Mapping[str, Any]) -> ConfigDict:
    """A checked copy of the config, with the defaults for any key that it lacks."""
    resolved = default_config()
    for key, value in flatten(config).items():
        if is_option(key):
            set_option(resolved, key, value)
        elif key not in _DEFAULTS or value is not _DEFAULTS[key]:
            override(resolved, key, value)
            _check_value(key, resolved[key])
    if resolved.model.name not in ENCODERS and ":" not in resolved.model.name:
        raise UserError(
            f"model.name cannot be {resolved.model.name!r}. Use one of: {', '.join(ENCODERS)}; "
            "or module:Class for an encoder of your own."
        )
    widths = resolved.model.mlp_dims
    if len(widths) > MAX_LAYERS or not all(
        isinstance(w, int) and 0 < w <= MAX_WIDTH for w in widths
    ):
        raise UserError(
            f"model.mlp_dims must hold up to {MAX_LAYERS} positive whole numbers, as in "
            f"256,128,64. The limit of a width is {MAX_WIDTH:,}."
        )
    if resolved.data.split.valid_fraction + resolved.data.split.test_fraction >= 1:
        raise UserError(
            "data.split.valid_fraction and test_fraction leave no rows for training. Lower them."
        )
    if not all(type(k) is int and k > 0 for k in resolved.train.ranking_k):
        raise UserError("train.ranking_k must hold positive whole numbers, as in 10,20.")
    check_metric("train.select_by", resolved.train.select_by, resolved.train.ranking_k)
    _check_labels(resolved.data.columns.labels, resolved.train.label_weights)
    resolved.lock()
    for group in OPEN_GROUPS:
        resolved[group].unlock()
    return resolved


def with_encoder_located(config: ConfigDict) -> ConfigDict:
    """A text encoder's folder gets its absolute path, so that the run loads from anywhere."""
    name = config.data.features.text_encoder
    if not (name and (folder := Path(name).expanduser()).is_dir()):
        return config
    return resolve(flatten(config) | {"data.features.text_encoder": str(folder.resolve())})


def _check_labels(labels: tuple, weights: tuple) -> None:
    if len(set(labels)) < len(labels):
        raise UserError("data.columns.labels names a column twice.")
    usable = all(isinstance(weight, int | float) and 0 <= weight < math.inf for weight in weights)
    if weights and (len(weights) != len(labels) or not usable):
        raise UserError(
            f"train.label_weights is {weights}. Give a number of at least 0 for each of the "
            f"{len(labels)} data.columns.labels."
        )


def _check_value(key: str, value: object) -> None:
    choices = _CHOICES.get(key)
    if choices and value not in choices:
        listed = ", ".join(map(str, filter(None, choices)))
        raise UserError(f"{key} cannot be {value!r}. Use one of: {listed}.")
    if value is None and key not in ("data.label.threshold", "data.outcome_delay"):
        raise UserError(f"{key} cannot be None. Give a value.")
    if not isinstance(value, int | float) or key == "data.label.threshold":
        return
    if not math.isfinite(value) or value < 0 or (key in _POSITIVE and value == 0):
        bound = "above 0" if key in _POSITIVE else "of at least 0"
        raise UserError(f"{key} is {value}. Give a finite number {bound}.")
    if value > (limit := MAX_WIDTH if key.endswith("_dim") else LIMITS.get(key, math.inf)):
        raise UserError(f"{key} is {value:,}, and the limit is {limit:,}. Lower it.")
    if key in _BELOW_ONE and value >= 1:
        raise UserError(f"{key} is {value}. Give a number from 0 to below 1.")
    if key == "seed" and value >= 2**32:
        raise UserError(f"seed is {value}. Give a number below 2**32.")
