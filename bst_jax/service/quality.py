"""This module measures the lists that the service has really served, by what their users did next.

A served list waits in a record until its labels are known. It is then joined with its user's next
request among the observed examples:

    request AUC  the mean AUC within each joined request that has a positive and a negative
    calibration  Σ score · attention[position] / Σ label, over the rows of all joined requests

The attention is the chance that users notice a position. It is needed because a list is scored as
if each item came first.

In a log without labels, the listed items that the user did not take are the negatives, and there is
no calibration.

All times are microseconds of the log's time. Only the event loop's thread uses this module.
"""

import heapq
import itertools
import math
import time
from collections import OrderedDict
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bst_jax.data.reading.spelling import Spelling
from bst_jax.data.reading.times import parse_timestamp
from bst_jax.data.store.indexes import changes
from bst_jax.data.store.schema import Schema
from bst_jax.evaluation.row_metrics import auc
from bst_jax.learning.plan import SECOND
from bst_jax.serving.trained import TrainedModel

MAX_WAITING_LISTS = 10_000
MAX_WAITING_ROWS = 1_000_000
WINDOW = 10_000  # The figures are over this many of the latest joined requests.

_SPELLING = Spelling(missing=frozenset())  # It makes one user of 7, "7" and "7.0".
_MIN_WAIT = 60 * SECOND  # A list's impressions need time to arrive, even if their labels do not.
_PATIENCE_SECONDS = 3600  # by the clock, for a list whose time the observed events do not reach


class _ServedList(NamedTuple):
    """A `_ServedList` waits for its labels. Lists are ordered by their time, and then as served."""

    time: int  # Its user's first request from this time on is the one that showed it.
    number: int
    user: str
    rows: pa.Table
    served_at: float  # by the monotonic clock


class _Outcome(NamedTuple):
    """An `_Outcome` holds the terms that one joined request adds to the figures."""

    auc: float  # NaN unless the request has a positive and a negative
    expected_positives: float
    positives: float


class Figures(NamedTuple):
    """`Figures` are the metrics of the latest joined requests. NaN means that there is none."""

    requests: int
    request_auc: float
    calibration: float


class ServedQuality:
    """`ServedQuality` keeps the served lists, and measures each once its labels are known.

    While the record is full, new lists are left out. So a busy service measures a sample.

    Attributes:
        label_wait: The seconds until a label is known, which is the served model's `label_wait`.
    """

    def __init__(self) -> None:
        self.label_wait = 0.0
        self._waiting: list[_ServedList] = []  # a heap
        self._waiting_rows = 0
        self._numbers = itertools.count()
        self._outcomes: OrderedDict[tuple[str, int], _Outcome] = OrderedDict()  # by user and time

    def record(self, model: TrainedModel, user: Any, given_time: Any, rows: pa.Table) -> None:
        """Keeps the list that a model has served to a user, for the time that the call gave."""
        is_full = len(self._waiting) >= MAX_WAITING_LISTS or self._waiting_rows >= MAX_WAITING_ROWS
        user_id = _SPELLING.value(user)
        if is_full or not user_id or not len(rows):
            return
        if given_time is None:
            # A request at the present itself may be one whose labels the model has already seen.
            start = round(model.present * SECOND) + 1
        else:
            exact_time = parse_timestamp(str(given_time), "time", model.schema.time_format)
            start = exact_time // SECOND * SECOND  # The log may drop a second's fraction.
        self._push(_ServedList(start, next(self._numbers), user_id, rows, time.monotonic()))

    def record_each_user(self, model: TrainedModel, given_time: Any, rows: pa.Table) -> None:
        """Keeps each user's list of a table that `recommend` has returned."""
        starts = np.flatnonzero(changes(rows["user_id"].to_numpy()))
        for start, stop in itertools.pairwise([*starts, len(rows)]):
            # `take` copies, so a kept list does not keep the whole table with its details.
            own_rows = rows.select(["item_id", "score"]).take(np.arange(start, stop))
            self.record(model, rows["user_id"][start].as_py(), given_time, own_rows)

    def forget(self, user: Any) -> None:
        """Drops a user's lists and outcomes."""
        user_id = _SPELLING.value(user)
        self._keep_only([served for served in self._waiting if served.user != user_id])
        for key in [key for key in self._outcomes if key[0] == user_id]:
            del self._outcomes[key]

    def drop_stale(self) -> None:
        """Drops the lists that have waited far too long, lest wrong times fill the record."""
        oldest = time.monotonic() - self.label_wait - _PATIENCE_SECONDS
        if any(served.served_at <= oldest for served in self._waiting):
            self._keep_only([served for served in self._waiting if served.served_at > oldest])

    def measure_next(self, model: TrainedModel) -> bool:
        """Handles the earliest list whose wait has passed, and returns whether there was one."""
        wait = max(round(self.label_wait * SECOND), _MIN_WAIT)
        settled_until = round(model.present * SECOND) - wait
        if not self._waiting or self._waiting[0].time > settled_until:
            return False
        served = heapq.heappop(self._waiting)
        self._waiting_rows -= len(served.rows)

        request_time, examples = _first_request(model.events(served.user), served.time)
        if request_time > settled_until:
            self._push(served._replace(time=request_time))
        elif outcome := _outcome(model.schema, served.rows, examples):
            # If a user was served twice before one request, the later list replaces the earlier.
            self._outcomes[served.user, request_time] = outcome
            if len(self._outcomes) > WINDOW:
                self._outcomes.popitem(last=False)
        return True

    def figures(self) -> Figures:
        """Returns the metrics of the latest `WINDOW` joined requests."""
        outcomes = self._outcomes.values()
        aucs = [outcome.auc for outcome in outcomes if not math.isnan(outcome.auc)]
        expected_positives = sum(outcome.expected_positives for outcome in outcomes)
        positives = sum(outcome.positives for outcome in outcomes)
        return Figures(
            requests=len(outcomes),
            request_auc=sum(aucs) / len(aucs) if aucs else math.nan,
            calibration=expected_positives / positives if positives else math.nan,
        )

    def _push(self, served: _ServedList) -> None:
        heapq.heappush(self._waiting, served)
        self._waiting_rows += len(served.rows)

    def _keep_only(self, lists: list[_ServedList]) -> None:
        heapq.heapify(lists)
        self._waiting = lists
        self._waiting_rows = sum(len(served.rows) for served in lists)


def _first_request(events: pa.Table, start: int) -> tuple[int, pa.Table]:
    """Returns the time and the examples of a user's first request from `start` on, if any."""
    times = events["request_time"].cast(pa.int64()).to_numpy()
    is_later_example = (times >= start) & ~events["is_behaviour"].to_numpy()
    request_time = int(times[is_later_example].min()) if is_later_example.any() else start
    return request_time, events.filter(is_later_example & (times == request_time))


def _outcome(schema: Schema, served: pa.Table, examples: pa.Table) -> _Outcome | None:
    """Measures a served list on a request's examples. It gives None if they share no item."""
    ranks = pc.index_in(examples["item_id"], served["item_id"]).fill_null(-1).to_numpy()
    scores = served["score"].to_numpy()
    if not schema.labelled:
        is_taken = np.isin(np.arange(len(served)), ranks)
        return _Outcome(auc(is_taken.astype(np.int8), scores), 0, 0) if is_taken.any() else None

    labels = examples["label"].fill_null(-1).to_numpy()
    is_joined = (ranks >= 0) & (labels >= 0)
    if not is_joined.any():
        return None
    ranks = ranks[is_joined]
    labels = labels[is_joined]
    request_auc = auc(labels, scores[ranks])
    if schema.top_codes:  # Only the network knows the effect of a position that is a plain feature.
        return _Outcome(request_auc, 0, 0)

    # With several labels, `score` may be a weighted sum, which is no probability.
    first_label_column = next((c for c in served.column_names if c.startswith("score_")), "score")
    chances = served[first_label_column].to_numpy()[ranks]
    if schema.position_bias:
        positions = examples["position"].to_numpy()[is_joined]
        chances = chances * np.minimum(schema.position_bias.at(positions), 1)
    return _Outcome(request_auc, float(chances.sum()), float(labels.sum()))
