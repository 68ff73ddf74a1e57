"""A `Plan` says how often, how fast and in which batches a model goes on learning.

Log time is cut into *periods*, and a *round* of learning follows each. All times and durations are
in microseconds.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import numpy as np

from bst_jax.data.batches.dataset import Dataset
from bst_jax.data.batches.rounds import RoundShape
from bst_jax.data.reading.times import in_microseconds
from bst_jax.data.store.events import EventStore, evenly_sampled
from bst_jax.families.family import Family

SECOND = 10**6
DEFAULT_RATE_FACTOR = 1 / 3  # It holds until a trial shows that another is better.

_MINUTE = 60 * SECOND
_HOUR = 60 * _MINUTE
_DAY = 24 * _HOUR
_PACES = (
    *(minutes * _MINUTE for minutes in (1, 5, 15)),
    *(hours * _HOUR for hours in (1, 6)),
    *(days * _DAY for days in (1, 7, 30, 90, 365)),
)
_MIN_ROUNDS = 4  # Few validation rows are still cut into about this many rounds.
_AWAITED_CLICKS = 0.99  # Where clicks are rows of their own, learning waits for this share of them.


@dataclass(frozen=True)
class Plan:
    """A `Plan` stays with a model, so its rounds are alike in a replay and in a service."""

    period: int  # the time between two rounds
    wait: int  # from an example's time until its label is taken as known
    shape: RoundShape  # of a full batch, as training had it
    parts_per_step: int  # A model whose rounds are small takes smaller batches than that.
    rate_factor: float = DEFAULT_RATE_FACTOR  # multiplies `train.learning_rate`
    rate_was_chosen: bool = False  # whether trials on this log have decided that factor

    @classmethod
    def for_log(cls, family: Family, dataset: Dataset) -> Self:
        """Returns the plan for a model that was trained on this data set."""
        store = dataset.store
        shape = family.round_shape(dataset)
        rows = _rows_that_show_pace(store)
        times = store.times.take(evenly_sampled(rows))
        examples = len(rows) * shape.examples_per_event

        def mean_round_size(period: int) -> float:
            return examples / len(np.unique(times // period))

        # By default, a round has about a batch of examples or more. A shorter period would cost
        # more steps for the same examples.
        full_size = min(shape.batch_size, examples / _MIN_ROUNDS)
        pace = next((pace for pace in _PACES if mean_round_size(pace) >= full_size), _PACES[-1])
        # If the log's times are dates, a minute gives the same rounds as a day, and would mislead.
        resolution = _time_resolution(store)
        pace = max([pace, *(coarse for coarse in _PACES if coarse <= resolution)])
        period = in_microseconds(family.train.learn_every) or pace

        parts = shape.parts
        while parts % 2 == 0 and parts // 2 * shape.rows_per_part >= mean_round_size(period):
            parts //= 2
        return cls(period, label_wait(family, store), shape, parts)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """Undoes `dataclasses.asdict`."""
        values: dict[str, Any] = stored | {"shape": RoundShape(**stored["shape"])}
        return cls(**values)

    def as_recorded(self, metrics: dict[str, Any]) -> Self:
        """Returns the plan with the rate that a run's replay has chosen, if it had a replay."""
        if "learning" not in metrics:
            return self
        return replace(self, rate_factor=metrics["learning"]["rate_factor"], rate_was_chosen=True)

    def for_update(self, family: Family, store: EventStore) -> Self:
        """Returns the plan with an update's `train.learn_every` and `data.outcome_delay`."""
        period = in_microseconds(family.train.learn_every) or self.period
        return replace(self, period=period, wait=label_wait(family, store))

    def step_shape(self) -> RoundShape:
        """Returns the shape of the rounds' batches, whose parts the devices divide evenly."""
        padding = -self.parts_per_step % jax.device_count()
        return replace(self.shape, parts=self.parts_per_step + padding)


def _rows_that_show_pace(store: EventStore) -> np.ndarray:
    """Returns the validation rows, or the latest tenth of the training rows if there are none."""
    if len(store.valid_rows):
        return store.valid_rows
    times = store.times.take(store.train_rows)
    return store.train_rows[times >= np.quantile(times, 0.9, method="lower")]


def _time_resolution(store: EventStore) -> int:
    """Returns the shortest gap between the times of training rows, or 0 if they have one time."""
    gaps = np.diff(np.unique(store.times.take(store.sample("train"))))
    return int(gaps.min()) if len(gaps) else 0


def label_wait(family: Family, store: EventStore) -> int:
    """Returns how long an example waits for its label: `data.outcome_delay`, if that is set."""
    if not store.labelled:
        return 0
    wait = in_microseconds(family.data.item_delay)  # It is `outcome_delay`, or else a minute.
    if family.data.outcome_delay is not None:
        return wait
    if store.click_lags is None:
        # If the log's times are dates, no later example is scored within the wait. It would only
        # hold each day's examples back until the next day's have come.
        return 0 if _time_resolution(store) >= _HOUR else wait
    rows = store.sample("train")
    click_lags = store.click_lags.take(rows[store.labels.take(rows) == 1])
    return max(wait, int(np.quantile(click_lags, _AWAITED_CLICKS))) if len(click_lags) else wait
