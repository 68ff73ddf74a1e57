"""A simulated shop that needs no file and no network.

python -m bst_jax.main --config=configs/base.py
"""

from ml_collections import ConfigDict

from bst_jax import default_config, with_recipe


def get_config(recipe: str = "") -> ConfigDict:
    config = default_config()
    config.train.refit = False
    config.data.layout = "shop"
    config.data.columns.true_probability = "true_probability"
    config.data.features.user = ("age:numeric", "gender:4")
    config.data.features.item = ("shop", "price:numeric", "tags:multi")
    config.data.features.context = ("slot:4",)
    config.data.features.crosses = ("gender*category",)
    config.train.num_epochs = 4
    return with_recipe(config, recipe)
