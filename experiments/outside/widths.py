"""A sweep over the encoder's own option.

python -m bst_jax.sweep --config=widths.py --workdir=runs/widths
"""

from ml_collections import ConfigDict

from bst_jax import default_experiment


def get_config(form: str = "") -> ConfigDict:
    experiment = default_experiment(form)
    experiment.title = "The width of MaxPool"
    experiment.base = "config.py"
    experiment.grid = {"model.options.width": (4, 32)}
    experiment.compare = "model.options.width"
    return experiment
