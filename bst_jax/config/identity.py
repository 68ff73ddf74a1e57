"""What names a run or a trial, and the config as older format versions had it."""

from collections.abc import Container
from typing import Any

from ml_collections import ConfigDict

from bst_jax.config.defaults import OPEN_GROUPS, default_config
from bst_jax.config.overrides import flatten, is_option, override

# The keys that a folder of an older format lacks, each with the value that behaves as it did.
ADDED_SINCE_V2: dict[str, Any] = {"train.refit": False, "data.split.ties": "file_order"}
ADDED_SINCE_V1: dict[str, Any] = ADDED_SINCE_V2 | {
    "data.columns.weight": "",
    "data.features.derived": (),
    "data.sheets": (),
    "data.users_sheets": (),
    "data.items_sheets": (),
    "data.column_names": (),
    "data.users_column_names": (),
    "data.items_column_names": (),
    "data.missing_values": (),
    "data.literal_values": (),
    "data.reader_version": 1,
    "data.time_zones": (),
    "data.drop_repeats": False,
    "data.split.period": 0,
    "data.columns.labels": (),
    "data.features.vector_dim": 128,
    "data.features.text_encoder": "",
    "train.label_weights": (),
    "train.init_from": "",
    "train.init_rows": "new",
    "data.same_time": "hidden",
    "data.seen": "auto",
    "data.negatives": "uniform",
    "data.repeat_negatives": False,
    "model.logit_scale": 12.0,
    "model.max_table_size": 0,
    "train.softmax_items": 4096,
    "model.era_dim": 0,
    "train.select_by": "auc",
    "train.ranking_k": (10,),
    "train.ranking_users": 0,
    "model.baseline_position": True,
    "model.encoder_scale": 1.0,
    "model.qk_norm": False,
    "model.even_attention": False,
    "model.matmul_precision": "",
    "model.hidden_dim": 32,
    "model.event_reach": 16,
    "train.batch_windows": 16,
    "train.min_epoch_steps": 0,
    "train.loss": "cross_entropy",
    "train.schedule": "constant",
    "train.warmup_steps": 0,
    "train.clip_norm": 0.0,
    "train.table_optimizer": "",
    "train.table_learning_rate": 0.0,
}
# By format version: those of them that a config or a recipe now changes without being asked to.
_SINCE_V2 = (*ADDED_SINCE_V2, "data.repeat_negatives")
CHANGED_BY_DEFAULT = {
    1: (
        *("data.reader_version", "model.baseline_position", "model.encoder_scale"),
        *("model.qk_norm", "train.min_epoch_steps", *_SINCE_V2),
    ),
    2: _SINCE_V2,
}


def changed_keys(config: ConfigDict, defaults: ConfigDict | None = None) -> dict[str, Any]:
    """The keys that differ from their defaults. A key that is added later changes no such set."""
    unchanged = flatten(defaults or default_config())
    return {k: v for k, v in flatten(config).items() if k not in unchanged or v != unchanged[k]}


def with_defaults_of(version: int, config: ConfigDict, keep: Container[str] = ()) -> ConfigDict:
    """A copy of the config with the defaults of that format version, except in `keep`."""
    copy = config.copy_and_resolve_references()
    for key in CHANGED_BY_DEFAULT.get(version, ()):
        if key not in keep:
            override(copy, key, ADDED_SINCE_V1[key])
    return copy


def fits_v1(config: ConfigDict) -> bool:
    """Whether the config asks for nothing that version 1 lacked."""
    flat = flatten(with_defaults_of(1, config))
    return ADDED_SINCE_V1.items() <= flat.items() and not any(map(is_option, flat))


def as_stored_by(version: int, config: ConfigDict) -> dict[str, Any]:
    """The config as that format version stores it: without the keys added since."""
    settings = config.to_dict()
    for key in {1: (*ADDED_SINCE_V1, *OPEN_GROUPS), 2: (*ADDED_SINCE_V2,)}.get(version, ()):
        *groups, name = key.split(".")
        group = settings
        for part in groups:
            group = group[part]
        del group[name]
    return settings
