"""This experiment asks whether more blocks pay once histories are long.

    python -m bst_jax.sweep --config=experiments/reach.py --workdir=runs/reach

It trains the timeline model with every combination of a depth and a history length. Validation
picks each depth's length, and the deeper models are then compared with the one of one block.
"""

from ml_collections import ConfigDict

from bst_jax import default_experiment


def get_config(form: str = "") -> ConfigDict:
    """Returns the experiment. `form` is "quick", "tuned" or "", as in `--config=FILE:quick`."""
    quick = form == "quick"
    experiment = default_experiment(form)
    experiment.title = "Blocks and history length"
    experiment.base = "configs/base.py:timeline"
    experiment.grid = {
        "model.num_blocks": (1, 2) if quick else (1, 2, 3, 4),
        "data.max_history": (5, 20) if quick else (20, 100, 500),
    }
    experiment.compare = "model.num_blocks"
    experiment.reference = "num_blocks=1"
    return experiment
