"""How many past events are worth their cost? The paper's 20 come first, as the reference.

python -m bst_jax.sweep --config=experiments/history.py --workdir=runs/history
"""

from ml_collections import ConfigDict

from bst_jax import default_experiment


def get_config(form: str = "") -> ConfigDict:
    experiment = default_experiment(form)
    experiment.title = "History length"
    experiment.grid = {"data.max_history": (20, 5, 10, 50, 100)}
    experiment.compare = "data.max_history"
    return experiment
