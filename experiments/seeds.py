"""One config on several seeds: its mean AUC, and how much that varies.

python -m bst_jax.sweep --config=experiments/seeds.py --workdir=runs/seeds
"""

from ml_collections import ConfigDict

from bst_jax import default_experiment


def get_config(form: str = "") -> ConfigDict:
    experiment = default_experiment(form)
    experiment.title = "Seeds"
    return experiment
