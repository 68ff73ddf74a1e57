"""This module is an example of a custom derived feature, which is computed from the log."""

from typing import Any

import numpy as np

from bst_jax import DerivedFeature, Field, Past, Targets
from bst_jax.model import FIRST_CODE

MICROSECONDS_PER_HOUR = 3600 * 10**6


class HourOfDay(DerivedFeature):
    """`HourOfDay` gives the model the hour, in UTC, at which the target item is shown."""

    def fields(self) -> list[Field]:
        """Declares the embedding table. Its rows below FIRST_CODE are padding and unknown."""
        return [Field("hour", rows=FIRST_CODE + 24, width=4)]

    def target_codes(self, targets: Targets, past: Past) -> dict[str, np.ndarray]:
        """Returns each target's row of that table."""
        hours = targets.times // MICROSECONDS_PER_HOUR % 24
        return {"hour": FIRST_CODE + hours}

    def describe(self, field: str) -> dict[str, Any]:
        """Tells the user of an export how to compute the field's code."""
        return {"kind": "derived", "code": "2 + the hour of the target's time in UTC"}
