"""Remembers the `event_id` of each observed event, so that one which is sent again adds nothing.

An id is kept as its *key*, which is a hash of 64 bits. The *known log* is the run's log plus the
events observed so far.
"""

import hashlib
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bst_jax.data.store.coding import Texts
from bst_jax.data.store.events import EventStore
from bst_jax.serving.stored_arrays import GIVEN_ROW, ID_KEY, ID_ORDER, Arrays, events_at

EVENT_ID = "event_id"  # the column's name
# A known log that has observed any id has these two arrays.
_KEYS = "event_id_keys"  # in ascending order
_TIMES = "event_id_times"  # the time of each key's event, by which it expires
_NO_KEYS = np.zeros(0, np.uint64)
_NO_TIMES = np.zeros(0, np.int64)
_ORDER_MODULUS = 2**62 - 57  # a prime


def id_arrays(ids: Texts) -> Arrays:
    """Returns the arrays ID_KEY and ID_ORDER for some events. Both are 0 without an id."""
    encoded = [text.encode() if text else b"" for text in ids]
    keys = [text and hashlib.blake2b(text, digest_size=8).digest() for text in encoded]
    # Read as one number, an id rises with its last characters. So among ids of one length, those
    # that count up keep their order.
    orders = [int.from_bytes(text) % _ORDER_MODULUS for text in encoded]
    return {
        ID_KEY: np.array([int.from_bytes(key) for key in keys], np.uint64),
        ID_ORDER: np.array(orders, np.int64),
    }


@dataclass(frozen=True)
class EventIds:
    """`EventIds` are the keys in a store, and the recent ones that are not sorted into it yet."""

    keys: np.ndarray
    times: np.ndarray
    recent_keys: np.ndarray
    recent_times: np.ndarray

    @classmethod
    def in_store(cls, store: EventStore) -> Self:
        """Returns the ids that a known log's store holds."""
        keys = store.arrays.get(_KEYS, _NO_KEYS)
        return cls(keys, store.arrays.get(_TIMES, _NO_TIMES), _NO_KEYS, _NO_TIMES)

    def arrays(self) -> Arrays:
        """Returns all the ids, as the arrays that a store keeps."""
        if not len(self.keys) + len(self.recent_keys):
            return {}
        order = np.argsort(self.recent_keys)
        places = self.keys.searchsorted(self.recent_keys[order])
        return {
            _KEYS: np.insert(self.keys, places, self.recent_keys[order]),
            _TIMES: np.insert(self.times, places, self.recent_times[order]),
        }

    def admit(self, log: EventStore) -> tuple[Self, EventStore]:
        """Returns a copy that knows an observed log's ids too, and the log without any repeats."""
        keys = log.arrays.get(ID_KEY)
        if keys is None:
            return self, log
        is_known = self.keys.searchsorted(keys, "right") > self.keys.searchsorted(keys, "left")
        is_known |= np.isin(keys, self.recent_keys)
        first_rows = _first_row_of_each_key(log, keys)
        is_first = first_rows == np.arange(len(keys))
        is_kept = is_first | (keys == 0)
        if log.schema.conventions.item_separator:  # The items of one row share its id.
            is_kept |= (log.users == log.users[first_rows]) & (log.times == log.times[first_rows])
        is_kept &= ~is_known

        is_new = is_first & is_kept & (keys != 0)
        ids = replace(
            self,
            recent_keys=np.concatenate([self.recent_keys, keys[is_new]]),
            recent_times=np.concatenate([self.recent_times, log.times[is_new]]),
        )
        if is_kept.all():
            return ids, log
        return ids, log.replacing(arrays=log.arrays | events_at(log, np.flatnonzero(is_kept)))


def ids_since(store: EventStore, time: int) -> Arrays:
    """Returns a store's arrays of ids, without those of the events before a time."""
    if _KEYS not in store.arrays:
        return {}
    is_kept = store.arrays[_TIMES] >= time
    return {name: store.arrays[name][is_kept] for name in (_KEYS, _TIMES)}


def _first_row_of_each_key(log: EventStore, keys: np.ndarray) -> np.ndarray:
    """Returns for each row the one with its key that came first in the given table."""
    order = np.lexsort((log.arrays[GIVEN_ROW], keys))
    return order[keys[order].searchsorted(keys)]
