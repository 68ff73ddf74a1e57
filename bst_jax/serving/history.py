"""The events that histories come from: the run's own, or another log coded like them."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from bst_jax.data.batches.batcher import Batcher, Spans
from bst_jax.data.derived.interface import Past, Targets
from bst_jax.data.store.coding import TextIndex, Texts
from bst_jax.evaluation.top import MOMENT
from bst_jax.serving.input_warnings import InputWarnings


@dataclass(frozen=True)
class HistorySource:
    """A log in the run's codes, in which any user's events before a time can be looked up."""

    batcher: Batcher
    users: TextIndex | None  # None: there are no events
    items: TextIndex

    def past(self, users: np.ndarray, times: np.ndarray) -> Past:
        return self.batcher.past_in(self.spans(users, times), times)

    def spans(self, users: np.ndarray, times: np.ndarray) -> Spans:
        return self.batcher.spans_until(users, self.batcher.stops_before(users, times))

    def related(self, targets: Targets, users: np.ndarray, item_ids: Texts) -> Targets:
        """`users` has one for each target, or one for all."""
        stops = self.batcher.stops_before(users, targets.times[: len(users)])
        users, stops = (np.broadcast_to(x, len(item_ids)) for x in (users, stops))
        return self.batcher.related_to(targets, users, self.items.places(item_ids), stops)

    def find(self, user_ids: Texts, warnings: InputWarnings) -> np.ndarray:
        """Each user's number in this log, or −1."""
        places = self.places(user_ids)
        if self.users and any(user != "" for user in user_ids):  # A request may name no user.
            warnings.count("user", user_ids, places < 0, self.users)
        return places

    def moments(self, users: np.ndarray, default: int) -> np.ndarray:
        """The moment after each user's last event, or after `default` for a user without one."""
        store = self.batcher.store
        last = store["time"].take(store["all_offsets"].take(users + 1) - 1)
        return np.where(users < 0, default, last) + MOMENT

    def events(self, user_id: str | None, time: int) -> tuple[pa.ChunkedArray, np.ndarray]:
        """The items and times of one history, oldest first."""
        places, store = self.places([user_id]), self.batcher.store
        rows, mask = self.batcher.rows_in(self.spans(places, np.array([time])))
        rows = rows[mask][-self.batcher.max_history :]
        return store.own_ids("item", rows), store["time"][rows]

    def places(self, user_ids: Texts) -> np.ndarray:
        return self.users.places(user_ids) if self.users else np.full(len(user_ids), -1)
