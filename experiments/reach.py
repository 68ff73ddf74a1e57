"""Does depth pay once histories are long? The timeline model's blocks against its history.

python -m bst_jax.sweep --config=experiments/reach.py --workdir=runs/reach
"""

from ml_collections import ConfigDict

from bst_jax import default_experiment


def get_config(form: str = "") -> ConfigDict:
    experiment, quick = default_experiment(form), form == "quick"
    experiment.title = "Blocks and history length"
    experiment.base = "configs/base.py:timeline"
    experiment.grid = {
        "model.num_blocks": (1, 2) if quick else (1, 2, 3, 4),
        "data.max_history": (5, 20) if quick else (20, 100, 500),
    }
    experiment.compare = "model.num_blocks"
    experiment.reference = "num_blocks=1"
    return experiment
