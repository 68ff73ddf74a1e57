"""This config trains on your own log of events.

    python -m bst_jax.main --config=configs/log.py --config.data.path=events.csv

The log needs the columns `user_id`, `item_id` and `timestamp`. The columns `category` and `label`
are read if it has them. If a column has another name, give it in a flag, as in
`--config.data.columns.user=customer`.

Every key has its default here, and docs/config.md lists them. A *recipe* is a named set of keys
that picks a model and its training. Name one after a colon:

    log.py              BST, with the default settings
    log.py:paper        BST, with the paper's architecture and training
    log.py:best         BST, with longer histories, item trends and further inputs
    log.py:timeline     a model that scores many examples from one pass over a long history
    log.py:next_item    a model that ranks the whole catalogue
"""

from ml_collections import ConfigDict

from bst_jax import default_config, with_recipe


def get_config(recipe: str = "") -> ConfigDict:
    """Returns the config. `recipe` is what follows the colon in `--config=FILE:RECIPE`."""
    return with_recipe(default_config(), recipe)
