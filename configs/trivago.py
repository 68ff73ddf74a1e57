"""This config trains on Trivago's hotel searches (RecSys Challenge 2019).

    python -m bst_jax.main --config=configs/trivago.py:timeline \\
      --config.data.path=impressions.parquet --config.data.behaviour_path=actions.parquet

The task is to predict which hotel of a search was clicked. docs/tutorial.md makes the two files
from the publisher's train.csv.
"""

from ml_collections import ConfigDict

from bst_jax import default_config, with_recipe


def get_config(recipe: str = "") -> ConfigDict:
    """Returns the config. `recipe` is what follows the colon in `--config=FILE:RECIPE`."""
    config = default_config()
    config.train.refit = False  # Deliver the model as tested, trained on the training rows alone.
    config.data.columns.action = "action"
    config.data.split.test_fraction = 0.2
    # Only :paper reads the position as a feature. The other recipes learn it as a bias.
    config.data.features.context = ("position", "price:numeric", "device", "platform")
    return with_recipe(config, recipe)
