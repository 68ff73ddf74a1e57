"""This config trains on EB-NeRD, the news log of Ekstra Bladet (RecSys Challenge 2024).

    python -m bst_jax.main --config=configs/ebnerd.py:timeline --config.data.path=ebnerd_demo

The task is to predict which article of a displayed list was clicked.
"""

from ml_collections import ConfigDict

from bst_jax import default_config, with_recipe


def get_config(recipe: str = "") -> ConfigDict:
    """Returns the config. `recipe` is what follows the colon in `--config=FILE:RECIPE`."""
    config = default_config()
    config.train.refit = False  # Deliver the model as tested, trained on the training rows alone.
    config.data.layout = "ebnerd"
    # The publisher shuffles each list, so the display positions are not known.
    config.data.columns.position = ""
    config.data.split.valid_start = "2023-05-24T07:00"
    config.data.split.test_start = "2023-05-25T07:00"
    config.data.features.context = ("device_type", "is_subscriber", "on_article")
    return with_recipe(config, recipe)
