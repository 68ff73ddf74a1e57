"""This config trains on the simulated shop with an encoder, a loss and a feature from `my_lab`.

The folder is an example of how to extend bst_jax without editing it: a config names each custom
part as "module:name". Copy the folder anywhere, and run this in it:

    python -m bst_jax.main --config=config.py --config.model.options.width=64 --workdir=runs/mine
"""

from ml_collections import ConfigDict

from bst_jax import load_config


def get_config() -> ConfigDict:
    """Returns the config of the run."""
    config = load_config("configs/base.py")
    config.model.name = "my_lab.pooling:MaxPool"
    config.data.features.derived = ("my_lab.features:HourOfDay",)
    config.train.loss = "my_lab.losses:smoothed"

    # The optimizer and its schedule are changed by keys alone.
    config.train.optimizer = "adamw"
    config.train.optimizer_options.weight_decay = 0.01
    config.train.schedule = "cosine"
    config.train.warmup_steps = 10
    config.train.clip_norm = 1.0
    config.train.table_optimizer = "adagrad"
    config.train.table_learning_rate = 0.05
    return config
