"""This experiment sweeps an option of a custom head: the number of DCN-v2's cross layers.

python -m bst_jax.sweep --config=crosses.py --workdir=runs/crosses
"""

from ml_collections import ConfigDict

from bst_jax import default_experiment


def get_config(form: str = "") -> ConfigDict:
    """Returns the experiment. `form` is "quick", "tuned" or "", as in `--config=FILE:quick`."""
    experiment = default_experiment(form)
    experiment.title = "The number of DCN-v2's cross layers"
    experiment.base = "dcn.py"
    # The first value is the reference. With no cross layer, a linear path lies beside the MLP.
    experiment.grid = {"model.options.cross_layers": (0, 1, 3)}
    experiment.compare = "model.options.cross_layers"
    return experiment
