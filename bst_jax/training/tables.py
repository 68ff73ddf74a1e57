"""Reading and updating embedding tables inside the step.

A small table is copied to every device, and its gradient is summed as a whole. A large table is
split by rows, and only ids, rows and their gradients travel. Both give the same result.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from bst_jax.training.devices import AXIS
from bst_jax.training.optimizer import Weights

Update = Callable[[Weights, jax.Array], Weights]


def read_rows(table: jax.Array, ids: jax.Array, large: bool) -> jax.Array:
    if not large or lax.axis_size(AXIS) == 1:
        return table.at[ids].get(mode="clip")
    asked = _own_rows(lax.all_gather(ids, AXIS), len(table))
    return lax.psum_scatter(table.at[asked].get(mode="fill", fill_value=0), AXIS)


def update_table(
    table: Weights,
    ids: jax.Array,
    gradients: jax.Array,
    update: Update,
    large: bool,
    touched_only: bool,
) -> Weights:
    """Applies the gradients of the rows that `ids` picked."""
    size, width = table.value.shape
    if large:
        if lax.axis_size(AXIS) > 1:
            ids, gradients = lax.all_gather((ids, gradients), AXIS)
        ids = _own_rows(ids, size)
        if touched_only:
            return _update_touched_rows(table, ids.ravel(), gradients.reshape(-1, width), update)

    gradient = jnp.zeros_like(table.value).at[ids].add(gradients, mode="drop")
    if large:
        return update(table, gradient)
    updated = update(table, lax.psum(gradient, AXIS))
    if not touched_only:
        return updated
    touched = lax.psum(jnp.zeros(size, jnp.int32).at[ids].add(1), AXIS)[:, None] > 0
    return jax.tree.map(
        lambda new, old: jnp.where(touched, new, old) if new.ndim else new, updated, table
    )


def _update_touched_rows(
    table: Weights, ids: jax.Array, gradients: jax.Array, update: Update
) -> Weights:
    rows = jnp.sort(ids, stable=False)
    # A repeated id's gradients meet in its first slot. Its other slots point past the table.
    gradient = jnp.zeros_like(gradients).at[jnp.searchsorted(rows, ids)].add(gradients)
    first = jnp.where(jnp.diff(rows, prepend=-1) > 0, rows, len(table.value))

    picked = jax.tree.map(
        lambda whole: whole.at[rows].get(mode="clip") if whole.ndim else whole, table
    )
    return jax.tree.map(
        lambda whole, new: whole.at[first].set(new, mode="drop") if whole.ndim else new,
        table,
        update(picked, gradient),
    )


def _own_rows(ids: jax.Array, size: int) -> jax.Array:
    """Positions in this device's block of `size` rows; `size` for the rows of other devices."""
    local = ids - lax.axis_index(AXIS) * size
    return jnp.where((local >= 0) & (local < size), local, size)
