"""This experiment sweeps an option of a custom encoder: the width of `MaxPool`.

python -m bst_jax.sweep --config=widths.py --workdir=runs/widths
"""

from ml_collections import ConfigDict

from bst_jax import default_experiment


def get_config(form: str = "") -> ConfigDict:
    """Returns the experiment. `form` is "quick", "tuned" or "", as in `--config=FILE:quick`."""
    experiment = default_experiment(form)
    experiment.title = "The width of MaxPool"
    experiment.base = "config.py"
    experiment.grid = {"model.options.width": (4, 32)}
    experiment.compare = "model.options.width"
    return experiment
