"""Tuning by random search. The test rows stay unscored, for the run that uses the winner.

python -m bst_jax.sweep --config=experiments/search.py --workdir=runs/search
"""

from ml_collections import ConfigDict

from bst_jax import default_experiment


def get_config(form: str = "") -> ConfigDict:
    experiment = default_experiment(form)
    experiment.title = "Random search"
    experiment.random = {
        "train.learning_rate": ("log", 3e-4, 1e-2),
        "train.table_l2": ("log", 1e-5, 1e-2),
        "model.dropout_rate": ("uniform", 0.0, 0.4),
        "model.item_dim": ("choice", 8, 16, 32),
    }
    experiment.draws = 4 if form == "quick" else 16
    experiment.seeds = (0,)
    experiment.fixed["train.evaluate_test"] = False
    return experiment
