"""Replacing ids with the unknown code during training."""

import math

import numpy as np

from bst_jax.core.batch import PADDING, UNKNOWN
from bst_jax.data.draws import random_bits


class IdDropout:
    """Replaces a share of the ids with UNKNOWN, so that its row is trained."""

    def __init__(self, rate: float, seed: int, counters: np.ndarray) -> None:
        self._threshold, self._seed, self._counters = round(rate * 2**16), seed, counters

    def apply(self, codes: dict[str, np.ndarray], part: str) -> None:
        for field, values in codes.items():
            if values.dtype.kind == "f":  # A vector is no id.
                continue
            width = math.prod(values.shape[1:])
            words = -(-width // 4)  # Each hash gives four 16-bit draws.
            counters = self._counters[:, None] * words + np.arange(words)
            draws = random_bits(counters, "unknown", self._seed, part, field).view(np.uint16)
            drawn = draws[:, :width].reshape(values.shape) < self._threshold
            values[drawn & (values != PADDING)] = UNKNOWN
