"""What is each part of the `best` recipe worth? Each is taken out in turn.

python -m bst_jax.sweep --config=experiments/ablation.py --workdir=runs/ablation
"""

from ml_collections import ConfigDict

from bst_jax import default_experiment


def get_config(form: str = "") -> ConfigDict:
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
