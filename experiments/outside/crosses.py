"""A sweep over the head's own option.

python -m bst_jax.sweep --config=crosses.py --workdir=runs/crosses
"""

from ml_collections import ConfigDict

from bst_jax import default_experiment


def get_config(form: str = "") -> ConfigDict:
    experiment = default_experiment(form)
    experiment.title = "The number of DCN-v2's cross layers"
    experiment.base = "dcn.py"
    # The first is the reference: the deep part with a linear path beside it.
    experiment.grid = {"model.options.cross_layers": (0, 1, 3)}
    experiment.compare = "model.options.cross_layers"
    return experiment
