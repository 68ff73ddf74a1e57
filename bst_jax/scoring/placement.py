"""A `Placement` says on which devices a model's parameters lie, and runs functions on them there.

A run holds its parameters as training does: on all devices, with the large tables split by rows. A
loaded model holds them whole on one device. Ranking the catalogue is written once for both, as
functions of one device's arrays that may use collectives over `devices.AXIS`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from bst_jax.core.batch import Batch
from bst_jax.model.base import Model
from bst_jax.training import devices, tables
from bst_jax.training.devices import AXIS, Tree
from bst_jax.training.state import Params


@dataclass(frozen=True)
class Placement(ABC):
    """This is the interface of both placements.

    Attributes:
        large_tables: The names of the tables that are split over the devices.
        serves_requests: Whether it pays to compile further programs, for smaller calls.
    """

    large_tables: frozenset[str] = frozenset()
    serves_requests: ClassVar[bool] = False

    @property
    @abstractmethod
    def device_count(self) -> int:
        """This is the number of devices, on all hosts together."""

    @abstractmethod
    def compile(self, function: Callable) -> Callable:
        """Returns a function that runs this one on every device, and leaves its results there."""

    @abstractmethod
    def divide(self, tree: Tree) -> Tree:
        """Returns an argument that gives each device an equal block of the arrays' rows."""

    @abstractmethod
    def copy(self, tree: Tree) -> Tree:
        """Returns an argument that gives each device the whole arrays."""

    def divide_targets(self, batch: Batch) -> Batch:
        """Returns an argument that gives each device a batch's sole history, and some targets."""
        return Batch(self.copy(batch.history), self.divide(batch.target), self.copy(batch.mask))

    @abstractmethod
    def fetch(self, result: jax.Array) -> np.ndarray:
        """Returns a result that is the same on every device, on the host."""

    def concatenate(self, results: Iterable[Tree]) -> Tree:
        """Fetches and joins the results of calls, each while the devices work on the next."""
        parts: list[Tree] = []
        for result in results:
            if parts:
                parts[-1] = jax.tree.map(self.fetch, parts[-1])
            parts.append(result)
        parts[-1] = jax.tree.map(self.fetch, parts[-1])
        return jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)


@dataclass(frozen=True)
class AllDevices(Placement):
    """This is a run's placement, whose arrays are stacked (see `training/devices.py`).

    All hosts must make the same calls in the same order, and with the same arguments.
    """

    @property
    def device_count(self) -> int:
        return jax.device_count()

    def compile(self, function: Callable) -> Callable:
        return jax.pmap(function, AXIS)

    def divide(self, tree: Tree) -> Tree:
        return devices.by_device(jax.tree.map(lambda x: x[devices.host_share(len(x))], tree))

    def copy(self, tree: Tree) -> Tree:
        return jax.tree.map(devices.for_each_device, tree)

    def fetch(self, result: jax.Array) -> np.ndarray:
        return devices.first_copy(result)


@dataclass(frozen=True)
class OneDevice(Placement):
    """This is a loaded model's placement, whose arrays are whole and have no axis of devices."""

    serves_requests = True

    @property
    def device_count(self) -> int:
        return 1

    def compile(self, function: Callable) -> Callable:
        # `pmap` would need a further axis on every table, and so a copy of it.
        mesh = Mesh(jax.local_devices()[:1], (AXIS,))
        whole = PartitionSpec()
        return jax.jit(
            jax.shard_map(function, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)
        )

    def divide(self, tree: Tree) -> Tree:
        return tree

    def copy(self, tree: Tree) -> Tree:
        return tree

    def fetch(self, result: jax.Array) -> np.ndarray:
        return np.asarray(result)


class PlacedModel(NamedTuple):
    """A `PlacedModel` is a model with its parameters, and with the place where those lie."""

    model: Any
    params: Params
    placement: Placement
    programs: dict  # It keeps the compiled functions, for all parameters of this model.

    def call(self, function: Callable, *arguments: Tree) -> Any:
        """Starts `function(model, large_tables, params, *arguments)` on every device."""
        key = (function, self.placement)
        if key not in self.programs:
            bound = partial(function, self.model, self.placement.large_tables)
            self.programs[key] = self.placement.compile(bound)
        return self.programs[key](self.params, *arguments)


def apply_model(
    model: Model,
    large_tables: frozenset[str],
    params: Params,
    batch: Batch,
    collections: dict | None = None,
    mutable: Any = False,
) -> Any:
    """Does what `model.apply` does, with this device's parameters and any further collections."""
    embeddings = tables.look_up(params["tables"], model.tables.ids(batch), large_tables)
    variables = {"params": params["network"]} | (collections or {})
    return model.network().apply(variables, embeddings, batch, mutable=mutable)
