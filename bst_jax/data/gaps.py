"""Time gaps and counts in logarithmic buckets."""

import numpy as np

from bst_jax.batch import FIRST_CODE

GAP_BUCKETS = 64  # Two to each doubling, up to 2^32.


def log_codes(values: np.ndarray) -> np.ndarray:
    """FIRST_CODE + ⌊2 log₂(1 + value)⌋."""
    return FIRST_CODE + np.minimum((2 * np.log2(1 + values)).astype(np.int32), GAP_BUCKETS - 1)


def gap_codes(microseconds: np.ndarray) -> np.ndarray:
    return log_codes(microseconds * 1e-6)
