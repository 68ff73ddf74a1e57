"""This experiment trains one config on several seeds, for its mean AUC and how much that varies.

    python -m bst_jax.sweep --config=experiments/seeds.py --workdir=runs/seeds

It varies nothing else. `--config.base` names the config, and `--config.seeds=0,1,2` the seeds.
"""

from ml_collections import ConfigDict

from bst_jax import default_experiment


def get_config(form: str = "") -> ConfigDict:
    """Returns the experiment. `form` is "quick", "tuned" or "", as in `--config=FILE:quick`."""
    experiment = default_experiment(form)
    experiment.title = "Seeds"
    return experiment
