"""This config trains on a simulated log whose clicks follow one known rule.

    python -m bst_jax.main --config=configs/control.py --config.data.edition=depth

Such a log is a control: it shows whether a comparison of models finds an effect that is known to
be there. `data.edition` picks the effect: `attention`, `gap`, `depth` or `none`.
"""

from ml_collections import ConfigDict

from bst_jax import default_config, with_recipe
from bst_jax.data.layouts.control import MEMORY_EVENTS


def get_config(recipe: str = "") -> ConfigDict:
    """Returns the config. `recipe` is what follows the colon in `--config=FILE:RECIPE`."""
    config = default_config()
    config.train.refit = False  # Deliver the model as tested, trained on the training rows alone.
    data = config.data
    data.layout = "control"
    data.edition = "attention"
    data.columns.action = "action"
    data.columns.true_probability = "true_probability"
    data.shop.users = 1500
    data.max_history = MEMORY_EVENTS
    config.model.mlp_dims = (64, 32)
    # Early stopping is off, since a second block finds its rule only after a plateau.
    config.train.patience = 0
    return with_recipe(config, recipe)
