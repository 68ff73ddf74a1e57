"""EB-NeRD (Ekstra Bladet, RecSys Challenge 2024): which article of a list was clicked?

python -m bst_jax.main --config=configs/ebnerd.py:timeline --config.data.path=ebnerd_demo
"""

from ml_collections import ConfigDict

from bst_jax import default_config, with_recipe


def get_config(recipe: str = "") -> ConfigDict:
    config = default_config()
    config.train.refit = False
    config.data.layout = "ebnerd"
    config.data.columns.position = ""  # The publisher shuffles each list.
    config.data.split.valid_start = "2023-05-24T07:00"
    config.data.split.test_start = "2023-05-25T07:00"
    config.data.features.context = ("device_type", "is_subscriber", "on_article")
    return with_recipe(config, recipe)
