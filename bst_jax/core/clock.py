"""This module measures time gaps on the clock that the models read.

That clock counts whole seconds modulo CLOCK_PERIOD, so that a timestamp fits into an int32.
"""

from bst_jax.core.batch import CLOCK_PERIOD, Array

_MAX_NEGATIVE_GAP = 2**27  # in seconds, over four years; a gap below minus this is a wrap


def seconds_apart(difference: Array) -> Array:
    """Returns the seconds between two events of a history, even if the clock wrapped between them.

    `difference` is the clock of the event that is later in the history, minus that of the earlier
    one. It can be negative even without a wrap, because a history is ordered by when its events
    became known. An impression that waited for its label may be older than the view before it.

    For example, both −5 and 5 − CLOCK_PERIOD give 5. It works on NumPy and on JAX arrays.
    """
    # The mask takes the remainder modulo CLOCK_PERIOD, which is a power of two. The shift before it
    # keeps a small negative difference from wrapping around to a huge one.
    shifted = (difference + _MAX_NEGATIVE_GAP) & (CLOCK_PERIOD - 1)
    return abs(shifted - _MAX_NEGATIVE_GAP)
