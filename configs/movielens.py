"""MovieLens 100K (Harper and Konstan, 2015): was a film rated 4 or more?

python -m bst_jax.main --config=configs/movielens.py --config.data.path=ml-100k
"""

from ml_collections import ConfigDict

from bst_jax import default_config, with_recipe


def get_config(recipe: str = "") -> ConfigDict:
    config = default_config()
    config.train.refit = False
    data = config.data
    data.layout = "movielens"
    data.columns.category = "first_genre"
    data.columns.label = data.columns.action = "rating"
    data.label.threshold = 4.0
    data.features.user = ("age:numeric", "gender", "occupation")
    data.features.crosses = ("gender*category", "age*item")
    config.model.embed_crosses = False
    config = with_recipe(config, recipe)
    if recipe == "best":  # Chosen on validation.
        config.model.trend_dim = 2
        config.model.match_scale = 1.0
    if recipe == "timeline":  # Chosen on ML-100K's validation rows.
        data.columns.category = "genres"
        data.features.item, data.features.token = ("year:numeric",), ("year",)
        config.model.trend_dim = 2
        config.train.num_epochs = 6
        config.train.batch_size = 512
        config.train.learning_rate = 3e-3
        config.train.table_l2 = 1e-3
    return config
