"""This module sorts training examples into strata by the lengths of their histories.

A compiled step has one shape, so every history is padded to the longest, and in real logs most are
far shorter. So each step takes a fixed number of examples from each stratum, in proportion to its
size. For example, a step of 16 windows may take 15 of at most 32 events, and 1 of at most 216. The
step then knows which rows are short, and skips their padding (see `model/fast/length_groups.py`).

Each step is still a fair sample of the log, and an epoch still visits every example. The strata
depend only on the log and the shape of a batch, and not on the encoder or on the machine.

A *part* is what an order shuffles: an example, or a pack of consecutive examples. Its *rank* is
its index among all parts when they are sorted by length. A batch has a *place* for each part.
"""

import math
from typing import NamedTuple

import numpy as np

from bst_jax.core.batch import LengthGroup
from bst_jax.core.chunks import row_chunks, scratch_array

# Each stratum compiles the encoder once more, which takes a second or two. These limits keep that
# to where it pays.
MIN_EXAMPLES = (2**17, 2**21)  # the training examples that a second and a third stratum need
_MIN_SAVING = 0.25  # A further stratum must spare this share of the slots that are left.


class Strata(NamedTuple):
    """`Strata` say how many parts of each length a step takes, and which parts those are."""

    groups: tuple[LengthGroup, ...]  # from the shortest to the longest; their `rows` count parts
    # The parts' numbers, sorted by length. It is None if there is one stratum, which needs no sort.
    by_length: np.ndarray | None = None

    @property
    def parts_per_step(self) -> int:
        """This is the number of parts in a batch."""
        return sum(group.rows for group in self.groups)

    def groups_of_rows(self, rows_per_part: int) -> tuple[LengthGroup, ...]:
        """Returns the groups of a batch in which each part has this many histories."""
        return tuple(group._replace(rows=group.rows * rows_per_part) for group in self.groups)


def stratify(lengths: np.ndarray, parts_per_step: int, examples: int, multiple: int = 1) -> Strata:
    """Returns the strata of parts that have these numbers of events.

    Args:
        lengths: The number of events of each part.
        parts_per_step: The number of parts in a batch.
        examples: The number of examples in all the parts.
        multiple: The groups' lengths are rounded up to a multiple of this.
    """
    counts = np.zeros(int(lengths.max()) + 1, np.int64)
    for chunk in row_chunks(len(lengths)):
        counts += np.bincount(lengths[chunk], minlength=len(counts))

    # Suppose that each place in the batch had a stratum of its own, with a part for each step. The
    # first would be a few parts short, and the others would end at these ranks. For example, 11
    # parts in batches of 4 take 3 steps, and the places get the ranks 0-1, 2-4, 5-7 and 8-10.
    steps = math.ceil(len(lengths) / parts_per_step)
    last_ranks = len(lengths) - 1 - steps * np.arange(parts_per_step)[::-1]
    bounds = np.maximum(np.cumsum(counts).searchsorted(last_ranks, "right"), 1)
    bounds += -bounds % multiple

    max_cuts = sum(examples >= needed for needed in MIN_EXAMPLES) if last_ranks[0] >= 0 else 0
    groups = _cheapest_groups(bounds, max_cuts)
    if len(groups) == 1:
        return Strata(groups)
    return Strata(groups, _sort_by_length(lengths, counts))


def _cheapest_groups(bounds: np.ndarray, max_cuts: int) -> tuple[LengthGroup, ...]:
    """Cuts a batch's places, whose lengths have these ascending bounds, where that saves most."""
    padded = np.full_like(bounds, bounds[-1])  # the length to which each place is padded
    for _ in range(max_cuts):
        # A cut after a place shortens it, and those before it in its group, to its bound.
        group_starts = padded.searchsorted(padded)
        savings = (np.arange(len(bounds)) + 1 - group_starts) * (padded - bounds)
        best = int(savings.argmax())
        if savings[best] < _MIN_SAVING * padded.sum():
            break
        padded[group_starts[best] : best + 1] = bounds[best]
    lengths, sizes = np.unique(padded, return_counts=True)
    return tuple(map(LengthGroup, sizes.tolist(), lengths.tolist()))


def _sort_by_length(lengths: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Returns a stable `argsort` of the lengths, by a counting sort that needs little memory."""
    numbers = scratch_array((len(lengths),), np.int64)
    next_places = np.cumsum(counts) - counts
    for chunk in row_chunks(len(lengths)):
        order = np.argsort(lengths[chunk], kind="stable")
        sorted_lengths = lengths[chunk][order]
        ranks_among_equals = np.arange(len(order)) - sorted_lengths.searchsorted(sorted_lengths)
        numbers[next_places[sorted_lengths] + ranks_among_equals] = chunk.start + order
        next_places += np.bincount(sorted_lengths, minlength=len(counts))
    return numbers
