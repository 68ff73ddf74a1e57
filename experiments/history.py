"""This experiment asks how long a history is worth its cost.

    python -m bst_jax.sweep --config=experiments/history.py --workdir=runs/history

It trains BST on histories of 5 to 100 events, and compares each length with the paper's 20.
"""

from ml_collections import ConfigDict

from bst_jax import default_experiment


def get_config(form: str = "") -> ConfigDict:
    """Returns the experiment. `form` is "quick", "tuned" or "", as in `--config=FILE:quick`."""
    experiment = default_experiment(form)
    experiment.title = "History length"
    # The paper's length comes first, which makes it the reference.
    experiment.grid = {"data.max_history": (20, 5, 10, 50, 100)}
    experiment.compare = "data.max_history"
    return experiment
