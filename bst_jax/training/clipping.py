"""Gradient clipping bounds the norm of the network's and the tables' gradients together.

Optax's clipping cannot be used. A table's gradient may hold only some of its rows, and those of a
large table lie on several devices.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from bst_jax.training.devices import AXIS
from bst_jax.training.tables import TableGradient


def clip_by_global_norm(
    network_grad: Any, table_grads: dict[str, TableGradient], max_norm: float
) -> tuple[Any, dict[str, TableGradient]]:
    """Returns the gradients times max_norm / max(norm, max_norm), where norm is that of them all.

    The gradients must already be summed over the devices.
    """
    network_squared_norm = optax.tree.norm(network_grad, squared=True)
    tables_squared_norm = sum(_squared_norm(grad) for grad in table_grads.values())
    norm = jnp.sqrt(network_squared_norm + tables_squared_norm)
    factor = max_norm / jnp.maximum(norm, max_norm)
    clipped_network_grad = optax.tree.scale(factor, network_grad)
    clipped_table_grads = {
        name: grad._replace(values=factor * grad.values) for name, grad in table_grads.items()
    }
    return clipped_network_grad, clipped_table_grads


def _squared_norm(grad: TableGradient) -> jax.Array:
    """Returns the squared norm of a whole table's gradient, on whichever devices its rows lie."""
    row_squares = jnp.square(grad.values).sum(1)
    if grad.rows is not None:
        is_on_this_device = grad.rows < grad.local_row_count
        row_squares = row_squares * is_on_this_device
    total = row_squares.sum()
    return lax.psum(total, AXIS) if grad.is_split else total
