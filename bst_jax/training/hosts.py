"""Agreement between the hosts of a run."""

import jax
import numpy as np
from jax.experimental import multihost_utils


def is_lead() -> bool:
    """Whether this host writes the results."""
    return jax.process_index() == 0


def any_wants(wish: bool, step: int) -> bool:
    if jax.process_count() == 1:
        return wish
    return bool(multihost_utils.process_allgather(np.bool_(wish)).any())
