"""This config gives the timeline model a custom head, DCN-v2, and trains on the simulated shop.

python -m bst_jax.main --config=dcn.py --config.model.options.cross_layers=3 --workdir=runs/dcn
"""

from ml_collections import ConfigDict

from bst_jax import load_config


def get_config() -> ConfigDict:
    """Returns the config of the run."""
    config = load_config("configs/base.py:timeline")
    config.model.head = "my_lab.dcn:DCNv2"
    return config
