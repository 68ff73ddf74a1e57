"""This config trains on Online Retail (Chen, Sain and Guo, 2012), a shop's invoices.

    python -m bst_jax.main --config=configs/retail.py:next_item --config.data.path=online-retail

The task is to predict what is in a customer's next basket. The config is `log.py`, with the
columns and the split of this log.
"""

from ml_collections import ConfigDict

from bst_jax import load_config


def get_config(recipe: str = "") -> ConfigDict:
    """Returns the config. `recipe` is what follows the colon in `--config=FILE:RECIPE`."""
    config = load_config(f"configs/log.py:{recipe}")
    config.train.refit = False  # Deliver the model as tested, trained on the training rows alone.
    data = config.data
    data.layout = "retail"
    data.columns.user = "buyer"
    data.columns.item = "StockCode"
    data.columns.timestamp = "InvoiceDate"
    data.columns.label = ""  # Every purchase is a positive.
    data.max_bad_fraction = 0.3  # A quarter of the lines have no customer.
    data.split.valid_start = "2011-10-18"
    data.split.test_start = "2011-11-01"
    return config
