"""Where a request's histories come from: a log in the run's codes, or the rows themselves."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from bst_jax.core.batch import Batch
from bst_jax.data.batches.histories import EventHistories, ReadyMadeHistories
from bst_jax.data.derived.interface import Located, Pairs, Targets
from bst_jax.data.reading.spelling import LIST_GAP
from bst_jax.data.store.coding import TextIndex, Texts, ready_made_histories, split_lists
from bst_jax.evaluation.top import MOMENT
from bst_jax.serving.coder import Coder, Columns
from bst_jax.serving.known_log import KnownLog
from bst_jax.serving.request_ids import (
    Tagged,
    can_hide,
    hidden_from,
    request_keys,
    rows_of,
    tagged_behaviour,
)


class HistorySource(Protocol):
    """`users` holds the id of each row's user, or the one that all rows share."""

    def batch(
        self, users: Texts, columns: Columns, targets: Targets
    ) -> tuple[Batch, np.ndarray | slice]:
        """The targets with their histories, and each target's row in that batch."""

    def moments(self, users: Texts) -> np.ndarray:
        """The times to score for, where none is given."""

    def shown(self, user: str, columns: Columns, time: int) -> tuple[list, list]:
        """One history's items and their gaps in seconds, oldest first."""


@dataclass(frozen=True)
class LogHistory:
    """The run's own events or another log, in which any user's past can be looked up."""

    coder: Coder
    events: EventHistories
    users: TextIndex | None  # None: there are no events
    items: TextIndex
    everyone: KnownLog  # for the items' counts

    def batch(
        self, users: Texts, columns: Columns, targets: Targets
    ) -> tuple[Batch, np.ndarray | slice]:
        self.coder.warnings.count_times(targets.times)
        batcher = self.coder.batcher
        numbers = self.find(users)
        events = self._hidden_from(numbers, columns.get("request_text"), targets.times)
        store = events.store
        stops = events.pasts.stops_before(numbers, targets.times[: len(users)])
        if batcher.pair_features:
            each = (np.broadcast_to(x, targets.times.shape) for x in (numbers, stops))
            own, everyone = (
                Located(
                    log,
                    targets.items
                    if ids is self.coder.vocabularies["item"]
                    else ids.places(columns["item_id"]),
                )
                for log, ids in ((store, self.items), (self.everyone.store, self.everyone.items))
            )
            targets = batcher.paired(
                targets, Pairs(own, next(each), next(each), targets.times, everyone)
            )
        return batcher.for_scoring(events, events.spans_until(numbers, stops), targets)

    def _hidden_from(
        self, users: np.ndarray, request_ids: Texts | None, times: np.ndarray
    ) -> EventHistories:
        """These users' histories, in which no request sees the behaviour that carries its id."""
        store = self.events.store
        if request_ids is None or not can_hide(store):
            return self.events
        rows = rows_of(store, users)
        if not len(tagged_behaviour(store.arrays, rows)):
            return self.events
        requests = Tagged(users, request_keys(request_ids), times)
        return self.events.over(hidden_from(store, requests, rows))

    def moments(self, users: Texts) -> np.ndarray:
        """Just after each user's last event, or after all known ones for a user without any.

        With live counts and no given history it is always the latter, or they would be old.
        """
        numbers, store = self._numbers(users), self.events.store
        end = self.everyone.store.schema.known_until
        last = np.where(numbers < 0, end, self._last_times(numbers, end))
        is_live = self.coder.has_live_counts and store is self.everyone.store
        return (np.maximum(last, end) if is_live else last) + MOMENT

    def _last_times(self, users: np.ndarray, end: int) -> np.ndarray:
        """The time of each user's last event or click.

        The delay of a last example is waited out too, as far as it is over by the log's `end`.
        """
        store = self.events.store
        pasts = self.events.pasts
        last_event = store.times.take(store.user_offsets.take(users + 1) - 1)
        all_known = pasts.ordering_times.take(pasts["all_offsets"].take(users + 1) - 1)
        ends_in_click = all_known > last_event + store.schema.history_delay
        return np.where(ends_in_click, all_known, np.clip(end, last_event, all_known))

    def shown(self, user: str, columns: Columns, time: int) -> tuple[list, list]:
        numbers = self._numbers([user])
        store = self.events.pasts
        spans = self.events.spans_until(numbers, store.stops_before(numbers, np.array([time])))
        rows, mask = self.events.rows_in(spans)
        rows = rows[mask][-self.events.data.max_history :]
        return store.own_ids("item", rows).to_pylist(), list((time - store.times[rows]) / 1e6)

    def find(self, users: Texts) -> np.ndarray:
        """Each user's number in this log, or −1."""
        numbers = self._numbers(users)
        if self.users and any(user != "" for user in users):  # A request may name no user.
            self.coder.warnings.count("user", users, numbers < 0, self.users)
        return numbers

    def _numbers(self, users: Texts) -> np.ndarray:
        return self.users.places(users) if self.users else np.full(len(users), -1)


@dataclass(frozen=True)
class RowHistory:
    """Ready-made histories, which each row brings in its own columns."""

    coder: Coder
    lists: ReadyMadeHistories

    def batch(
        self, users: Texts, columns: Columns, targets: Targets
    ) -> tuple[Batch, np.ndarray | slice]:
        coder, separator = self.coder, self.coder.spelling.remaining_separator
        texts = {field: columns[f"{field}_history"][: len(users)] for field in self.lists.listed}
        codes = ready_made_histories(texts, coder.vocabularies, separator, self.lists.length)
        return coder.batcher.complete(self.lists.past_in(codes), targets), slice(None)

    def moments(self, users: Texts) -> np.ndarray:
        return np.full(len(users), self.coder.store.schema.end + MOMENT)

    def shown(self, user: str, columns: Columns, time: int) -> tuple[list, list]:
        (items,) = split_lists(columns["item_history"][:1], self.coder.spelling.remaining_separator)
        items = [item for item in items if item != LIST_GAP][-self.lists.length :]
        return items, [None] * len(items)
