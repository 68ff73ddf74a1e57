"""Completes the rows to score with their users' histories, which makes them a `Batch`.

A `HistorySource` supplies the histories. A `LogHistory` looks them up in a log of events. A
`RowHistory` serves runs with ready-made histories, where each row lists its user's earlier items.
`given_history.open_history` opens the right one for a call.

The *known log* is the run's log plus the observed events. An id's *number* is its index among all
of a log's ids, and its *code* is its embedding row. *Live counts* are the model's inputs that count
each item's latest examples over all users. The *present* is the time of the latest known example
(see `present.py`).
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

import numpy as np

from bst_jax.core.batch import Batch
from bst_jax.data.batches.batcher import PartOfTargets
from bst_jax.data.batches.histories import EventHistories, ReadyMadeHistories, Spans
from bst_jax.data.derived.interface import Pairs, StoreItems, Targets
from bst_jax.data.reading.spelling import LIST_GAP
from bst_jax.data.store.coding import TextIndex, Texts, ready_made_histories, split_lists
from bst_jax.evaluation.top import MICROSECONDS_AFTER_LATEST_EVENT
from bst_jax.serving import request_ids
from bst_jax.serving.coder import Coder, Columns
from bst_jax.serving.encoded_texts import map_texts
from bst_jax.serving.known_log import KnownLog


class ListedHistory(NamedTuple):
    """A `ListedHistory` is one user's history in readable form, oldest event first."""

    items: list[str]
    gap_seconds: list[float | None]  # from each event to the request; None if there are no times


class HistorySource(Protocol):
    """A `HistorySource` finds the history of each row to score."""

    def batch(
        self, users: Texts, columns: Columns, targets: Targets
    ) -> tuple[Batch, np.ndarray | slice]:
        """Returns the targets with their histories, and the row of each target in that batch.

        Args:
            users: The id of each row's user, or just one id that all the rows share.
            columns: The rows as text.
            targets: The rows as codes.
        """

    def batches(self, users: Texts, columns: Columns, targets: Targets) -> list[PartOfTargets]:
        """Returns the same targets in as many batches as the model scores the fastest."""

    def default_times(self, users: Texts) -> np.ndarray:
        """Returns the time to score each user for, if the caller gives none."""

    def describe(self, user: str, columns: Columns, time: int) -> ListedHistory:
        """Returns the history that the model sees for one user at a time."""


@dataclass(frozen=True)
class LogHistory:
    """A `LogHistory` is a `HistorySource` that looks users up in the known log, or in a given one.

    Attributes:
        coder: The coder of this call.
        events: The histories in that log.
        users: That log's user ids, or None if it has no events.
        items: That log's item ids.
        everyone: The log of all users' events, from which the items' live counts are read.
        only_users: If `events` has only some of `users`, their numbers in ascending order.
    """

    coder: Coder
    events: EventHistories
    users: TextIndex | None
    items: TextIndex
    everyone: KnownLog
    only_users: np.ndarray | None = None

    @classmethod
    def in_known_log(cls, coder: Coder, histories: EventHistories, users: Texts | None) -> Self:
        """Returns the known histories of some users, or of all."""
        known = coder.known
        if not (users and known.recent.by_user):
            return cls(coder, histories.for_store(known.store), known.users, known.items, known)
        # The first user stands in for the unknown ones, since a store cannot be empty.
        numbers = np.unique(np.maximum(map_texts(known.users.lookup, users), 0))
        events = histories.for_store(known.store_of_users(numbers))
        return cls(coder, events, known.users, known.items, known, numbers)

    def batch(
        self, users: Texts, columns: Columns, targets: Targets
    ) -> tuple[Batch, np.ndarray | slice]:
        """Gives each target the events that were known of its user before its time."""
        return self.coder.batcher.for_scoring(*self._locate(users, columns, targets))

    def batches(self, users: Texts, columns: Columns, targets: Targets) -> list[PartOfTargets]:
        """Returns the batcher's `scoring_batches` of the targets, with the same histories."""
        return self.coder.batcher.scoring_batches(*self._locate(users, columns, targets))

    def _locate(
        self, users: Texts, columns: Columns, targets: Targets
    ) -> tuple[EventHistories, Spans, Targets]:
        """Finds each user's history, and adds the pair features to the targets."""
        self.coder.warnings.check_times(targets.times)
        batcher = self.coder.batcher
        user_numbers = self.find_users(users)
        events = self._hide_own_behaviour(user_numbers, columns.get("request_text"), targets.times)
        # A *stop* is the index of the user's first event that the target may not see.
        stops = events.pasts.stops_before(user_numbers, targets.times[: len(users)])
        if batcher.pair_features:
            targets_per_user = len(targets.times) // max(len(users), 1)
            pairs = Pairs(
                StoreItems(events.store, self._item_numbers(self.items, columns, targets)),
                user_numbers.repeat(targets_per_user),
                stops.repeat(targets_per_user),
                targets.times,
                StoreItems(
                    self.everyone.item_store,
                    self._item_numbers(self.everyone.items, columns, targets),
                ),
            )
            targets = batcher.add_pair_features(targets, pairs)
        return events, events.spans_until(user_numbers, stops), targets

    def default_times(self, users: Texts) -> np.ndarray:
        """Returns one second after each user's last event, or after the present for a new user.

        With live counts and no given history, it is never before the present. The counts of an
        earlier time would be stale.
        """
        user_numbers = self._user_numbers(users)
        present = self.everyone.schema.known_until
        times = np.where(user_numbers < 0, present, self._last_times(user_numbers, present))
        if self.coder.has_live_counts and self.users is self.everyone.users:
            times = np.maximum(times, present)
        return times + MICROSECONDS_AFTER_LATEST_EVENT

    def describe(self, user: str, columns: Columns, time: int) -> ListedHistory:
        """Returns the user's latest events before the time, as many as the model reads."""
        user_numbers = self._user_numbers([user])
        store = self.events.pasts
        stops = store.stops_before(user_numbers, np.array([time]))
        rows, mask = self.events.rows_in(self.events.spans_until(user_numbers, stops))
        rows = rows[mask][-self.events.data.max_history :]
        gap_seconds = (time - store.times[rows]) / 1e6
        return ListedHistory(store.raw_ids("item", rows).to_pylist(), list(gap_seconds))

    def find_users(self, users: Texts) -> np.ndarray:
        """Returns each user's number in this log, or −1, and counts the unknown for a warning."""
        user_numbers = self._user_numbers(users)
        if self.users and any(user != "" for user in users):  # A request may name no user.
            self.coder.warnings.count_unknown("user", users, user_numbers < 0, self.users)
        return user_numbers

    def _user_numbers(self, users: Texts) -> np.ndarray:
        numbers = map_texts(self.users.lookup, users) if self.users else np.full(len(users), -1)
        if self.only_users is None:
            return numbers
        return np.where(numbers < 0, -1, self.only_users.searchsorted(numbers))

    def _item_numbers(self, ids: TextIndex, columns: Columns, targets: Targets) -> np.ndarray:
        """Returns each target's number among some item ids, or −1."""
        if ids is self.coder.vocabularies["item"]:  # The coder has looked them up already.
            return targets.items
        return map_texts(ids.lookup, columns["item_id"])

    def _hide_own_behaviour(
        self, user_numbers: np.ndarray, row_request_ids: Texts | None, times: np.ndarray
    ) -> EventHistories:
        """Returns histories in which no request sees the behaviour that carries its id."""
        store = self.events.store
        if row_request_ids is None or not request_ids.has_requests_and_behaviour(store):
            return self.events
        rows = request_ids.user_rows(store, user_numbers)
        if not len(request_ids.behaviour_with_request_id(store, rows)):
            return self.events
        keys = map_texts(request_ids.request_keys, row_request_ids)
        requests = request_ids.KeyedEvents(user_numbers, keys, times)
        return self.events.for_store(request_ids.hide_behaviour(store, requests, rows))

    def _last_times(self, user_numbers: np.ndarray, present: int) -> np.ndarray:
        """Returns the time of each user's last event or click.

        An example enters histories only `history_delay` after its time. If the last event is one,
        that delay is added, but only as far as the present.
        """
        store = self.events.store
        ordered = self.events.pasts
        last_event_times = store.times.take(store.user_offsets.take(user_numbers + 1) - 1)
        if ordered.known_at is None:  # Every event is known at once.
            return last_event_times
        all_known_at = ordered.ordering_times.take(ordered.user_offsets.take(user_numbers + 1) - 1)
        ends_in_click = all_known_at > last_event_times + store.schema.history_delay
        after_delay = np.clip(present, last_event_times, all_known_at)
        return np.where(ends_in_click, all_known_at, after_delay)


@dataclass(frozen=True)
class RowHistory:
    """A `RowHistory` is a `HistorySource` for rows that list their history in their own columns."""

    coder: Coder
    lists: ReadyMadeHistories

    def batch(
        self, users: Texts, columns: Columns, targets: Targets
    ) -> tuple[Batch, np.ndarray | slice]:
        """Codes the rows' lists. If the rows share one user, they share the first row's lists."""
        coder = self.coder
        texts = {
            field: columns[f"{field}_history"][: len(users)] for field in self.lists.listed_fields
        }
        separator = coder.spelling.parsed_separator
        codes = ready_made_histories(texts, coder.vocabularies, separator, self.lists.length)
        return coder.batcher.complete(self.lists.history_from_lists(codes), targets), slice(None)

    def batches(self, users: Texts, columns: Columns, targets: Targets) -> list[PartOfTargets]:
        """Returns the one `batch` of all the targets."""
        return [PartOfTargets(*self.batch(users, columns, targets))]

    def default_times(self, users: Texts) -> np.ndarray:
        """Returns one second after the end of the run's log, for every user."""
        return np.full(len(users), self.coder.store.schema.end + MICROSECONDS_AFTER_LATEST_EVENT)

    def describe(self, user: str, columns: Columns, time: int) -> ListedHistory:
        """Returns the latest items in the first row's list. They have no times."""
        separator = self.coder.spelling.parsed_separator
        (listed_items,) = split_lists(columns["item_history"][:1], separator)
        items = [item for item in listed_items if item != LIST_GAP][-self.lists.length :]
        return ListedHistory(items, [None] * len(items))
