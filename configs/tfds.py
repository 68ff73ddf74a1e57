"""A prepared tensorflow-datasets data set. The defaults fit movielens/100k-ratings.

python -m bst_jax.main --config=configs/tfds.py --config.data.tfds.data_dir=FOLDER
"""

from ml_collections import ConfigDict

from bst_jax import default_config, with_recipe


def get_config(recipe: str = "") -> ConfigDict:
    config = default_config()
    config.train.refit = False
    data = config.data
    data.layout = "tfds"
    data.tfds.name = "movielens/100k-ratings"
    data.columns.item = "movie_id"
    data.columns.label = "user_rating"
    data.label.threshold = 4.0
    return with_recipe(config, recipe)
