"""This experiment asks what a config's token fields and crosses are worth.

    python -m bst_jax.sweep --config=experiments/features.py --workdir=runs/features

A token field is a feature that is added to every event's token. A cross is a feature that has a
value for each pair of two other features' values. The first variant keeps both, and is the
reference. Give `--config.base` a config that has both, such as `configs/kuairand.py:best`.
"""

from ml_collections import ConfigDict

from bst_jax import default_experiment


def get_config(form: str = "") -> ConfigDict:
    """Returns the experiment. `form` is "quick", "tuned" or "", as in `--config=FILE:quick`."""
    experiment = default_experiment(form)
    experiment.title = "Token fields and crosses"
    experiment.variants = {
        "both": {},
        "no token fields": {"data.features.token": ()},
        "no crosses": {"data.features.crosses": ()},
        "neither": {"data.features.token": (), "data.features.crosses": ()},
    }
    return experiment
