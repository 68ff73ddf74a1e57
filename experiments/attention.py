"""What is attention worth? BST meets a copy of itself that weights every token alike.

python -m bst_jax.sweep --config=experiments/attention.py --workdir=runs/attention
"""

from ml_collections import ConfigDict

from bst_jax import default_experiment


def get_config(form: str = "") -> ConfigDict:
    experiment = default_experiment(form)
    experiment.title = "Attention and its control"
    experiment.variants = {
        "even attention": {"model.even_attention": True},
        "BST": {"model.even_attention": False},
    }
    return experiment
