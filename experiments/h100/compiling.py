"""This module compiles a run's programs for a mesh of devices, from shapes alone."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from bst_jax.data.batches.learned_items import LearnedItems
from bst_jax.data.batches.rounds import Round
from bst_jax.evaluation.ranking import HeldOutBaskets
from bst_jax.families.family import Family
from bst_jax.learning.periods import END_OF_TIME
from bst_jax.learning.state import first_state_shapes
from bst_jax.learning.steps import LearningSteps, StepSize
from bst_jax.scoring.catalogue import Catalogue
from bst_jax.scoring.placement import AllDevices
from bst_jax.training import devices, feed
from bst_jax.training.devices import Tree
from bst_jax.training.trainer import Trainer
from experiments.h100.program import Program

_RANKED_USERS = 2
_LIST_LENGTH = 100  # as many as the second stage takes


class Programs(NamedTuple):
    """`Programs` are what a run compiles to handle its state, and to use its weights."""

    step: Program
    start: Program
    save: Program
    learning: Program  # the step of a round
    ranking: dict[str, Program]  # by their functions' names


def compile_programs(family: Family, trainer: Trainer, mesh: Mesh, item_count: int) -> Programs:
    """Compiles all the programs. The ranking's are for a catalogue of `item_count` items."""
    split = trainer.split_arrays(trainer.state_shapes)
    state = devices.stacked_shapes(trainer.state_shapes, split)
    inputs = _for_each_device(mesh, trainer.dispatch_shapes(mesh.size))
    split_flags, structure = jax.tree.flatten(split)
    start: Any = devices._stacking(trainer.steps.init, structure, tuple(split_flags))
    save: Any = devices._unstacking(structure, tuple(split_flags))
    return Programs(
        step=Program(_compile(mesh, trainer.steps.train_many, (state, *inputs), donates=True)),
        start=Program(start._function.lower(trainer._seed, trainer._sample).compile()),
        save=Program(save.lower(state).compile()),
        learning=compile_learning(family, trainer, mesh),
        ranking=compile_ranking(family, trainer, mesh, item_count),
    )


def compile_learning(family: Family, trainer: Trainer, mesh: Mesh) -> Program:
    """Compiles the step of a round of learning, for batches as large as those of training."""
    dataset = trainer.dataset
    steps = LearningSteps(family, trainer.model)
    shapes = first_state_shapes(steps, trainer.state_shapes.params())
    state = devices.stacked_shapes(shapes, steps.split_arrays(shapes))

    rows = dataset.store.valid_rows
    rounds = family.rounds(dataset.batcher, family.round_shape(dataset))
    batches = rounds.for_learning(Round(rows, END_OF_TIME, LearnedItems(dataset.store, rows), 0))
    assert batches
    batch, supervision = batches.stream.batches(0, 1, slice(batches.stream.parts // mesh.size))
    size = StepSize(*np.zeros(len(StepSize._fields), np.float32))
    inputs = _for_each_device(mesh, (feed.compact(trainer.model.tables, batch), supervision, size))
    return Program(_compile(mesh, steps._learn, (state, *inputs), donates=True))


def compile_ranking(
    family: Family, trainer: Trainer, mesh: Mesh, item_count: int
) -> dict[str, Program]:
    """Compiles every program that the model's ranker calls to list a few users' best items."""
    batcher = trainer.dataset.batcher
    shapes = trainer.state_shapes.params()
    params = devices.stacked_shapes(shapes, trainer.split_arrays(shapes))
    catalogue = Catalogue.from_store(batcher, batcher.store.item_rows)
    users = HeldOutBaskets(batcher, "valid", _RANKED_USERS).users
    # A click model's calls are the same for any large catalogue, so its log's items are enough.
    if not family.predicts_labels:
        catalogue = catalogue.take(np.arange(item_count))

    placement = _CompilingPlacement(trainer.steps.large_tables, _Compiler(mesh))
    ranker = family.scorer(trainer.model, {}).placed_ranker(params, placement, batcher, catalogue)
    ranker.top(users, _LIST_LENGTH, users.barred(exclude_seen=False))
    return {name: Program(compiled) for name, compiled in placement.compiler.by_name.items()}


@dataclass(eq=False)
class _Compiler:
    """A `_Compiler` stands in for the devices: it compiles each function, and runs none."""

    mesh: Mesh
    by_name: dict[str, Any] = field(default_factory=dict)

    def call(self, function: Callable, arguments: tuple) -> Tree:
        """Returns the shapes of the function's results, for arguments that are stacked."""
        name = getattr(function, "func", function).__name__
        if name not in self.by_name:
            shapes = jax.tree.map(lambda x: _stacked_shape(self.mesh, x.shape, x.dtype), arguments)
            self.by_name[name] = _compile(self.mesh, function, shapes)
        return self.by_name[name].out_info


@dataclass(frozen=True)
class _CompilingPlacement(AllDevices):
    """With this placement, a ranker makes its usual calls, and gets zeros from each."""

    compiler: Any = None

    def compile(self, function: Callable) -> Callable:
        return lambda *arguments: self.compiler.call(function, arguments)

    def divide(self, tree: Tree) -> Tree:
        return jax.tree.map(lambda x: x.reshape(self.device_count, -1, *x.shape[1:]), tree)

    def copy(self, tree: Tree) -> Tree:
        return _for_each_device(self.compiler.mesh, tree)

    def fetch(self, result: jax.Array) -> np.ndarray:
        return np.zeros(result.shape[1:], result.dtype)


def _compile(mesh: Mesh, function: Callable, arguments: tuple, donates: bool = False) -> Any:
    """Compiles what `jax.pmap` would. With `donates`, the results overwrite the first argument."""

    def as_under_pmap(*stacked: Any) -> Any:
        """Runs the function without the devices' axis, which `pmap` drops and `shard_map` keeps."""
        outputs = function(*jax.tree.map(lambda x: x[0], stacked))
        return jax.tree.map(lambda x: x[None], outputs)

    by_device = PartitionSpec(devices.AXIS)
    sharded: Callable = jax.shard_map(
        as_under_pmap, mesh=mesh, in_specs=by_device, out_specs=by_device, check_vma=False
    )
    return jax.jit(sharded, donate_argnums=(0,) if donates else ()).lower(*arguments).compile()


def _for_each_device(mesh: Mesh, tree: Tree) -> Tree:
    """Returns the shapes of one device's arrays, stacked for all devices."""
    return jax.tree.map(lambda x: _stacked_shape(mesh, (mesh.size, *x.shape), x.dtype), tree)


def _stacked_shape(mesh: Mesh, shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
    sharding = NamedSharding(mesh, PartitionSpec(devices.AXIS))
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)
