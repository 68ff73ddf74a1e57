"""Stateless randomness and search over arrays.

A draw is a hash of its seed and its own counter. So it is the same whichever host asks for it,
in whatever order, and a resumed run needs no generator's state.
"""

import hashlib
import math

import numpy as np

from bst_jax.core.batch import IDENTITY, PADDING, UNKNOWN

GOLDEN, MIXING = 0x9E3779B97F4A7C15, ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))


def stream_start(*stream: object) -> int:
    return int.from_bytes(hashlib.sha256(" ".join(map(str, stream)).encode()).digest()[:8])


def random_bits(counters: np.ndarray, *stream: object) -> np.ndarray:
    """SplitMix64's output at each counter, in the stream that the other arguments name."""
    start = stream_start(*stream)
    bits = counters.astype(np.uint64) * np.uint64(GOLDEN) + np.uint64(start)
    for shift, factor in MIXING:
        bits ^= bits >> np.uint64(shift)
        bits *= np.uint64(factor)
    return bits ^ (bits >> np.uint64(31))


def shuffled(positions: np.ndarray, size: int, *stream: object) -> np.ndarray:
    """The entries at `positions` of a random permutation of range(size), which is never stored.

    A Feistel network permutes a power of four; values past `size` go through it again.
    """
    half = max(((size - 1).bit_length() + 1) // 2, 1)
    values = positions.astype(np.int64)
    pending = np.arange(len(values))
    while len(pending):
        left, right = np.divmod(values[pending], 1 << half)
        for round_ in range(4):
            noise = random_bits(right, *stream, round_) >> np.uint64(64 - half)
            left, right = right, left ^ noise.astype(np.int64)
        values[pending] = left << half | right
        pending = pending[values[pending] >= size]
    return values


def first_not_below(
    values: np.ndarray, start: np.ndarray, stop: np.ndarray, bound: np.ndarray
) -> np.ndarray:
    """For each sorted slice values[start:stop], the first position whose value is ≥ bound."""
    low, high = start, stop
    while (searching := low < high).any():
        middle = (low + high) // 2
        below = searching & (values.take(middle, mode="clip") < bound)
        low, high = np.where(below, middle + 1, low), np.where(below, high, middle)
    return low


def fractions(counters: np.ndarray, *stream: object) -> np.ndarray:
    """Uniform draws from 0 to below 1."""
    return (random_bits(counters, *stream) >> np.uint64(11)) / 2**53


def ranges(start: np.ndarray, stop: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """All the numbers of each range(start, stop), as (the range's place, the number)."""
    sizes = stop - start
    owners = np.repeat(np.arange(len(sizes)), sizes)
    return owners, np.arange(len(owners)) + (stop - np.cumsum(sizes))[owners]


class IdDropout:
    """Replaces a share of the ids with UNKNOWN, so that its row is trained."""

    def __init__(self, rate: float, seed: int, counters: np.ndarray, new_items: float = 0) -> None:
        """A target's item is replaced at the rate `new_items`, if that is higher."""
        self._rate, self._new_items, self._seed, self._counters = rate, new_items, seed, counters

    def apply(self, codes: dict[str, np.ndarray], part: str) -> None:
        for field, values in codes.items():
            if values.dtype.kind == "f" or field == IDENTITY:  # Neither has a row to train.
                continue
            width = math.prod(values.shape[1:])
            words = -(-width // 4)  # Each hash gives four 16-bit draws.
            counters = self._counters[:, None] * words + np.arange(words)
            draws = random_bits(counters, "unknown", self._seed, part, field).view(np.uint16)
            rate = max(self._rate, self._new_items if (part, field) == ("target", "item") else 0)
            drawn = draws[:, :width].reshape(values.shape) < round(rate * 2**16)
            values[drawn & (values != PADDING)] = UNKNOWN
