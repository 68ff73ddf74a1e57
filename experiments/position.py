"""This experiment asks whether the paper's way to encode an event's position is the best.

    python -m bst_jax.sweep --config=experiments/position.py --workdir=runs/position

The paper embeds the time gap between the event and the candidate. That comes first in the grid, so
it is the reference. The others are an embedding of the event's index in the history, the original
Transformer's sinusoids, and no position at all.
"""

from ml_collections import ConfigDict

from bst_jax import default_experiment


def get_config(form: str = "") -> ConfigDict:
    """Returns the experiment. `form` is "quick", "tuned" or "", as in `--config=FILE:quick`."""
    experiment = default_experiment(form)
    experiment.title = "Position"
    experiment.grid = {"model.position": ("gap", "index", "sinusoid", "none")}
    experiment.compare = "model.position"
    return experiment
