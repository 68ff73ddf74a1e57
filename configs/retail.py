"""Online Retail (Chen, Sain and Guo, 2012): what is in a customer's next basket?

python -m bst_jax.main --config=configs/retail.py:next_item --config.data.path=online-retail
"""

from ml_collections import ConfigDict

from bst_jax import load_config


def get_config(recipe: str = "") -> ConfigDict:
    """It is `log.py`, with the columns and the split of this log."""
    config = load_config(f"configs/log.py:{recipe}")
    config.train.refit = False
    data = config.data
    data.layout = "retail"
    data.columns.user = "buyer"
    data.columns.item = "StockCode"
    data.columns.timestamp = "InvoiceDate"
    data.columns.label = ""
    data.max_bad_fraction = 0.3  # A quarter of the lines have no customer.
    data.split.valid_start = "2011-10-18"
    data.split.test_start = "2011-11-01"
    return config
