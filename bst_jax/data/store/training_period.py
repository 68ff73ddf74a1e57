"""This module measures how a store's training rows are spread over time.

Both figures go into the store's `Schema`, which says what they are for. They are computed from the
store's arrays and indexes, on a sample of the rows if there are many.
"""

import numpy as np

from bst_jax.data.reading.strays import STRAY_SHARE
from bst_jax.data.store.events import EventArrays, evenly_sampled

_ERAS = 32


def era_edges(events: EventArrays) -> list[int]:
    """Returns the times that cut the training period into eras: spans with equally many rows."""
    quantiles = np.arange(1, _ERAS) / _ERAS
    return np.quantile(_training_times(events), quantiles, method="lower").tolist()


def longest_silence(events: EventArrays) -> int:
    """Returns the most microseconds that lie between one training row and the next.

    The first and the last few rows are left out, since they may be wrongly dated.
    """
    times = np.sort(_training_times(events))
    left_out = max(int(STRAY_SHARE * len(times)), 1)
    return int(np.diff(times[left_out:-left_out]).max(initial=0))


def _training_times(events: EventArrays) -> np.ndarray:
    return events.times[evenly_sampled(events.train_rows)]
