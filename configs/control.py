"""Simulated logs with one known effect each: `attention`, `gap`, `depth` or `none`.

python -m bst_jax.main --config=configs/control.py --config.data.edition=depth
"""

from ml_collections import ConfigDict

from bst_jax import default_config, with_recipe
from bst_jax.data.layouts.control import MEMORY_EVENTS


def get_config(recipe: str = "") -> ConfigDict:
    config = default_config()
    config.train.refit = False
    data = config.data
    data.layout = "control"
    data.edition = "attention"
    data.columns.action = "action"
    data.columns.true_probability = "true_probability"
    data.shop.users = 1500
    data.max_history = MEMORY_EVENTS
    config.model.mlp_dims = (64, 32)
    config.train.patience = 0  # A second block finds its rule only after a plateau.
    return with_recipe(config, recipe)
