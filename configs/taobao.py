"""This config trains on Taobao's UserBehavior.csv (Tianchi data set 649).

    python -m bst_jax.main --config=configs/taobao.py --config.data.path=UserBehavior.csv

The log has no label. The task is to tell a user's next item from a randomly drawn one.
"""

from ml_collections import ConfigDict

from bst_jax import default_config, with_recipe


def get_config(recipe: str = "") -> ConfigDict:
    """Returns the config. `recipe` is what follows the colon in `--config=FILE:RECIPE`."""
    config = default_config()
    config.train.refit = False  # Deliver the model as tested, trained on the training rows alone.
    data = config.data
    data.layout = "taobao"
    data.columns.label = ""
    data.columns.action = "behavior"
    # The log covers nine days, but the file has stray timestamps from 1902 to 2037.
    data.start = "2017-11-25T00:00+08:00"
    data.end = "2017-12-04T00:00+08:00"
    data.split.valid_start = "2017-12-02T00:00+08:00"
    data.split.test_start = "2017-12-03T00:00+08:00"
    config.train.num_epochs = 1
    return with_recipe(config, recipe)
