"""This config trains on train and test files whose rows already hold their histories.

    python -m bst_jax.main --config=configs/bars.py --config.data.path=FOLDER

The columns have the names that they have in the Amazon data set of the BARS benchmark.
"""

from ml_collections import ConfigDict

from bst_jax import default_config, with_recipe


def get_config(recipe: str = "") -> ConfigDict:
    """Returns the config. `recipe` is what follows the colon in `--config=FILE:RECIPE`."""
    config = default_config()
    config.train.refit = False  # Deliver the model as tested, trained on the training rows alone.
    data = config.data
    data.layout = "split_files"
    data.columns.category = "cate_id"
    data.columns.split = "split"
    data.columns.item_history = "item_history"
    data.columns.category_history = "cate_history"
    data.features.list_separator = "^"  # A history is written like "12^7^31".
    config.model.position = "index"  # These histories have no times, and so no time gaps.
    return with_recipe(config, recipe)
