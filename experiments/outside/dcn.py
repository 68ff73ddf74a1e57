"""The timeline model on the simulated shop, with a DCN-v2 head from outside the package.

python -m bst_jax.main --config=dcn.py --config.model.options.cross_layers=3 --workdir=runs/dcn
"""

from ml_collections import ConfigDict

from bst_jax import load_config


def get_config() -> ConfigDict:
    config = load_config("configs/base.py:timeline")
    config.model.head = "my_lab.dcn:DCNv2"
    return config
