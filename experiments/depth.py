"""Is one block best? Validation picks each depth's heads; one block then meets two and three.

python -m bst_jax.sweep --config=experiments/depth.py --workdir=runs/depth
"""

from ml_collections import ConfigDict

from bst_jax import default_experiment


def get_config(form: str = "") -> ConfigDict:
    experiment = default_experiment(form)
    experiment.title = "Blocks and heads"
    experiment.grid = {
        "model.num_blocks": (1, 2, 3),
        "model.num_heads": (2, 4) if form == "quick" else (1, 2, 4, 8),
    }
    experiment.compare = "model.num_blocks"
    experiment.reference = "num_blocks=1"
    experiment.claim = "One block is best"
    experiment.paper_auc = {"num_blocks=1": 0.7894, "num_blocks=2": 0.7885, "num_blocks=3": 0.7823}
    return experiment
