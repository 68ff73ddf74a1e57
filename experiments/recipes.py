"""This experiment asks which recipe suits a log.

    python -m bst_jax.sweep --config=experiments/recipes.py --workdir=runs/recipes

A recipe is a named set of keys that picks a model and its training. Each one runs as the base
config's file defines it, with any changes that the file makes for its log.
"""

from ml_collections import ConfigDict

from bst_jax import default_experiment


def get_config(form: str = "") -> ConfigDict:
    """Returns the experiment. `form` is "quick", "tuned" or "", as in `--config=FILE:quick`."""
    experiment = default_experiment(form)
    experiment.title = "Recipes"
    experiment.variants = {
        name: {"recipe": name} for name in ("default", "paper", "best", "timeline")
    }
    return experiment
