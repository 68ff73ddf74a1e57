"""Does the paper's time gap beat other ways to tell a token its place?

python -m bst_jax.sweep --config=experiments/position.py --workdir=runs/position
"""

from ml_collections import ConfigDict

from bst_jax import default_experiment


def get_config(form: str = "") -> ConfigDict:
    experiment = default_experiment(form)
    experiment.title = "Position"
    experiment.grid = {"model.position": ("gap", "index", "sinusoid", "none")}
    experiment.compare = "model.position"
    return experiment
