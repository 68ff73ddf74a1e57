"""This config trains on MovieLens 100K (Harper and Konstan, 2015).

    python -m bst_jax.main --config=configs/movielens.py --config.data.path=ml-100k

The task is to predict whether a film was rated 4 or more.
"""

from ml_collections import ConfigDict

from bst_jax import default_config, with_recipe


def get_config(recipe: str = "") -> ConfigDict:
    """Returns the config. `recipe` is what follows the colon in `--config=FILE:RECIPE`."""
    config = default_config()
    config.train.refit = False  # Deliver the model as tested, trained on the training rows alone.
    data = config.data
    data.layout = "movielens"
    data.columns.category = "first_genre"
    data.columns.label = "rating"
    data.columns.action = "rating"  # The model sees the rating of each film in the history.
    data.label.threshold = 4.0
    data.features.user = ("age:numeric", "gender", "occupation")
    data.features.crosses = ("gender*category", "age*item")
    config.model.embed_crosses = False

    # The changes to the recipes were chosen on ML-100K's validation rows.
    config = with_recipe(config, recipe)
    if recipe == "best":
        config.model.trend_dim = 2
        config.model.match_scale = 1.0
    if recipe == "timeline":
        data.columns.category = "genres"
        data.features.item = ("year:numeric",)
        data.features.token = ("year",)
        config.model.trend_dim = 2
        config.train.num_epochs = 6
        config.train.batch_size = 512
        config.train.learning_rate = 3e-3
        config.train.table_l2 = 1e-3
    return config
