"""This command compiles each family's training at the paper's size, and checks that it scales.

    JAX_PLATFORMS=cpu python -m experiments.h100 [--recipes=paper] [--config.KEY=VALUE ...]

The paper has 298 million users and 12 million items, so their embedding tables are split by rows
among eight devices. A device's part of a table is called its *shard*. Three programs are compiled:
the training step, the start that initializes the state, and the save that readies it for a
checkpoint. The command fails if they do not fit in a device's memory, or if one of them copies,
rewrites or exchanges a whole shard.
"""

import math
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jax
from absl import flags
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from bst_jax import cli, load_config, load_dataset
from bst_jax.core.batch import FIRST_CODE
from bst_jax.families import family_of
from bst_jax.reports import text_tables
from bst_jax.runs.building import build_trainer
from bst_jax.training import devices
from bst_jax.training.trainer import Trainer
from experiments.h100 import cards
from experiments.h100.program import Program
from experiments.speed.workload import generated_baskets, generated_log

_RECIPES = flags.DEFINE_list("recipes", "paper,timeline,next_item", "The recipes to compile.")
PAPER_ID_COUNTS = {"user": 298_000_000, "item": 12_000_000}
# Each device gets 1,024 examples. No table is narrowed, and every family has one of users.
_KEYS = {
    "train.batch_size": 8192,
    "train.min_epoch_steps": 0,
    "model.user_dim": 32,
    "model.max_table_size": 0,
}
_BYTES_PER_WEIGHT = 4


class Programs(NamedTuple):
    """`Programs` are what a run compiles to handle its state."""

    step: Program
    start: Program
    save: Program


class Memory(NamedTuple):
    """`Memory` is what one device holds at two moments of a run, in bytes."""

    training: int
    saving: int


def build_large_trainer(recipe: str, overrides: cli.Overrides, folder: Path) -> Trainer:
    """Returns a trainer on a small generated log, whose tables have as many rows as the paper's."""
    if recipe == "next_item":
        log = generated_baskets(folder)
    else:
        log = generated_log(folder, items=4000, users=10_000)
    keys = {"data.path": str(log), "data.cache_dir": str(folder), **_KEYS, **overrides}
    config = load_config(f"log.py:{recipe}", keys)
    config.train.batch_windows *= cards.COUNT

    store = load_dataset(config).store
    fields = dict(store.schema.fields)
    for name, count in PAPER_ID_COUNTS.items():
        fields[name] = replace(fields[name], rows=FIRST_CODE + count)
    store = store.replacing(schema=replace(store.schema, fields=fields))
    return build_trainer(config, family_of(config).dataset(store))


def compile_programs(trainer: Trainer, mesh: Mesh) -> Programs:
    """Compiles the trainer's programs for the mesh, from shapes alone."""
    by_device = PartitionSpec(devices.AXIS)
    sharding = NamedSharding(mesh, by_device)
    split = trainer.split_arrays(trainer.state_shapes)
    state = devices.stacked_shapes(trainer.state_shapes, split)
    inputs = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((cards.COUNT, *x.shape), x.dtype, sharding=sharding),
        trainer.dispatch_shapes(cards.COUNT),
    )

    def as_under_pmap(*stacked: Any) -> Any:
        """Runs the steps without the devices' axis, which `pmap` drops and `shard_map` keeps."""
        outputs = trainer.steps.train_many(*jax.tree.map(lambda x: x[0], stacked))
        return jax.tree.map(lambda x: x[None], outputs)

    sharded_step: Callable = jax.shard_map(
        as_under_pmap, mesh=mesh, in_specs=by_device, out_specs=by_device, check_vma=False
    )
    step = jax.jit(sharded_step, donate_argnums=0)
    split_flags, structure = jax.tree.flatten(split)
    start: Any = devices._stacking(trainer.steps.init, structure, tuple(split_flags))
    save: Any = devices._unstacking(structure, tuple(split_flags))

    def compiled(function: Any, *arguments: Any) -> Program:
        return Program(function.trace(*arguments).lower().compile())

    return Programs(
        step=compiled(step, state, *inputs),
        start=compiled(start, trainer._seed, trainer._sample),
        save=compiled(save, state),
    )


def shard_sizes(trainer: Trainer) -> set[int]:
    """Returns the numbers of weights in one device's shards of the user and item tables."""
    tables = [table for table in trainer.model.tables.all if table.field in PAPER_ID_COUNTS]
    return {math.ceil(table.rows / cards.COUNT) * table.width for table in tables}


def device_memory(programs: Programs, shards: set[int]) -> Memory:
    """Returns the programs' memory, together with the best weights, which a run keeps too."""
    best_weights_bytes = _BYTES_PER_WEIGHT * sum(shards)
    return Memory(
        training=programs.step.bytes + best_weights_bytes,
        saving=programs.save.bytes + 2 * best_weights_bytes,
    )


def find_faults(programs: Programs, shards: set[int]) -> list[str]:
    """Returns a clause for each way in which the programs would not scale."""
    table_sizes = {shard * cards.COUNT for shard in shards}
    writers = programs.step.writing_whole(shards | table_sizes)
    faults = [f"its step writes a whole table in {name}" for name in writers]

    memory = device_memory(programs, shards)
    if max(memory.training, memory.saving, programs.start.bytes) > cards.MEMORY_BYTES:
        faults.append("it does not fit")

    smallest_shard_bytes = _BYTES_PER_WEIGHT * min(shards)
    largest_shard_bytes = _BYTES_PER_WEIGHT * max(shards)
    for name, program in programs._asdict().items():
        if max(program.exchanges(), default=0) >= smallest_shard_bytes:
            faults.append(f"its {name} exchanges as much as a device holds of a table")
        # A step's activations may be larger than the smallest shard, which is the items'.
        scratch_limit = largest_shard_bytes if name == "step" else smallest_shard_bytes
        if program.scratch_bytes >= scratch_limit:
            faults.append(f"its {name} holds a further copy of a table")
    return faults


def table_row(trainer: Trainer, programs: Programs, shards: set[int]) -> dict[str, str]:
    """Returns one device's memory, and the work and the traffic of one step on it."""
    step = programs.step
    memory = device_memory(programs, shards)
    batches, supervision = trainer.dispatch_shapes(1)[:2]
    sent_arrays = jax.tree.leaves((batches, supervision))
    sent_bytes = sum(array.size * array.dtype.itemsize for array in sent_arrays)
    step_count = len(batches.target["item"])
    return {
        "GB in training": f"{memory.training / 1e9:.1f}",
        "Of which scratch": f"{step.scratch_bytes / 1e9:.2f}",
        "GB while saving": f"{memory.saving / 1e9:.1f}",
        "MB exchanged": f"{sum(step.exchanges()) / 1e6:.1f}",
        "Collectives": f"{len(step.exchanges())}",
        "GFLOP": f"{step.product_flops() / 1e9:.1f}",
        "Kernels": f"{step.count('fusion|custom-call|sort|copy')}",
        "MB from the host": f"{sent_bytes / step_count / cards.COUNT / 1e6:.2f}",
    }


def main(overrides: cli.Overrides) -> int:
    """Prints a row for each recipe and then the faults. Returns the status 1 if there are any."""
    rows = []
    faults = []
    with tempfile.TemporaryDirectory() as folder, cards.pretend_devices() as mesh:
        for recipe in _RECIPES.value:
            trainer = build_large_trainer(recipe, overrides, Path(folder))
            programs = compile_programs(trainer, mesh)
            shards = shard_sizes(trainer)
            rows.append({"Recipe": recipe} | table_row(trainer, programs, shards))
            faults += [f"{recipe}: {fault}." for fault in find_faults(programs, shards)]

    print(
        f"For each of {cards.COUNT} H100s, with jax {jax.__version__}. The last five are a step's."
    )
    print(text_tables.markdown(rows))
    if faults:
        print("\n".join(faults), file=sys.stderr)
        return 1
    print("No start, step or save handles a split table whole.", file=sys.stderr)
    return 0


if __name__ == "__main__":
    cli.run_command(main)
