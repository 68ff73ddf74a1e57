"""Where an example's past comes from: its user's earlier events, or lists that came with it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from bst_jax.core.batch import IDENTITY, PADDING, UNKNOWN
from bst_jax.core.chunks import CHUNK_ROWS
from bst_jax.core.errors import UserError
from bst_jax.data.derived.interface import Past
from bst_jax.data.draws import first_not_below
from bst_jax.data.store.events import EventStore
from bst_jax.data.store.pasts import pasts_of
from bst_jax.settings import DataSettings


class Histories(ABC):
    """They hold `context` more events than `data.max_history`, each with the token's `fields`."""

    timed = True  # whether the events have times
    positive_only = False  # whether only positive events enter
    columns: tuple[str, ...] = ()  # the roles of the columns in which a row brings its history

    def __init__(
        self, store: EventStore, data: DataSettings, tokens: set[str], context: int
    ) -> None:
        self.store, self.data, self.context = store, data, context
        self.pasts = pasts_of(store)  # Stops and the rows of a history are places in these.
        self.length = data.max_history + context
        # The rows of a request never see each other.
        self.in_file_order = data.same_time == "file_order" and not store.schema.has_requests
        self.fields = [field for field in (*store.schema.fields, IDENTITY) if field in tokens]

    @abstractmethod
    def past_of(self, rows: np.ndarray, training: bool = False) -> Past: ...

    @abstractmethod
    def lengths_of(self, rows: np.ndarray) -> np.ndarray:
        """The number of events in each `attended` history."""

    @abstractmethod
    def of_events(self, remedy: str) -> "EventHistories":
        """For work that needs each user's past at any time. `remedy` goes into a refusal."""

    def attended(self, rows: np.ndarray) -> Past:
        """These rows' histories without the context."""
        return self.past_of(rows).latest(self.data.max_history)

    def stops_of(self, rows: np.ndarray) -> np.ndarray:
        """A user's past ends at a stop, which is the first row of `pasts` that it lacks."""
        if self.pasts is not self.store:
            # Where labels take time, no row knows another of its instant, even in file order.
            users = self.store.users.take(rows)
            return self.pasts.stops_before(users, self.store.times.take(rows))
        store, stops = self.store, rows.astype(np.int64)
        if not self.in_file_order:
            times = store.times.take(rows)
            tied = np.flatnonzero(store.times.take(rows - 1) == times)
            stops[tied] = store.stops_before(store.users.take(rows[tied]), times[tied])
        return stops


def histories_in(
    store: EventStore, data: DataSettings, context: int = 0, further_tokens: Iterable[str] = ()
) -> Histories:
    tokens = {"item", "action", *further_tokens, *(f.field for f in store.features if f.in_token)}
    if store.schema.ready_made:
        return ReadyMadeHistories(store, data, tokens - {"action", IDENTITY})
    if data.history == "auto" and store.schema.shows_lists:  # where, or at what price, it was shown
        tokens |= {f.field for f in store.features if f.scope != "user" and not f.holds_lists}
    if _wants_positives(store, data) and not store.schema.behaviour_events:
        tokens.remove("action")
    return EventHistories(store, data, tokens, context)


def _wants_positives(store: EventStore, data: DataSettings) -> bool:
    """In a log of requests, the rows that were only shown would drown the clicks."""
    return data.history == "positive" or (data.history == "auto" and store.schema.shows_lists)


class Spans(NamedTuple):
    """Where histories lie in the sequence of all the events that may enter one."""

    users: np.ndarray  # The user −1 has no past.
    stop: np.ndarray
    length: np.ndarray


class EventHistories(Histories):
    @property
    def positive_only(self) -> bool:  # type: ignore[override]
        return self.store.labelled and _wants_positives(self.store, self.data)

    def of_events(self, remedy: str) -> "EventHistories":
        return self

    def over(self, store: EventStore) -> "EventHistories":
        """Those of another log, which is in this one's codes."""
        return EventHistories(store, self.data, {*self.fields}, self.context)

    def past_of(self, rows: np.ndarray, training: bool = False) -> Past:
        return self.past_in(self.spans_of(rows), self.store.times.take(rows), training)

    def lengths_of(self, rows: np.ndarray) -> np.ndarray:
        return np.minimum(self.spans_of(rows).length, self.data.max_history)

    def past_in(self, spans: Spans, times: np.ndarray, training: bool = False) -> Past:
        return self.past_at(*self.rows_in(spans), times[:, None], training)

    def past_at(self, rows: np.ndarray, mask: np.ndarray, now: Any, training: bool) -> Past:
        """These events, coded, with their gaps to `now`."""
        codes = {field: self.pasts.codes(field, rows, training) for field in self.fields}
        times = self.pasts["time"].take(rows)
        gaps = now - times
        gaps *= mask
        times *= mask
        return Past(codes, mask, gaps, times)

    def spans_of(self, rows: np.ndarray) -> Spans:
        return self.spans_until(self.store.users.take(rows), self.stops_of(rows))

    def spans_until(self, users: np.ndarray, stops: np.ndarray) -> Spans:
        """The latest events of each past."""
        store = self.pasts
        known = np.maximum(users, 0)
        start = store.user_offsets.take(known)
        if self.positive_only:
            start, end = (store.positive_offsets.take(known + i) for i in (0, 1))
            stops = first_not_below(store.positive_rows, start, end, stops)
        return Spans(users, stops, np.where(users < 0, 0, np.minimum(stops - start, self.length)))

    def rows_in(self, spans: Spans) -> tuple[np.ndarray, np.ndarray]:
        """The rows of `pasts`, padded on the left, and their mask."""
        back = np.arange(self.length, 0, -1)
        mask = back <= spans.length[:, None]
        return self.rows_at(spans.stop[:, None] - back, mask), mask

    def rows_at(self, places: np.ndarray, mask: np.ndarray) -> np.ndarray:
        places = places * mask
        if self.positive_only and mask.any():
            return self.pasts["positive_rows"].take(places).astype(np.intp)  # as `take` wants them
        return places


class ReadyMadeHistories(Histories):
    """Lists of items and perhaps categories. The token's other fields are unknown in them."""

    timed = False

    def __init__(self, store: EventStore, data: DataSettings, tokens: set[str]) -> None:
        super().__init__(store, data, tokens, context=0)
        self.listed = store.schema.ready_made
        self.columns = tuple(f"{field}_history" for field in self.listed)

    def of_events(self, remedy: str) -> EventHistories:
        raise UserError(f"This log has ready-made histories in place of events. {remedy}")

    def past_of(self, rows: np.ndarray, training: bool = False) -> Past:
        lists = {f: self.store[f"past_{f}"].reshape(-1, self.length)[rows] for f in self.listed}
        return self.past_in(lists)

    def lengths_of(self, rows: np.ndarray) -> np.ndarray:
        items = self.store["past_item"].reshape(-1, self.length)
        parts = np.array_split(rows, len(rows) * self.length // CHUNK_ROWS + 1)
        return np.concatenate([(items[own] != PADDING).sum(1) for own in parts])

    def past_in(self, lists: dict[str, np.ndarray]) -> Past:
        codes = {field: np.full_like(lists["item"], UNKNOWN) for field in self.fields} | lists
        codes = {f: x[..., None] if f in self.store.list_fields else x for f, x in codes.items()}
        zeros = np.zeros(lists["item"].shape, np.int64)
        return Past(codes, lists["item"] != PADDING, zeros, zeros)
