"""This module defines the recipes, such as the `timeline` of `--config=configs/log.py:timeline`.

A recipe is a named set of changes to the default config, which picks a model and its training. A
config file describes a log and then applies a recipe, so any recipe works with any log.
"""

from collections.abc import Callable
from typing import Any

from ml_collections import ConfigDict

from bst_jax.config.defaults import default_config
from bst_jax.config.overrides import flatten
from bst_jax.core.errors import UserError


def with_recipe(config: ConfigDict, recipe: str) -> ConfigDict:
    """Applies a recipe to a config. A config file calls this in its `get_config`.

    Args:
        config: A config from `default_config`. It is changed in place.
        recipe: "paper", "best", "timeline" or "next_item". "" changes nothing.

    Returns:
        The same config.

    Raises:
        UserError: If there is no such recipe.
    """
    if recipe not in _RECIPES:
        names = ", ".join(f":{name}" for name in _RECIPES if name)
        raise UserError(f"Unknown recipe {recipe!r} after the config's name. Use {names}, or none.")
    _RECIPES[recipe](config)
    return config


def nearest_recipe(config: ConfigDict) -> ConfigDict:
    """Returns the default config under the recipe from which `config` differs in the fewest keys.

    A config does not record its recipe. This finds it again, so that the values that the user has
    set can be told from those that came with the recipe.
    """
    recipes = [with_recipe(default_config(), recipe) for recipe in _RECIPES]
    return min(recipes, key=lambda recipe: len(changed_keys(config, recipe)))


def changed_keys(config: ConfigDict, baseline: ConfigDict | None = None) -> dict[str, Any]:
    """Returns the config's keys and values that differ from the baseline's, or from the defaults.

    Runs' folders are named by a digest of this, which stays the same when the package gains a key.
    """
    baseline_keys = flatten(baseline or default_config())
    return {
        key: value
        for key, value in flatten(config).items()
        if key not in baseline_keys or value != baseline_keys[key]
    }


def _use_paper_settings(config: ConfigDict) -> None:
    """Sets up BST with the paper's architecture and training, and none of this package's extras."""
    config.data.max_history = 20
    config.data.history = "positive"
    config.data.position_bias = False

    model = config.model
    model.num_blocks = 1
    model.num_heads = 8
    model.mlp_dims = (1024, 512, 256)
    model.dropout_rate = 0.2
    model.mlp_dropout = False
    model.item_dim = 32
    model.category_dim = 32
    model.position_dim = 32
    model.user_dim = 32
    model.embed_crosses = True
    model.baseline_position = False
    model.encoder_scale = 0.02
    model.qk_norm = False

    train = config.train
    train.batch_size = 256
    train.min_epoch_steps = 0
    train.num_epochs = 1
    train.optimizer = "adagrad"
    train.learning_rate = 0.01
    train.table_l2 = 0.0
    train.average_decay = 0.0
    train.table_update = "touched"


def _use_best_settings(config: ConfigDict) -> None:
    """Sets up BST with longer histories, item trends and further inputs of the MLP.

    A config file may then change the sizes, the learning rate and the features for its log.
    """
    config.data.max_history = 50
    config.data.item_trends = True
    config.data.live_counts = False
    config.model.small_table_scale = 10.0
    # `small_table_scale` already makes the tokens large enough for attention to tell them apart. It
    # validates better alone than with the scaling that the next two keys turn off.
    config.model.encoder_scale = 1.0
    config.model.qk_norm = False
    config.model.summary_dim = 32
    config.model.match_scale = 3.0
    config.model.product_scale = 3.0


def _use_timeline_settings(config: ConfigDict) -> None:
    """Sets up the timeline model, which scores many examples from one pass over a long history.

    A config file may then change the sizes, the rates and the features for its log.
    """
    config.data.max_history = 200
    config.data.history = "auto"
    config.data.item_trends = True

    model = config.model
    model.name = "timeline"
    model.mlp_dims = (128, 64)
    model.small_table_scale = 10.0
    model.encoder_scale = 0.3
    model.match_scale = 1.0
    model.product_scale = 3.0
    model.quantile_scale = 4.0

    train = config.train
    train.batch_size = 1024
    train.learning_rate = 4e-3
    train.request_weight = 0.3
    train.table_l2 = 3e-4
    train.average_decay = 0.99


def _use_next_item_settings(config: ConfigDict) -> None:
    """Sets up the next-item model, which ranks the whole catalogue, with its second stage."""
    config.data.max_history = 50

    model = config.model
    model.name = "next_item"
    model.candidates = 100
    model.hidden_dim = 64
    model.item_dim = 64
    model.category_dim = 64
    model.feature_dim = 64
    model.action_dim = 64
    model.max_table_size = 2**26
    model.num_blocks = 2
    model.event_reach = 8
    model.logit_scale = 9.0
    model.logit_scale_rate = 0.06
    model.summary_scale = 1.0
    model.mlp_dims = (128,)
    model.dropout_rate = 0.4
    model.encoder_scale = 0.05

    train = config.train
    train.batch_size = 1024
    train.batch_windows = 32
    train.learning_rate = 6e-3
    train.weight_decay = 0.1
    train.id_dropout_rate = 0.15
    train.dropout_events = 16
    train.spectral_init = True
    train.following_share = 0.3
    train.correct_drift = True
    train.repeat_margin = 1.0
    train.min_epoch_steps = 100
    train.num_epochs = 16
    train.evals_per_epoch = 1
    train.patience = 3
    train.select_by = "ndcg@10"
    train.table_l2 = 0.0
    train.table_update = "touched"
    train.average_decay = 0.999


_RECIPES: dict[str, Callable[[ConfigDict], None]] = {
    "": lambda config: None,
    "paper": _use_paper_settings,
    "best": _use_best_settings,
    "timeline": _use_timeline_settings,
    "next_item": _use_next_item_settings,
}
