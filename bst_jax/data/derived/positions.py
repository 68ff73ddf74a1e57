"""These derived features tell the model where in time each token of a history lies.

    TimeGap      the seconds from the event to the target, as in the paper
    EventsBack   the number of events from the event to the target
    Clock        the event's own time, from which the timeline model takes the gaps itself
    Era          the part of the training period in which the event lies

None of them is about display positions, which `store/position_bias.py` covers.

A *token* is what the transformer reads for one event, or for the *target*, which is the item that
is scored. A *code* is a row of an embedding table. A *basket* is all of a user's events with one
timestamp. The paper is the Behavior Sequence Transformer's.
"""

from typing import Any

import numpy as np

from bst_jax.core.batch import CLOCK, CLOCK_PERIOD, FIRST_CODE
from bst_jax.data.derived.interface import DerivedFeature, Field, Past, Targets
from bst_jax.data.store.events import EventStore

BASKET_ERA = "basket_era"  # the field that holds the era of the basket that is predicted
GAP_BUCKETS = 64  # Two buckets to each doubling reach up to 2^32.
# A float64 has this many bits below its exponent, and stores the exponent plus this bias.
_MANTISSA_BITS = 52
_EXPONENT_BIAS = 1023


def log_codes(values: np.ndarray, unit: float = 1.0) -> np.ndarray:
    """Returns the codes of logarithmic buckets: FIRST_CODE + ⌊2 log₂(1 + value · unit)⌋.

    The values 0, 1, 2, 3 and 7 fall into the buckets 0, 2, 3, 4 and 6.
    """
    # ⌊2 log₂ x⌋ is the exponent of the float x², so it is read from the bits, with no logarithm.
    # Each step works in place, since this runs on every token of every batch.
    shifted = np.multiply(values, unit, dtype=np.float64)
    shifted += 1
    exponents = np.square(shifted, out=shifted).view(np.int64)
    exponents >>= _MANTISSA_BITS
    codes = exponents.astype(np.int32)
    codes += FIRST_CODE - _EXPONENT_BIAS
    np.maximum(codes, FIRST_CODE, out=codes)  # On a few values, `clip` is much slower.
    return np.minimum(codes, FIRST_CODE + GAP_BUCKETS - 1, out=codes)


def gap_codes(microseconds: np.ndarray) -> np.ndarray:
    """Returns the `log_codes` of some durations, measured in seconds."""
    return log_codes(microseconds, 1e-6)


class TimeGap(DerivedFeature):
    """`TimeGap` is the paper's position: the seconds from an event to the target, in buckets."""

    def __init__(self, width: int) -> None:
        self._width = width

    def fields(self) -> list[Field]:
        """Returns the one field, `gap`."""
        return [Field("gap", FIRST_CODE + GAP_BUCKETS, self._width, "position")]

    def target_codes(self, targets: Targets, past: Past) -> dict[str, np.ndarray]:
        """Returns the bucket of a gap of 0 for each target."""
        return {"gap": np.full(len(targets.items), FIRST_CODE)}

    def history_codes(self, past: Past) -> dict[str, np.ndarray]:
        """Returns the bucket of each event's gap."""
        return {"gap": gap_codes(past.gaps)}

    def describe(self, field: str) -> dict[str, Any]:
        """Returns the field's entry in an export's inputs.json."""
        return {"kind": "gap", "buckets": GAP_BUCKETS}


class EventsBack(DerivedFeature):
    """`EventsBack` counts backwards: the target has the position 0, and the latest event has 1."""

    def __init__(self, width: int, max_history: int) -> None:
        self._width = width
        self._max_history = max_history

    def fields(self) -> list[Field]:
        """Returns the one field, `index`."""
        return [Field("index", FIRST_CODE + self._max_history + 1, self._width, "position")]

    def target_codes(self, targets: Targets, past: Past) -> dict[str, np.ndarray]:
        """Returns the code of the position 0 for each target."""
        return {"index": np.full(len(targets.items), FIRST_CODE)}

    def history_codes(self, past: Past) -> dict[str, np.ndarray]:
        """Returns one row of codes for all the histories, since they are padded on the left."""
        return {"index": FIRST_CODE + np.arange(self._max_history, 0, -1)}

    def describe(self, field: str) -> dict[str, Any]:
        """Returns the field's entry in an export's inputs.json."""
        return {"kind": "index"}


class Clock(DerivedFeature):
    """`Clock` passes on the time of each event and target, as a number without an embedding."""

    relates_past_to_target = False

    def __init__(self) -> None:
        """Takes no store, unlike its base class."""

    def fields(self) -> list[Field]:
        """Returns the one field, CLOCK."""
        return [Field(CLOCK, CLOCK_PERIOD, role="raw")]

    def target_codes(self, targets: Targets, past: Past) -> dict[str, np.ndarray]:
        """Returns the clock's reading at each target."""
        return {CLOCK: _clock_seconds(targets.times)}

    def history_codes(self, past: Past) -> dict[str, np.ndarray]:
        """Returns the clock's reading at each event."""
        return {CLOCK: _clock_seconds(past.times)}

    def describe(self, field: str) -> dict[str, Any]:
        """Returns the field's entry in an export's inputs.json."""
        return {"kind": "clock", "period": CLOCK_PERIOD}


def _clock_seconds(microseconds: np.ndarray) -> np.ndarray:
    """Returns whole seconds modulo CLOCK_PERIOD, which is a power of two."""
    return (microseconds // 10**6) & (CLOCK_PERIOD - 1)


class Era(DerivedFeature):
    """`Era` says in which part of the training period an event lies, so fashions can be learned.

    The eras have equally many training rows. Scoring is for the present, so its targets always get
    the last era.

    Attributes:
        last: The code of the last era.
    """

    relates_past_to_target = False

    def __init__(self, store: EventStore, width: int, of_targets: bool) -> None:
        """With `of_targets` it adds the field BASKET_ERA, the era of the basket to predict."""
        self._edges = np.array(store.schema.era_edges)
        self._width = width
        self._has_basket_era = of_targets
        self.last = FIRST_CODE + len(self._edges)

    def fields(self) -> list[Field]:
        """Returns the tokens' field `era`, and perhaps BASKET_ERA."""
        fields = [Field("era", self.last + 1, self._width, "token")]
        if self._has_basket_era:
            fields.append(Field(BASKET_ERA, self.last + 1, self._width, "other"))
        return fields

    def target_codes(self, targets: Targets, past: Past) -> dict[str, np.ndarray]:
        """Returns the last era for each target."""
        last_era = np.full(len(targets.items), self.last)
        return {"era": last_era, BASKET_ERA: last_era}

    def history_codes(self, past: Past) -> dict[str, np.ndarray]:
        """Returns the era of each event."""
        return {"era": self.codes_at(past.times)}

    def codes_at(self, times: np.ndarray) -> np.ndarray:
        """Returns the code of the era in which each time lies."""
        return FIRST_CODE + self._edges.searchsorted(times, "right").astype(np.int32)

    def describe(self, field: str) -> dict[str, Any]:
        """Returns the field's entry in an export's inputs.json."""
        return {"kind": "era", "edges": self._edges.tolist()}
