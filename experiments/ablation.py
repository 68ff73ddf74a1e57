"""This experiment asks what each part of the recipe `best` is worth.

    python -m bst_jax.sweep --config=experiments/ablation.py --workdir=runs/ablation

The first variant is the whole recipe, and is the reference. Each other variant sets one part back
to its default, so its loss against the reference is that part's worth.
"""

from ml_collections import ConfigDict

from bst_jax import default_experiment


def get_config(form: str = "") -> ConfigDict:
    """Returns the experiment. `form` is "quick", "tuned" or "", as in `--config=FILE:quick`."""
    experiment = default_experiment(form)
    experiment.title = "The best recipe, less each part"
    experiment.base = "configs/base.py:best"
    experiment.variants = {
        "best": {},
        "no table scale": {"model.small_table_scale": 1.0},
        "no summary": {"model.summary_dim": 0},
        "no matches": {"model.match_scale": 0.0},
        "no product": {"model.product_scale": 0.0},
        "no trends": {"data.item_trends": False},
        "history of 20": {"data.max_history": 20},
    }
    return experiment
