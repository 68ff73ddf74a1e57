"""This experiment tests the paper's claim that one Transformer block is better than two or three.

    python -m bst_jax.sweep --config=experiments/depth.py --workdir=runs/depth

It trains every combination of a number of blocks and a number of heads. For each number of blocks,
validation picks the best number of heads. Those winners are then compared on the test rows.

It runs on the simulated shop, unless `--config.base` names another config. `depth.py:quick` is a
brief trial, and `depth.py:tuned` also tunes the learning rate and the L2 penalty. docs/sweeps.md
describes the keys of an experiment.
"""

from ml_collections import ConfigDict

from bst_jax import default_experiment


def get_config(form: str = "") -> ConfigDict:
    """Returns the experiment. `form` is "quick", "tuned" or "", as in `--config=FILE:quick`."""
    experiment = default_experiment(form)
    experiment.title = "Blocks and heads"
    experiment.grid = {
        "model.num_blocks": (1, 2, 3),
        "model.num_heads": (2, 4) if form == "quick" else (1, 2, 4, 8),
    }
    # The results are grouped by this key. The grid's other key is chosen on validation.
    experiment.compare = "model.num_blocks"
    experiment.reference = "num_blocks=1"  # The other groups are compared with this one.
    experiment.claim = "One block is best"  # The report gives a verdict on this claim.
    # The report shows the paper's AUCs beside ours.
    experiment.paper_auc = {"num_blocks=1": 0.7894, "num_blocks=2": 0.7885, "num_blocks=3": 0.7823}
    return experiment
