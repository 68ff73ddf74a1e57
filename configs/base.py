"""This config trains BST on a simulated shop, so it needs no file and no network.

    python -m bst_jax.main --config=configs/base.py

Start here to try the code, or a change to the model. To train on your own data, use `log.py`.

A flag overrides any key, as in `--config.model.num_blocks=2`. A *recipe* is a named set of keys
that picks a model and its training. Name one after a colon, as in `configs/base.py:paper`.
docs/config.md lists the keys and the recipes.
"""

from ml_collections import ConfigDict

from bst_jax import default_config, with_recipe


def get_config(recipe: str = "") -> ConfigDict:
    """Returns the config. `recipe` is what follows the colon in `--config=FILE:RECIPE`."""
    config = default_config()
    config.train.refit = False  # Deliver the model as tested, trained on the training rows alone.

    data = config.data
    data.layout = "shop"  # The log is generated, at the size that the keys `data.shop.*` give.
    # The simulation knows each click's probability, which shows how well any model could score.
    data.columns.true_probability = "true_probability"

    # These are the paper's "other features". A name is a column, and its kind or its embedding's
    # width may follow a colon. A `numeric` column holds a number, and a `multi` column a list.
    data.features.user = ("age:numeric", "gender:4")
    data.features.item = ("shop", "price:numeric", "tags:multi")
    data.features.context = ("slot:4",)
    data.features.crosses = ("gender*category",)  # A cross has a value for each pair of values.

    config.train.num_epochs = 4
    # The recipe comes last, so its keys replace any that were set above.
    return with_recipe(config, recipe)
