"""This experiment asks what attention is worth.

    python -m bst_jax.sweep --config=experiments/attention.py --workdir=runs/attention

It compares BST with a control, which is the same model but gives every token the same weight.
The control comes first, so it is the reference, and the result is BST's gain over it.
"""

from ml_collections import ConfigDict

from bst_jax import default_experiment


def get_config(form: str = "") -> ConfigDict:
    """Returns the experiment. `form` is "quick", "tuned" or "", as in `--config=FILE:quick`."""
    experiment = default_experiment(form)
    experiment.title = "Attention and its control"
    experiment.variants = {
        "even attention": {"model.even_attention": True},
        "BST": {"model.even_attention": False},
    }
    return experiment
