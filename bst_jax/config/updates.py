"""The settings of an update, which follow from those of the run that it starts from."""

from typing import Any

from ml_collections import ConfigDict

from bst_jax.config.checks import resolve, with_encoder_located
from bst_jax.config.defaults import default_config
from bst_jax.config.overrides import flatten
from bst_jax.config.recipes import nearest_recipe
from bst_jax.core.errors import UserError

_RATES = ("train.learning_rate", "train.table_learning_rate")
_DATES = ("data.split.valid_start", "data.split.test_start")
FIRST_RUN_KEYS = (
    *_RATES,
    *_DATES,
    "train.num_epochs",
    "train.evals_per_epoch",
    "train.table_l2",
    "train.warmup_steps",
    *("train.batch_size", "train.min_epoch_steps"),
)
# The keys that say what the weights and the optimizer's state mean, and exceptions among them.
_FIXED = (
    *("model.", "data.features.", "data.item_trends", "data.live_counts", "data.label."),
    *("data.columns.label", "data.columns.action", "data.columns.category", "data.position_bias"),
    *("train.optimizer", "train.table_optimizer"),
)
_FREE = (
    *("model.dropout_rate", "model.mlp_dropout", "model.dtype", "model.matmul_precision"),
    *("train.optimizer_options", "train.table_optimizer_options"),
)
_FILE_KEYS = ("time_format", "column_names", "sheets")
# An update takes any other key that it leaves unsaid from the earlier run.
_NOT_INHERITED = (
    *FIRST_RUN_KEYS,
    *("data.path", "data.users_", "data.items_", "data.layout", "data.edition", "data.tfds."),
    *("data.encoding", "data.quotes", "data.sheets", "data.column_names", "data.time_"),
    *("data.behaviour_path", "data.clicks_path"),
    *(f"data.{log}.{key}" for log in ("behaviour", "clicks") for key in _FILE_KEYS),
    *("data.end", "data.split.period", "data.cache_dir", "data.shop."),
    *("train.init_", "train.max_steps", "train.evaluate_test", "train.refit"),
    *("data.split.ties", "data.repeat_negatives"),
)


def catch_up_rates(first_run: dict[str, Any], batch_size: int) -> dict[str, Any]:
    """One whole pass at half the rate, in batches of the size that the weights were trained with.

    Smaller batches would give the few new rows more weight than the others had, and L2 would fade
    every id that they seldom hold.
    """
    halved = {key: first_run[key] / 2 for key in _RATES}
    once = {"train.num_epochs": 1, "train.evals_per_epoch": 1, "train.warmup_steps": 0}
    batches = {"train.batch_size": batch_size, "train.min_epoch_steps": 0}
    return halved | once | batches | {"train.table_l2": 0.0}


def as_update(
    config: ConfigDict, earlier: ConfigDict, first_run: dict[str, Any], batch_size: int
) -> ConfigDict:
    """The config, with what it leaves unsaid taken from the `earlier` run.

    An update's command usually repeats the first run's. So rates and split dates that are the same
    as that run's count as unsaid too.
    """
    now, was = (flatten(with_encoder_located(own)) for own in (config, earlier))
    recipe = flatten(nearest_recipe(config))
    usual = recipe if recipe == flatten(nearest_recipe(earlier)) else flatten(default_config())
    unsaid = [key for key in was if now.get(key) == usual.get(key)]
    now |= {key: was[key] for key in unsaid if not key.startswith(_NOT_INHERITED)}
    _refuse_changes(was, now)
    if config.train.init_rows == "new":
        rates = catch_up_rates(first_run, batch_size)
        now |= {key: rates[key] for key in rates if now[key] in (first_run[key], recipe[key])}
        if all(now[key] == first_run[key] for key in _DATES):
            now |= dict.fromkeys(_DATES, "")
    return resolve(now)


def _refuse_changes(was: dict[str, Any], now: dict[str, Any]) -> None:
    fixed = [key for key in was | now if key.startswith(_FIXED) and not key.startswith(_FREE)]
    # These columns may have new names, but not each other's.
    roles = [f"data.columns.{role}" for role in ("user", "item", "timestamp", "category")]
    fixed += [key for key in roles[:3] if now[key] in map(was.get, roles)]
    if not now["data.columns.label"]:  # It may only confirm that the log has no labels.
        fixed.remove("data.columns.label")
    if changed := [key for key in fixed if was.get(key) != now.get(key)]:
        lines = "".join(f"\n  {key}: was {was.get(key)!r}, now {now.get(key)!r}" for key in changed)
        raise UserError(
            "The weights of train.init_from were trained for other columns or another model. Keep "
            f"these keys, or train from the start:{lines}"
        )
