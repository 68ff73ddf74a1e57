"""This config trains on a data set in the format of RecBole, its "atomic files".

    python -m bst_jax.main --config=configs/recbole.py --config.data.path=FOLDER

If there is no label column, and no rule turns the ratings into labels, negatives are sampled.
"""

from ml_collections import ConfigDict

from bst_jax import default_config, with_recipe


def get_config(recipe: str = "") -> ConfigDict:
    """Returns the config. `recipe` is what follows the colon in `--config=FILE:RECIPE`."""
    config = default_config()
    config.train.refit = False  # Deliver the model as tested, trained on the training rows alone.
    config.data.layout = "recbole"
    return with_recipe(config, recipe)
