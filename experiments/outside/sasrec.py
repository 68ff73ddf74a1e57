"""The next-item model on the simulated shop, with SASRec's block from outside the package.

python -m bst_jax.main --config=sasrec.py --config.model.options.expansion=2 --workdir=runs/sasrec
"""

from ml_collections import ConfigDict

from bst_jax import load_config


def get_config() -> ConfigDict:
    config = load_config("configs/base.py:next_item")
    config.model.block = "my_lab.sasrec:SASRecBlock"
    config.model.num_blocks = 2  # As in the paper.
    return config
