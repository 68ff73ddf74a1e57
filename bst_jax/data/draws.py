"""This module holds stateless random draws, and some operations on sorted arrays.

A draw is a hash of its seed and its own counter. So it is the same whichever host asks for it,
in whatever order, and a resumed run needs no generator's state.

The trailing arguments of a draw name its *stream*, as in `fractions(counters, "negatives", seed)`.
Draws from different streams are independent.
"""

import hashlib
import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from bst_jax.core.batch import IDENTITY, PADDING, UNKNOWN

# These are the constants of SplitMix64: the step between two states, and the shift and the factor
# of each round that mixes a state's bits.
GOLDEN = 0x9E3779B97F4A7C15
MIXING = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))
_FEISTEL_ROUNDS = 4
_DROPOUT_DRAWS_PER_HASH = 4  # A hash has 64 bits, and a draw of `IdDropout` takes 16.


@lru_cache(1024, typed=True)
def stream_start(*stream: object) -> int:
    """Returns the 64-bit state at which a stream starts, which is a hash of its name."""
    name = " ".join(map(str, stream))
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8])


def random_bits(counters: np.ndarray, *stream: object) -> np.ndarray:
    """Returns 64 random bits for each counter: SplitMix64's output at that step of the stream."""
    bits = counters.astype(np.uint64)
    bits *= np.uint64(GOLDEN)
    bits += np.uint64(stream_start(*stream))
    for shift, factor in MIXING:
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(factor)
    bits ^= bits >> np.uint64(31)
    return bits


def fractions(counters: np.ndarray, *stream: object) -> np.ndarray:
    """Returns a uniform draw from [0, 1) for each counter."""
    return (random_bits(counters, *stream) >> np.uint64(11)) / 2**53  # A float64 has 53 bits.


def shuffled(positions: np.ndarray, size: int, *stream: object) -> np.ndarray:
    """Returns the entries at `positions` of a random permutation of range(size).

    The permutation is never stored. A Feistel network permutes the numbers below the next power of
    four, and a result that is not below `size` goes through the network again until it is.
    """
    half_bits = max(((size - 1).bit_length() + 1) // 2, 1)
    right_mask = (1 << half_bits) - 1
    round_tables = _feistel_tables(half_bits, *stream)
    values = positions.astype(np.int64)
    pending = np.arange(len(values))
    while len(pending):
        inputs = values[pending]
        left = inputs >> half_bits
        right = inputs & right_mask
        for table in round_tables:
            left, right = right, left ^ table.take(right)
        outputs = (left << half_bits) | right
        values[pending] = outputs
        pending = pending[outputs >= size]
    return values


@lru_cache(8)
def _feistel_tables(bits: int, *stream: object) -> list[np.ndarray]:
    """Returns each round's random function from `bits` bits to `bits` bits, as a lookup table.

    A table's length is only about the square root of the permutation's size.
    """
    tables = []
    for round_number in range(_FEISTEL_ROUNDS):
        noise = random_bits(np.arange(1 << bits), *stream, round_number)
        tables.append((noise >> np.uint64(64 - bits)).astype(np.int64))
    return tables


class IdDropout:
    """`IdDropout` replaces a share of a batch's codes with UNKNOWN.

    A code is a row of an embedding table. This trains the row UNKNOWN, which unseen ids will get.
    """

    def __init__(self, rate: float, seed: int, counters: np.ndarray, new_items: float = 0) -> None:
        """Prepares the draws for one batch.

        Args:
            rate: The share of the codes to replace.
            seed: The run's seed.
            counters: A number for each row of the batch, on which that row's draws depend.
            new_items: The rate for the targets' items, which applies if it is higher than `rate`.
        """
        self._rate = rate
        self._target_item_rate = max(rate, new_items)
        self._seed = seed
        self._counters = counters

    def apply(self, codes: dict[str, np.ndarray], part: str) -> None:
        """Replaces codes in place, except padding. `part` is their batch part, such as "target"."""
        for field, values in codes.items():
            is_vector = values.dtype.kind == "f"
            if is_vector or field == IDENTITY:  # Neither has an embedding table.
                continue
            rate = self._target_item_rate if (part, field) == ("target", "item") else self._rate
            draws = self._draws(math.prod(values.shape[1:]), part, field)
            dropped = np.flatnonzero(draws < round(rate * 2**16))
            values.put(dropped, np.where(values.take(dropped) == PADDING, PADDING, UNKNOWN))

    def _draws(self, width: int, part: str, field: str) -> np.ndarray:
        """Returns `width` random 16-bit numbers for each row of the batch."""
        hashes_per_row = math.ceil(width / _DROPOUT_DRAWS_PER_HASH)
        counters = self._counters[:, None]
        if hashes_per_row > 1:
            counters = counters * hashes_per_row + np.arange(hashes_per_row)
        bits = random_bits(counters, "unknown", self._seed, part, field)
        return bits.view(np.uint16)[:, :width]


def first_not_below(
    values: np.ndarray, start: np.ndarray, stop: np.ndarray, bound: np.ndarray
) -> np.ndarray:
    """Runs many binary searches at once, each in its own sorted slice values[start:stop].

    It returns the index in `values` of each slice's first value that is ≥ its bound, or the slice's
    `stop` if there is none.
    """
    if start.shape == (1,):  # A request has one user, and NumPy's own search is quicker for it.
        return start + values[start[0] : stop[0]].searchsorted(bound)
    last = stop - 1
    last_below = start - 1  # the last index that is known to hold a smaller value
    longest = int((stop - start).max(initial=0))
    for power in reversed(range(longest.bit_length())):
        stride = np.minimum(last - last_below, 1 << power)
        is_below = values.take(last_below + stride, mode="clip") < bound
        # The product is quicker than `np.where`, whose branches cannot be predicted here.
        last_below = last_below + stride * is_below
    return last_below + 1


class Ranges(NamedTuple):
    """These are the numbers of several ranges, in one flat list."""

    segment_ids: np.ndarray  # the index of the range that each number is from
    values: np.ndarray


def ranges(start: np.ndarray, stop: np.ndarray) -> Ranges:
    """Returns all the numbers of each range(start, stop), one range after the other.

    For the starts [3, 10] and the stops [5, 11], the values are [3, 4, 10] and the segment ids are
    [0, 0, 1].
    """
    sizes = stop - start
    segment_ids = np.repeat(np.arange(len(sizes)), sizes)
    shifts = stop - np.cumsum(sizes)  # from an index in the flat list to its value
    return Ranges(segment_ids, np.arange(len(segment_ids)) + shifts[segment_ids])


def spliced_order(
    count: int, starts: np.ndarray, stops: np.ndarray, new_sizes: np.ndarray
) -> np.ndarray:
    """Returns the order of rows in which each of some ascending ranges is replaced by new rows.

    It indexes the `count` old rows followed by all the new ones. If the range from 1 to 3 of four
    rows is replaced by one row, it is [0, 4, 3].
    """
    new_stops = count + new_sizes.cumsum()
    piece_starts = np.zeros(2 * len(starts) + 1, np.int64)
    piece_starts[1::2] = new_stops - new_sizes
    piece_starts[2::2] = stops
    piece_stops = np.full_like(piece_starts, count)
    piece_stops[:-1:2] = starts
    piece_stops[1::2] = new_stops
    sizes = piece_stops - piece_starts
    order = np.repeat(piece_stops - sizes.cumsum(), sizes)
    order += np.arange(len(order))
    return order


def running_maximum(groups: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Returns the greatest value so far, starting anew in each of some ascending groups."""
    # The values may be too large to add an offset for the group to them, but their ranks are not.
    distinct_values, ranks = np.unique(values, return_inverse=True)
    floors = groups.astype(np.int64) * len(distinct_values)
    return distinct_values[np.maximum.accumulate(floors + ranks) - floors]
