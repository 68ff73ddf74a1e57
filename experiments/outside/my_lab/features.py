"""A derived feature of one's own."""

from typing import Any

import numpy as np

from bst_jax import DerivedFeature, Field, Past, Targets
from bst_jax.model import FIRST_CODE

MICROSECONDS_PER_HOUR = 3600 * 10**6


class HourOfDay(DerivedFeature):
    def fields(self) -> list[Field]:
        return [Field("hour", rows=FIRST_CODE + 24, width=4)]

    def target_codes(self, targets: Targets, past: Past) -> dict[str, np.ndarray]:
        return {"hour": FIRST_CODE + targets.times // MICROSECONDS_PER_HOUR % 24}

    def describe(self, field: str) -> dict[str, Any]:
        return {"kind": "derived", "code": "2 + the hour of the target's time in UTC"}
