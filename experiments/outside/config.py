"""The simulated shop, with an encoder, a loss and a feature from outside the package.

Copy this folder anywhere, and run this in it:

python -m bst_jax.main --config=config.py --config.model.options.width=64 --workdir=runs/mine
"""

from ml_collections import ConfigDict

from bst_jax import load_config


def get_config() -> ConfigDict:
    config = load_config("configs/base.py")
    config.model.name = "my_lab.pooling:MaxPool"
    config.data.features.derived = ("my_lab.features:HourOfDay",)
    config.train.loss = "my_lab.losses:smoothed"
    config.train.optimizer = "adamw"
    config.train.optimizer_options.weight_decay = 0.01
    config.train.schedule = "cosine"
    config.train.warmup_steps = 10
    config.train.clip_norm = 1.0
    config.train.table_optimizer = "adagrad"
    config.train.table_learning_rate = 0.05
    return config
