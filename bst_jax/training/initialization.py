"""This module draws a model's first weights, and starts the optimizers on them."""

import jax
import jax.numpy as jnp

from bst_jax.core.batch import Batch
from bst_jax.model.base import Model
from bst_jax.model.hashing import hash_key
from bst_jax.training.optimizer import Optimizer
from bst_jax.training.state import State

# Each step gets its random key by folding its number into the seed's key. The first weights fold in
# this number, which no step reaches, so their draws are independent of every step's.
_INITIALIZATION_SALT = 2**32 - 1


def initial_state(
    model: Model,
    optimizer: Optimizer,
    table_optimizer: Optimizer,
    seed: jax.Array,
    batch: Batch,
) -> State:
    """Returns the state at step 0. The batch only tells Flax the shapes of the inputs."""
    key = jax.random.fold_in(hash_key(seed), _INITIALIZATION_SALT)
    params = model.initial_params(key, batch)
    tables = {name: table_optimizer.init(table) for name, table in params["tables"].items()}
    return State(step=jnp.int32(0), network=optimizer.init(params["network"]), tables=tables)
