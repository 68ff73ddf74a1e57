"""This config gives the next-item model SASRec's block, and trains on the simulated shop.

python -m bst_jax.main --config=sasrec.py --config.model.options.expansion=2 --workdir=runs/sasrec
"""

from ml_collections import ConfigDict

from bst_jax import load_config


def get_config() -> ConfigDict:
    """Returns the config of the run."""
    config = load_config("configs/base.py:next_item")
    config.model.block = "my_lab.sasrec:SASRecBlock"
    config.model.num_blocks = 2  # SASRec's paper has two blocks.
    return config
