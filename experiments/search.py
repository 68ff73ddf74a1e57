"""This experiment tunes a config by random search.

    python -m bst_jax.sweep --config=experiments/search.py --workdir=runs/search

Each draw of the settings is trained on one seed, and judged on validation. The test rows are not
scored, so they stay unseen for the run that uses the winner.
"""

from ml_collections import ConfigDict

from bst_jax import default_experiment


def get_config(form: str = "") -> ConfigDict:
    """Returns the experiment. `form` is "quick", "tuned" or "", as in `--config=FILE:quick`."""
    experiment = default_experiment(form)
    experiment.title = "Random search"
    # "log" and "uniform" draw between two bounds, on a log or a linear scale. "choice" picks one.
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
