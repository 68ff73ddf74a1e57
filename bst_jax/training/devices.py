"""This module moves arrays between the host and the devices, in the layout that `jax.pmap` takes.

`pmap` takes "stacked" arrays, whose first axis has one entry for each of this host's devices. An
array is stacked in one of two ways:

- A copied array gives each device the whole of it: [R, W] becomes [devices, R, W].
- A split array gives each device a block of its rows: [R, W] becomes [devices, R / devices, W].
  Its rows are first padded to a multiple of the number of devices.

An argument named `split` is a tree of booleans that says, for each array, whether it is split. A
*host* is one process of the run. A *global* array spans the devices of all hosts.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from bst_jax.core.errors import UserError
from bst_jax.training.programs import Program

AXIS = "devices"  # Collectives such as `lax.psum` name the axis of `pmap` by this.
Tree = Any  # any JAX pytree


def are_accelerators() -> bool:
    """Returns whether the devices are GPUs or TPUs."""
    return jax.default_backend() != "cpu"


def host_share(parts: int, key: str = "train.batch_size") -> slice:
    """Returns which of a global batch's `parts` this host's devices take.

    A part is what one device takes whole: a single row, or a pack of consecutive examples.
    `key` is the config key that sets `parts`, for the error if the devices do not divide it.
    """
    device_count = jax.device_count()
    if parts % device_count:
        next_multiple = parts - parts % device_count + device_count
        raise UserError(
            f"{key} is {parts}, which {device_count} devices do not divide. "
            f"Use a multiple of {device_count}, such as {next_multiple}."
        )
    parts_per_device = parts // device_count
    first_device = jax.devices().index(jax.local_devices()[0])
    end_device = first_device + jax.local_device_count()
    return slice(first_device * parts_per_device, end_device * parts_per_device)


def for_each_device(value: Any) -> np.ndarray:
    """Returns the value stacked, with a copy for each of this host's devices."""
    return np.stack([value] * jax.local_device_count())


def by_device(tree: Tree) -> Tree:
    """Divides each array's rows evenly among this host's devices."""
    device_count = jax.local_device_count()
    return jax.tree.map(lambda x: x.reshape(device_count, -1, *x.shape[1:]), tree)


def first_copy(stacked: jax.Array) -> np.ndarray:
    """Returns the first device's entry of a stacked array, on the host."""
    return np.asarray(stacked.addressable_shards[0].data)[0]


def stack(make_tree: Callable[..., Tree], split: Tree, *args: Any) -> Tree:
    """Returns `make_tree(*args)`, stacked. No device ever holds the whole of a split array."""
    split_flags, structure = jax.tree.flatten(split)
    stacked = _stacking(make_tree, structure, tuple(split_flags))(*args)
    return multihost_utils.global_array_to_host_local_array(stacked, _mesh(), PartitionSpec(AXIS))


def identity(tree: Tree) -> Tree:
    """Returns its argument. With this, `stack` takes an existing tree and compiles only once."""
    return tree


def unstack(stacked: Tree, split: Tree) -> Tree:
    """Returns global arrays without the device axis. Split ones stay split, with their padding."""
    global_stacked = multihost_utils.host_local_array_to_global_array(
        stacked, _mesh(), PartitionSpec(AXIS)
    )
    split_flags, structure = jax.tree.flatten(split)
    return _unstacking(structure, tuple(split_flags))(global_stacked)


def to_host(stacked: Tree, split: Tree, shapes: Tree) -> Tree:
    """Returns whole NumPy arrays of these shapes, without padding. All hosts must call it."""

    def without_padding(array: np.ndarray, wanted: jax.ShapeDtypeStruct) -> np.ndarray:
        return array[tuple(slice(length) for length in wanted.shape)]

    padded = multihost_utils.process_allgather(unstack(stacked, split), tiled=True)
    return jax.tree.map(without_padding, padded, shapes)


def from_host(tree: Tree, split: Tree) -> Tree:
    """Returns whole NumPy arrays stacked on the devices. A device is sent only its own rows."""
    device_count = jax.device_count()

    def put_on_devices(array: np.ndarray, is_split: bool) -> jax.Array:
        on_host = _stack_array(np, device_count, np.asarray(array), is_split)
        return jax.make_array_from_callback(
            on_host.shape, _sharding(is_split=True), lambda index: on_host[index].copy()
        )

    stacked = jax.tree.map(put_on_devices, tree, split)
    return multihost_utils.global_array_to_host_local_array(stacked, _mesh(), PartitionSpec(AXIS))


def stacked_shapes(shapes: Tree, split: Tree) -> Tree:
    """Returns the shapes and shardings that `stack` gives on one host, for a tree of `shapes`."""
    stack_array = partial(_stack_array, jnp, jax.device_count())
    stacked = jax.eval_shape(lambda tree: jax.tree.map(stack_array, tree, split), shapes)
    return jax.tree.map(lambda x: x.update(sharding=_sharding(is_split=True)), stacked)


def unstacked_shapes(shapes: Tree, split: Tree) -> Tree:
    """Returns the shapes and shardings that `unstack` gives, for a tree of `shapes`."""

    def unstacked(array: jax.ShapeDtypeStruct, is_split: bool) -> jax.ShapeDtypeStruct:
        shape = array.shape
        if is_split:
            row_count, width = shape
            padding = -row_count % jax.device_count()
            shape = (row_count + padding, width)
        return jax.ShapeDtypeStruct(shape, array.dtype, sharding=_sharding(is_split))

    return jax.tree.map(unstacked, shapes, split)


# A run saves many times, and a sweep starts many runs, so the next two functions are cached. They
# take the tree `split` as its structure and its leaves, which can be hashed.
@lru_cache(8)
def _stacking(
    make_tree: Callable[..., Tree], structure: Any, split_flags: tuple[bool, ...]
) -> Callable:
    """Returns a jitted function that calls `make_tree` and stacks its result."""
    stack_array = partial(_stack_array, jnp, jax.device_count())
    split = structure.unflatten(split_flags)
    stacking = jax.jit(
        lambda *args: jax.tree.map(stack_array, make_tree(*args), split),
        out_shardings=_sharding(is_split=True),
    )
    return Program(stacking)


@lru_cache(8)
def _unstacking(structure: Any, split_flags: tuple[bool, ...]) -> Callable:
    """Returns a jitted function that removes the device axis from a stacked tree."""

    def unstack_array(array: jax.Array, is_split: bool) -> jax.Array:
        return array.reshape(-1, array.shape[2]) if is_split else array[0]

    split = structure.unflatten(split_flags)
    return jax.jit(
        lambda tree: jax.tree.map(unstack_array, tree, split),
        out_shardings=jax.tree.map(_sharding, split),
    )


def _stack_array(xp: Any, device_count: int, array: Any, is_split: bool) -> Any:
    """Adds the device axis to one array. `xp` is the module `numpy` or `jax.numpy`."""
    if not is_split:
        return xp.broadcast_to(array, (device_count, *array.shape))
    padding = -len(array) % device_count
    padded = xp.pad(array, ((0, padding), (0, 0)))
    return padded.reshape(device_count, -1, array.shape[1])


def _mesh() -> Mesh:
    return Mesh(jax.devices(), (AXIS,))


def _sharding(is_split: bool) -> NamedSharding:
    """Returns the sharding that splits an array's first axis over the devices, or copies it."""
    return NamedSharding(_mesh(), PartitionSpec(AXIS) if is_split else PartitionSpec())
