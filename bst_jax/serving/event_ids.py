"""Remembers the `event_id` of each observed event, so that one which is sent again adds nothing.

An id is kept as its *key*, which is a hash of 64 bits. The *known log* is the run's log plus the
events observed so far.
"""

import hashlib
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from bst_jax.data.store.coding import Texts
from bst_jax.data.store.events import EventStore
from bst_jax.serving.stored_arrays import GIVEN_ROW, ID_KEY, ID_ORDER, Arrays, events_at

EVENT_ID = "event_id"  # the column's name
# A known log that has observed any id has these two arrays.
_KEYS = "event_id_keys"  # in ascending order
_TIMES = "event_id_times"  # the time of each key's event, by which it expires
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


class _SortedIds(NamedTuple):
    """These are some keys in ascending order, and the time of each one's event."""

    keys: np.ndarray
    times: np.ndarray

    def contain(self, keys: np.ndarray) -> np.ndarray:
        return self.keys.searchsorted(keys, "right") > self.keys.searchsorted(keys, "left")

    def including(self, keys: np.ndarray, times: np.ndarray) -> "_SortedIds":
        all_keys = np.concatenate([self.keys, keys])
        order = all_keys.argsort(kind="stable")  # This kind is quick if most are sorted already.
        return _SortedIds(all_keys[order], np.concatenate([self.times, times])[order])


_NO_IDS = _SortedIds(np.zeros(0, np.uint64), np.zeros(0, np.int64))


@dataclass(frozen=True)
class EventIds:
    """`EventIds` are the ids in a store, and the recent ones that it does not hold yet."""

    stored: _SortedIds
    recent: _SortedIds = _NO_IDS

    @classmethod
    def in_store(cls, store: EventStore) -> Self:
        """Returns the ids that a known log's store holds."""
        if _KEYS not in store.arrays:
            return cls(_NO_IDS)
        return cls(_SortedIds(store.arrays[_KEYS], store.arrays[_TIMES]))

    def arrays(self) -> Arrays:
        """Returns all the ids, as the arrays that a store keeps."""
        ids = self.stored.including(*self.recent)
        return {_KEYS: ids.keys, _TIMES: ids.times} if len(ids.keys) else {}

    def admit(self, log: EventStore) -> tuple["EventIds", EventStore]:
        """Returns a copy that knows an observed log's ids too, and the log without any repeats."""
        keys = log.arrays.get(ID_KEY)
        if keys is None:
            return self, log
        is_known = self.stored.contain(keys) | self.recent.contain(keys)
        first_rows = _first_row_of_each_key(log, keys)
        is_first = first_rows == np.arange(len(keys))
        is_kept = is_first | (keys == 0)
        if log.schema.conventions.item_separator:  # The items of one row share its id.
            is_kept |= (log.users == log.users[first_rows]) & (log.times == log.times[first_rows])
        is_kept &= ~is_known

        is_new = is_first & is_kept & (keys != 0)
        ids = EventIds(self.stored, self.recent.including(keys[is_new], log.times[is_new]))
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
