"""Which recipe suits this log? Each runs as the base config's file defines it.

python -m bst_jax.sweep --config=experiments/recipes.py --workdir=runs/recipes
"""

from ml_collections import ConfigDict

from bst_jax import default_experiment


def get_config(form: str = "") -> ConfigDict:
    experiment = default_experiment(form)
    experiment.title = "Recipes"
    experiment.variants = {
        name: {"recipe": name} for name in ("default", "paper", "best", "timeline")
    }
    return experiment
