"""What are a config's extra token fields and its crosses worth?

python -m bst_jax.sweep --config=experiments/features.py --workdir=runs/features
"""

from ml_collections import ConfigDict

from bst_jax import default_experiment


def get_config(form: str = "") -> ConfigDict:
    experiment = default_experiment(form)
    experiment.title = "Token fields and crosses"
    experiment.variants = {
        "both": {},
        "no token fields": {"data.features.token": ()},
        "no crosses": {"data.features.crosses": ()},
        "neither": {"data.features.token": (), "data.features.crosses": ()},
    }
    return experiment
