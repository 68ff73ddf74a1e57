"""Puts some users' known and new events side by side, in the form in which they were logged.

A store dates all rows of a request at the request's start. Its array `lag` is the time from there
to the row's logged time, and `label_lag` is the time from there to its click. Merging undoes both,
since a new row can move a request's start.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from bst_jax.core.batch import FIRST_CODE, UNKNOWN
from bst_jax.data.reading.behaviour import DEFAULT_ACTIONS
from bst_jax.data.store.coding import Vocabulary
from bst_jax.data.store.events import EventArrays, EventStore
from bst_jax.data.store.learned import UNLEARNED
from bst_jax.data.store.position_bias import NO_POSITION, is_position
from bst_jax.data.store.splits import OBSERVED
from bst_jax.serving.recent_events import BASE_ROW
from bst_jax.serving.request_ids import missing_request_key
from bst_jax.serving.stored_arrays import (
    BLANK_PREFIX,
    CLICK,
    LONE_CLICK,
    POSSIBLE_CLICK,
    UNLABELLED,
    Arrays,
    events_at,
    joined,
)

# A new event has these values in the arrays that its log lacks, and 0 in any other. `EventArrays`
# says what each array holds.
_MISSING_VALUES = {"shown": NO_POSITION, "truth": np.nan, BASE_ROW: -1, "split": OBSERVED}
_WEIGHT_SAMPLE_ROWS = 10_000
NO_CLICK = np.iinfo(np.int64).max  # This is the click time of a row without a click.


@dataclass(frozen=True)
class Rules:
    """`Rules` are what merging needs to know of a run.

    Attributes:
        labelled: Whether its examples have labels.
        has_click_file: Whether its clicks came in a second file.
        click_window: The microseconds after an impression in which a click can be matched by time.
        default_actions: The stored actions of the events that state none: a negative example, a
            positive one, and behaviour.
    """

    labelled: bool
    has_click_file: bool
    click_window: int
    default_actions: tuple[int, ...]

    @classmethod
    def of(cls, store: EventStore, actions: Vocabulary | None, click_window: int) -> Self:
        """Returns a store's rules. `actions` is None if the log has no column of actions."""
        if actions is None:
            default_actions = FIRST_CODE + np.arange(len(DEFAULT_ACTIONS))
        else:
            default_actions = actions.feature_numbers(DEFAULT_ACTIONS)
        has_click_file = store.schema.conventions.click_file
        return cls(store.labelled, has_click_file, click_window, tuple(default_actions.tolist()))

    def is_stated(self, actions: np.ndarray) -> np.ndarray:
        """Returns True for each stored action that an event has named itself."""
        return (actions[:, None] != (UNKNOWN, *self.default_actions)).all(axis=1)


class NewEvents(NamedTuple):
    """`NewEvents` are observed events in the arrays and the numbering of the known ones."""

    arrays: Arrays
    blanks: Arrays  # for some of the arrays, True where the event has no cell

    @classmethod
    def like(cls, known: Arrays, store: EventStore, log: EventStore, ids: Arrays) -> Self:
        """Returns the events of an observed log.

        Args:
            known: Some known events, which show the arrays.
            store: The known log.
            log: The observed log, whose features have the known log's values.
            ids: The known log's numbers of each event's user and item, under those names.
        """
        rows = np.arange(log.event_count)
        given = events_at(log, rows) | ids
        given.pop("split", None)
        given.setdefault("action", log.labels + FIRST_CODE)  # The label stands in.
        is_example = ~log.is_behaviour(rows)
        if store.click_lags is not None and LONE_CLICK not in given:
            given[LONE_CLICK] = np.where(is_example & (log.labels == 1), POSSIBLE_CLICK, 0)

        arrays = {}
        for name, known_values in known.items():
            values = given.get(name)
            if values is None:
                values = np.full(len(rows), _MISSING_VALUES.get(name, 0), known_values.dtype)
            arrays[name] = values.astype(known_values.dtype, copy=False)
        arrays[UNLEARNED] = is_example & (arrays[LONE_CLICK] != CLICK)
        if UNLABELLED in given:
            arrays[UNLEARNED] &= ~given[UNLABELLED]

        blanks = {feature.field: given[BLANK_PREFIX + feature.field] for feature in store.features}
        if "shown" in arrays:
            blanks["shown"] = ~is_position(arrays["shown"])
        if "request" in arrays:
            blanks["request"] = arrays["request"] == missing_request_key()
        if "weight" in arrays:
            weights = arrays["weight"]
            blanks["weight"] = ~(np.isfinite(weights) & (weights >= 0))
            if blanks["weight"].any():
                defaults = np.where(is_example, _mean_weight(store), 0).astype(weights.dtype)
                arrays["weight"] = np.where(blanks["weight"], defaults, weights)
        return cls(arrays, blanks)


def _mean_weight(store: EventStore) -> float:
    assert store.weights is not None
    sample = store.train_rows[:: len(store.train_rows) // _WEIGHT_SAMPLE_ROWS + 1]
    return store.weights[sample].mean()


class Events(EventArrays):
    """`Events` are the known events followed by the new ones. The steps of a merge change them.

    Their `times` are the logged ones.

    Attributes:
        known_count: The number of known events.
        blanks: The new events' blanks. The first new event has the index 0 there.
        is_example: False for behaviour.
        is_kept: False for a row that has become a part of another.
        click_times: The time of each row's click, or NO_CLICK. It is None unless the run's log had
            a separate row for each click.
    """

    def __init__(self, known: Arrays, new: NewEvents) -> None:
        super().__init__(joined(known, new.arrays))
        self.known_count = len(known["user"])
        self.blanks = new.blanks
        self.is_example = self.example_flags()
        self.is_kept = np.ones(self.event_count, bool)
        self.click_times = None
        if self.click_lags is not None:
            self.click_times = np.where(self.labels == 1, self.times + self.click_lags, NO_CLICK)
        self.arrays["time"] = self.times + self.arrays["lag"]

    @property
    def lone_clicks(self) -> np.ndarray:
        """This is CLICK or POSSIBLE_CLICK in a row that seeks its impression, and otherwise 0."""
        return self.arrays[LONE_CLICK]

    def stated_requests(self, rows: np.ndarray) -> list[int | None]:
        """Returns the key of each row's request id, or None if it has none."""
        if self.request_keys is None:
            return [None] * len(rows)
        missing = int(missing_request_key())
        return [None if key == missing else key for key in self.request_keys[rows].tolist()]

    def stated_positions(self, rows: np.ndarray) -> list[float | None]:
        """Returns each row's display position, or None if it has none."""
        if self.display_positions is None:
            return [None] * len(rows)
        positions = self.display_positions[rows]
        return none_unless(is_position(positions), positions)


def none_unless(is_stated: np.ndarray, values: np.ndarray) -> list:
    """Returns the values as a list, with None for each that is not stated."""
    pairs = zip(is_stated.tolist(), values.tolist(), strict=True)
    return [value if stated else None for stated, value in pairs]


def differ(first: object, second: object) -> bool:
    """Returns whether two values are both stated, and are not the same."""
    return first is not None and second is not None and first != second
