"""This module judges the compiled programs of a model whose largest tables are split.

A device's part of a table is called its *shard*. An argument `shards` has the number of weights in
a shard of each split table.
"""

from typing import NamedTuple

from experiments.h100 import cards
from experiments.h100.compiling import Programs

_BYTES_PER_WEIGHT = 4
# Beside the state that it steps, a replay may hold six: the one that it started from, the last good
# one, the one from before the round, a copy for going back, and two of the best trial of a rate.
_FURTHER_LEARNING_STATES = 6


class Memory(NamedTuple):
    """`Memory` is the most that one device holds in each phase of a run, in bytes."""

    training: int
    saving: int
    ranking: int  # during training, as when a list metric picks the checkpoint
    learning: int


def device_memory(programs: Programs, shards: list[int]) -> Memory:
    """Returns the programs' memory, together with what a run keeps beside them."""
    weights_bytes = _BYTES_PER_WEIGHT * sum(shards)  # A run keeps its best weights so far.
    training_bytes = programs.step.bytes + weights_bytes
    # Results count twice, since the items' vectors lie there in blocks too while they are joined.
    ranking_bytes = sum(one.scratch_bytes + 2 * one.new_bytes for one in programs.ranking.values())
    further_states_bytes = _FURTHER_LEARNING_STATES * programs.learning.overwritten_bytes
    return Memory(
        training=training_bytes,
        saving=programs.save.bytes + 2 * weights_bytes,
        ranking=training_bytes + weights_bytes + ranking_bytes,  # It ranks with a copy of them.
        learning=programs.learning.bytes + further_states_bytes + weights_bytes,
    )


def find_faults(programs: Programs, shards: list[int]) -> list[str]:
    """Returns a clause for each way in which the programs would not scale."""
    steps = {"training step": programs.step, "learning step": programs.learning}
    ranking = {f"ranking's {name}": program for name, program in programs.ranking.items()}
    whole_state = {"start": programs.start, "save": programs.save}

    faults = []
    table_sizes = {shard * cards.COUNT for shard in shards}
    for name, program in (steps | ranking).items():
        if writers := program.writing_whole({*shards, *table_sizes}):
            faults.append(f"its {name} writes a whole table in {', '.join(writers)}")

    memory = device_memory(programs, shards)._asdict() | {"starting": programs.start.bytes}
    faults += [
        f"it does not fit while {phase}"
        for phase, needed_bytes in memory.items()
        if needed_bytes > cards.MEMORY_BYTES
    ]

    smallest_shard_bytes = _BYTES_PER_WEIGHT * min(shards)
    largest_shard_bytes = _BYTES_PER_WEIGHT * max(shards)
    for name, program in (steps | ranking | whole_state).items():
        if max(program.exchanges(), default=0) >= smallest_shard_bytes:
            faults.append(f"its {name} exchanges as much as a device holds of a table")
        # A step's activations may be larger than the smallest shard, which is the items'.
        scratch_limit = largest_shard_bytes if name in steps else smallest_shard_bytes
        if program.scratch_bytes >= scratch_limit:
            faults.append(f"its {name} holds a further copy of a table")
    return faults
