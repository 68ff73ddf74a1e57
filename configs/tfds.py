"""This config trains on a data set that tensorflow-datasets has already prepared.

    python -m bst_jax.main --config=configs/tfds.py --config.data.tfds.data_dir=FOLDER

The names below are those of movielens/100k-ratings. Override them for another data set.
"""

from ml_collections import ConfigDict

from bst_jax import default_config, with_recipe


def get_config(recipe: str = "") -> ConfigDict:
    """Returns the config. `recipe` is what follows the colon in `--config=FILE:RECIPE`."""
    config = default_config()
    config.train.refit = False  # Deliver the model as tested, trained on the training rows alone.
    data = config.data
    data.layout = "tfds"
    data.tfds.name = "movielens/100k-ratings"
    data.columns.item = "movie_id"
    data.columns.label = "user_rating"
    data.label.threshold = 4.0  # A rating of 4 or more is a positive.
    return with_recipe(config, recipe)
