"""Your own log: user_id, item_id, timestamp and, if it has them, category and label.

python -m bst_jax.main --config=configs/log.py --config.data.path=events.csv
"""

from ml_collections import ConfigDict

from bst_jax import default_config, with_recipe


def get_config(recipe: str = "") -> ConfigDict:
    config = default_config()
    # A log may have millions of items, and `dense` would move them all at every step.
    # `best` and `timeline` pay that price, since `dense` is more accurate.
    config.train.table_update = "dense" if recipe in ("best", "timeline") else "touched"
    return with_recipe(config, recipe)
