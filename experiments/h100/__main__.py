"""This command compiles each family's programs at the paper's size, and checks that it scales.

    JAX_PLATFORMS=cpu python -m experiments.h100 [--recipes=paper] [--config.KEY=VALUE ...]

The paper has 298 million users and 12 million items, so their embedding tables are split by rows
among eight devices. A device's part of a table is called its *shard*. These programs are compiled:
the training step, the start that initializes the state, the save that readies it for a checkpoint,
the learning step of a round, and all that rank the catalogue. The command fails if they do not fit
in a device's memory, or if one of them copies, rewrites or exchanges a whole shard.
"""

import math
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import jax
from absl import flags

from bst_jax import cli, load_config, load_dataset
from bst_jax.core.batch import FIRST_CODE
from bst_jax.families import family_of
from bst_jax.families.family import Family
from bst_jax.reports import text_tables
from bst_jax.runs.building import build_trainer
from bst_jax.training.trainer import Trainer
from experiments.h100 import cards
from experiments.h100.checks import device_memory, find_faults
from experiments.h100.compiling import Programs, compile_programs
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


def build_large_trainer(
    recipe: str, overrides: cli.Overrides, folder: Path
) -> tuple[Family, Trainer]:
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
    family = family_of(config)
    return family, build_trainer(config, family.dataset(store))


def shard_sizes(trainer: Trainer) -> list[int]:
    """Returns the numbers of weights in one device's shards of the user and item tables."""
    tables = [table for table in trainer.model.tables.all if table.field in PAPER_ID_COUNTS]
    return [math.ceil(table.rows / cards.COUNT) * table.width for table in tables]


def training_row(trainer: Trainer, programs: Programs, shards: list[int]) -> dict[str, str]:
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


def later_row(programs: Programs, shards: list[int]) -> dict[str, str]:
    """Returns one device's memory and traffic while it ranks the catalogue, and while it learns."""
    memory = device_memory(programs, shards)
    ranking = programs.ranking.values()
    learning = programs.learning
    return {
        "GB while ranking": f"{memory.ranking / 1e9:.1f}",
        "Ranking programs": f"{len(ranking)}",
        "Most MB exchanged by one": f"{max(sum(one.exchanges()) for one in ranking) / 1e6:.1f}",
        "GB in a learning step": f"{learning.bytes / 1e9:.1f}",
        "GB in a replay": f"{memory.learning / 1e9:.1f}",
        "MB exchanged by the step": f"{sum(learning.exchanges()) / 1e6:.1f}",
        "Its collectives": f"{len(learning.exchanges())}",
    }


def main(overrides: cli.Overrides) -> int:
    """Prints two tables with a row for each recipe, and any faults, with the status 1."""
    training_rows = []
    later_rows = []
    faults = []
    with tempfile.TemporaryDirectory() as folder, cards.pretend_devices() as mesh:
        for recipe in _RECIPES.value:
            family, trainer = build_large_trainer(recipe, overrides, Path(folder))
            programs = compile_programs(family, trainer, mesh, PAPER_ID_COUNTS["item"])
            shards = shard_sizes(trainer)
            training_rows.append({"Recipe": recipe} | training_row(trainer, programs, shards))
            later_rows.append({"Recipe": recipe} | later_row(programs, shards))
            faults += [f"{recipe}: {fault}." for fault in find_faults(programs, shards)]

    print(
        f"For each of {cards.COUNT} H100s, with jax {jax.__version__}. The last five are a step's."
    )
    print(text_tables.markdown(training_rows))
    print("\nRanking the catalogue, and learning in rounds:")
    print(text_tables.markdown(later_rows))
    if faults:
        print("\n".join(faults), file=sys.stderr)
        return 1
    print("No program handles a split table whole.", file=sys.stderr)
    return 0


if __name__ == "__main__":
    cli.run_command(main)
