"""Gaps on the clock that the models read, which counts whole seconds modulo CLOCK_PERIOD."""

from bst_jax.core.batch import CLOCK_PERIOD, Array

_LONGEST_DELAY = 2**27  # seconds, which are over four years


def seconds_apart(difference: Array) -> Array:
    """The gap between two events, from the later place's clock minus the earlier place's.

    A past is ordered by when its events became known. So an example that waited for its label may
    be older than the behaviour before it, and the difference is then negative.
    """
    wrapped = (difference + _LONGEST_DELAY) & (CLOCK_PERIOD - 1)
    return abs(wrapped - _LONGEST_DELAY)
