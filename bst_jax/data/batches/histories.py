"""These classes find each example's history: the sequence of events that the encoder reads.

`EventHistories` take it from the user's earlier events in the log. `ReadyMadeHistories` are for
logs in which each row brings its history as a list of items.

Two terms come from `data/store/known_order.py`. A user's *past* is all of their events, in the
order in which they became known. An example may see that past up to its *stop*, which is the first
row that it must not know. Its history is the latest few events before the stop, as a `Past` of
arrays.

The *store* is the prepared log, sorted by user and time. A *field* is one input of the model, such
as the item. *Behaviour* is events, such as views, that only enter histories and are never scored. A
history's *context* is older events that are read beyond `data.max_history`, and has nothing to do
with context features.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from bst_jax.core.batch import IDENTITY, PADDING, UNKNOWN
from bst_jax.core.chunks import CHUNK_ROWS, row_chunks
from bst_jax.core.errors import UserError
from bst_jax.data.derived.interface import Past
from bst_jax.data.draws import first_not_below
from bst_jax.data.store.events import EventStore
from bst_jax.data.store.known_order import in_known_order
from bst_jax.settings import DataSettings

# Most histories of a real log are much shorter than the longest. Those with up to this many events
# are scored without the rest of their padding.
SHORT_HISTORY = 64


def short_length(length: int) -> int:
    """Returns the length to which the short ones of some padded histories are cut for scoring.

    A cut that saves less than a third is not worth compiling the model again.
    """
    return SHORT_HISTORY if 2 * length >= 3 * SHORT_HISTORY else length


class Histories(ABC):
    """`Histories` return the history of any row of a store.

    Args:
        store: The log.
        data: The settings, of which `max_history` is the number of events that a target attends to.
        tokens: The fields that describe an event of a history.
        context: The number of older events to include beyond `max_history`. The timeline model
            reads them, since its encoding of an event depends on the events before it.

    Attributes:
        pasts: The store's events in the order in which they became known. Stops and the rows of a
            history point into it. Unless events are delayed, it is the store itself.
        length: The number of events in a padded history.
        in_file_order: Whether an event sees those of its timestamp that precede it in the file.
        fields: The `tokens`, in the store's order.
    """

    timed = True  # whether the events have times
    positive_only = False  # whether only positive events and behaviour enter a history
    columns: tuple[
        str, ...
    ] = ()  # the `data.columns` keys of the columns that hold a row's history

    def __init__(
        self, store: EventStore, data: DataSettings, tokens: set[str], context: int
    ) -> None:
        self.store = store
        self.data = data
        self.context = context
        self.pasts = in_known_order(store)
        self.length = data.max_history + context
        # The rows of a request (one displayed list) never see each other, even in file order.
        self.in_file_order = data.same_time == "file_order" and not store.schema.has_requests
        self.fields = [field for field in (*store.schema.fields, IDENTITY) if field in tokens]

    @abstractmethod
    def history_for_rows(self, rows: np.ndarray, training: bool = False) -> Past:
        """Returns the history of each of these rows of the store, padded on the left."""

    @abstractmethod
    def history_lengths(self, rows: np.ndarray) -> np.ndarray:
        """Returns the number of events in each row's history, without the context."""

    @abstractmethod
    def require_events(self, remedy: str) -> "EventHistories":
        """Returns these histories if they consist of events, and otherwise raises a `UserError`.

        Args:
            remedy: The sentence with which that error's message ends.
        """

    def history_without_context(self, rows: np.ndarray) -> Past:
        """Returns these rows' histories without the context."""
        return self.history_for_rows(rows).latest(self.data.max_history)

    def history_stops(self, rows: np.ndarray) -> np.ndarray:
        """Returns each row's stop: the first row of `pasts` that its history must not include."""
        store = self.store
        if self.pasts is not store:
            # Events are delayed here, so no row sees another of its timestamp, even in file order.
            return self.pasts.stops_before(store.users.take(rows), store.times.take(rows))
        stops = rows.astype(np.int64)
        if not self.in_file_order:
            # Only a row with the timestamp of the row before it needs a search.
            times = store.times.take(rows)
            tied = np.flatnonzero(store.times.take(rows - 1) == times)
            stops[tied] = store.stops_before(store.users.take(rows[tied]), times[tied])
        return stops


def build_histories(
    store: EventStore, data: DataSettings, context: int = 0, further_tokens: Iterable[str] = ()
) -> Histories:
    """Returns the kind of histories that a log has, with the fields that describe their events.

    Args:
        store: The log.
        data: The settings.
        context: See `Histories`.
        further_tokens: Fields that the model needs for each event, beyond the usual ones.
    """
    tokens = {"item", "action", *further_tokens}
    tokens |= {feature.field for feature in store.features if feature.in_token}
    if store.schema.ready_made:
        return ReadyMadeHistories(store, data, tokens - {"action", IDENTITY})
    if data.history == "auto" and store.schema.shows_lists:
        # A click also keeps its circumstances, such as where or at what price the item was shown.
        for feature in store.features:
            if feature.scope != "user" and not feature.holds_lists:
                tokens.add(feature.field)
    if _wants_only_positives(store, data) and not store.schema.behaviour_events:
        tokens.remove("action")
    return EventHistories(store, data, tokens, context)


def _wants_only_positives(store: EventStore, data: DataSettings) -> bool:
    """Returns whether `data.history` keeps the negative examples out of the histories.

    That is the default in a log of requests, where the unclicked rows would drown the clicks.
    """
    return data.history == "positive" or (data.history == "auto" and store.schema.shows_lists)


class Spans(NamedTuple):
    """`Spans` locate histories without reading them: each covers `length` events before `stop`.

    They index the sequence of all the events that may enter a history. That is all the rows of
    `Histories.pasts`, or its `positive_rows` if the histories are `positive_only`.
    """

    users: np.ndarray  # −1 stands for a user whom the log lacks, and whose history is empty
    stop: np.ndarray
    length: np.ndarray

    def select(self, indices: np.ndarray) -> "Spans":
        """Returns the spans at these indices."""
        return Spans(self.users[indices], self.stop[indices], self.length[indices])


class EventHistories(Histories):
    """In these histories, a row sees the latest earlier events of its user.

    A history is found in three steps: from rows to `Spans`, from spans to the rows of their events,
    and from those rows to codes. Windows and serving enter at the later steps.
    """

    def __init__(
        self, store: EventStore, data: DataSettings, tokens: set[str], context: int
    ) -> None:
        super().__init__(store, data, tokens, context)
        self.positive_only = store.labelled and _wants_only_positives(store, data)

    def require_events(self, remedy: str) -> "EventHistories":
        """Returns these histories, which do consist of events."""
        return self

    def for_store(self, store: EventStore) -> "EventHistories":
        """Returns the same kind of histories for another log that uses this one's codes."""
        return EventHistories(store, self.data, set(self.fields), self.context)

    def history_for_rows(self, rows: np.ndarray, training: bool = False) -> Past:
        """Returns the history of each of these rows of the store, padded on the left."""
        return self.read_spans(self.spans_for_rows(rows), self.store.times.take(rows), training)

    def history_lengths(self, rows: np.ndarray) -> np.ndarray:
        """Returns the number of events in each row's history, without the context."""
        return np.minimum(self.spans_for_rows(rows).length, self.data.max_history)

    def spans_for_rows(self, rows: np.ndarray) -> Spans:
        """Locates the history of each of these rows of the store."""
        return self.spans_until(self.store.users.take(rows), self.history_stops(rows))

    def spans_until(self, users: np.ndarray, stops: np.ndarray) -> Spans:
        """Locates each user's latest events before a stop, which is a row of `pasts`."""
        pasts = self.pasts
        valid_users = np.maximum(users, 0)
        if self.positive_only:
            starts = pasts.positive_offsets.take(valid_users)
            ends = pasts.positive_offsets.take(valid_users + 1)
            stops = first_not_below(pasts.positive_rows, starts, ends, stops)
        else:
            starts = pasts.user_offsets.take(valid_users)
        lengths = np.minimum(stops - starts, self.length)
        return Spans(users, stops, np.where(users < 0, 0, lengths))

    def rows_in(self, spans: Spans) -> tuple[np.ndarray, np.ndarray]:
        """Returns the spans' rows of `pasts` as [B, length], padded on the left, and their mask."""
        events_back = np.arange(self.length, 0, -1)
        mask = events_back <= spans.length[:, None]
        return self.rows_at(spans.stop[:, None] - events_back, mask), mask

    def rows_at(self, indices: np.ndarray, mask: np.ndarray) -> np.ndarray:
        """Turns indices of the kind that `Spans` hold into rows of `pasts`.

        Where the mask is False, the result is some valid row.
        """
        indices = indices * mask
        if self.positive_only and mask.any():
            # Each later `take` would otherwise convert these rows to its own index type.
            return self.pasts.positive_rows.take(indices).astype(np.intp)
        return indices

    def read_spans(self, spans: Spans, times: np.ndarray, training: bool = False) -> Past:
        """Reads the histories at these spans, for targets at these times."""
        rows, mask = self.rows_in(spans)
        return self.read_events(rows, mask, times[:, None], training)

    def read_events(
        self, rows: np.ndarray, mask: np.ndarray, target_times: np.ndarray, training: bool
    ) -> Past:
        """Reads the codes and times of these rows of `pasts`, with their gaps to `target_times`."""
        codes = {field: self.pasts.codes(field, rows, training) for field in self.fields}
        times = self.pasts.times.take(rows)
        gaps = target_times - times
        gaps *= mask
        times *= mask
        return Past(codes, mask, gaps, times)


class ReadyMadeHistories(Histories):
    """These histories came with their rows, as lists of items and perhaps of categories.

    Their events have no times, and the other fields of an event are unknown.

    Attributes:
        listed_fields: The fields for which the log has such lists.
    """

    timed = False

    def __init__(self, store: EventStore, data: DataSettings, tokens: set[str]) -> None:
        super().__init__(store, data, tokens, context=0)
        self.listed_fields = store.schema.ready_made
        self.columns = tuple(f"{field}_history" for field in self.listed_fields)

    def require_events(self, remedy: str) -> EventHistories:
        """Raises a `UserError` that ends with the remedy."""
        raise UserError(f"This log has ready-made histories in place of events. {remedy}")

    def history_for_rows(self, rows: np.ndarray, training: bool = False) -> Past:
        """Returns the history of each of these rows of the store, padded on the left."""
        lists = {
            field: self.store.ready_made_histories(field, self.length)[rows]
            for field in self.listed_fields
        }
        return self.history_from_lists(lists)

    def history_lengths(self, rows: np.ndarray) -> np.ndarray:
        """Returns the number of items in each row's list."""
        items = self.store.ready_made_histories("item", self.length)
        lengths = np.zeros(len(rows), np.int64)
        for chunk in row_chunks(len(rows), max(CHUNK_ROWS // self.length, 1)):
            lengths[chunk] = (items[rows[chunk]] != PADDING).sum(1)
        return lengths

    def history_from_lists(self, lists: dict[str, np.ndarray]) -> Past:
        """Makes histories of coded lists, which are [B, length] for each of `listed_fields`."""
        items = lists["item"]
        codes = {field: np.full_like(items, UNKNOWN) for field in self.fields} | lists
        for field in self.store.list_fields.intersection(codes):
            codes[field] = codes[field][..., None]  # Each event has a list of one value.
        no_times = np.zeros(items.shape, np.int64)
        return Past(codes, mask=items != PADDING, gaps=no_times, times=no_times)
