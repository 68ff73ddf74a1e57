"""The Behavior Sequence Transformer in JAX and Flax. The names here are the public API."""

from bst_jax.config.defaults import default_config
from bst_jax.config.experiments import default_experiment
from bst_jax.config.files import load_config
from bst_jax.config.recipes import with_recipe
from bst_jax.errors import UserError
from bst_jax.run import train_and_evaluate
from bst_jax.serving.explanation import Explanation
from bst_jax.serving.trained import TrainedModel, load_run

__all__ = [
    "Explanation",
    "TrainedModel",
    "UserError",
    "default_config",
    "default_experiment",
    "load_config",
    "load_run",
    "train_and_evaluate",
    "with_recipe",
]
