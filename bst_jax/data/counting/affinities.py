"""What counting knows of a user and an item: the inputs of the next-item model's second stage."""

from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse

from bst_jax.core.batch import AFFINITIES, FIRST_CODE, PADDING, UNKNOWN
from bst_jax.data.counting.known_baskets import KnownBaskets
from bst_jax.data.counting.latest import Latest, latest_of
from bst_jax.data.counting.neighbours import MEASURES, Neighbours, neighbours_of
from bst_jax.data.counting.surges import surges_of
from bst_jax.data.derived.interface import Located, Pairs
from bst_jax.data.draws import ranges
from bst_jax.data.store.events import EventStore

DECAYS = np.array([0.0, 0.6, 0.9, 1.0], np.float32)  # of an event's weight, with each later basket
HALF_LIVES = (1 / 256, 1 / 32, 1 / 8)  # of recent popularity, as shares of the log's period
# The columns of `Counts.describe`, by group.
GROUPS = {
    **dict.fromkeys((*MEASURES, "own"), len(DECAYS)),
    "item": 2 + len(HALF_LIVES),
    "user": 3,
}
WIDTH = sum(GROUPS.values())
PASTS_AT_ONCE = 256
OFTEN_REPEATED = 0.1  # An item is, if more than this share of its events are repeats.


class Pasts(NamedTuple):
    """`Latest` in item codes, with each event's weight under each decay."""

    owners: np.ndarray
    items: np.ndarray  # numbers, which also tell apart the items that have no code
    codes: np.ndarray
    weights: np.ndarray  # A past's sum to 1.
    sizes: np.ndarray  # [pasts, 3]: of events, of baskets and of the latest basket

    @classmethod
    def of(cls, latest: Latest, item_codes: np.ndarray, count: int) -> Self:
        owners, weights = latest.owners, DECAYS ** latest.ages[:, None].astype(np.float32)
        totals = np.stack([np.bincount(owners, own, count) for own in weights.T], 1)
        baskets = np.zeros(count)
        np.maximum.at(baskets, owners, latest.ages + 1)
        sizes = np.stack([totals[:, -1], baskets, totals[:, 0]], 1)
        weights = (weights / totals[owners]).astype(np.float32)
        return cls(owners, latest.items, item_codes.take(latest.items), weights, sizes)

    def shares(self, owners: np.ndarray, items: np.ndarray) -> np.ndarray:
        """[pairs, DECAYS]: each item's part of its owner's past. The item −1 has none."""
        had = (self.owners.astype(np.int64) << 32) + self.items
        had, groups = np.unique(np.r_[had, np.iinfo(np.int64).max], return_inverse=True)
        wanted = (owners.astype(np.int64) << 32) + items
        places = had.searchsorted(wanted)
        places[(had[places] != wanted) | (items < 0)] = len(had) - 1
        return _sums(groups[:-1], self.weights, len(had)).take(places, 0)


class Counts(NamedTuple):
    """By item code. An item that training never saw has none.

    In a user's own past it has the row PADDING, which describes a typical newcomer. The rank model
    is fitted on pasts of counted items, and would not know what to make of zeros.
    """

    neighbours: Neighbours
    items: np.ndarray  # its share of the events, how often its users repeat it, its recent shares
    surges: np.ndarray  # see `surges_of`

    @classmethod
    def of(cls, known: KnownBaskets, table_rows: int, by_clock: bool) -> Self:
        """Without `by_clock`, the times of different users are never compared."""
        counts = known.counts()
        ages = known.period.ages(known.times)
        recent = [known.counts(by_clock * 0.5 ** (ages / life)) for life in HALF_LIVES]
        shares = [own * table_rows / max(own.sum(), 1) for own in (counts, *recent)]
        repeats = (counts - known.had.sum(0)) / (counts + 2)
        items, coded = np.zeros((table_rows, GROUPS["item"]), np.float32), known.codes >= FIRST_CODE
        rows = np.stack([shares[0], repeats, *shares[1:]], 1)
        new = (counts > 0) & ~coded
        items[PADDING] = rows[new if new.any() else counts == counts[counts > 0].min()].mean(0)
        items[known.codes[coded]] = rows[coded]
        surges = np.zeros(table_rows, np.float32)
        if by_clock:
            surges[known.codes[coded]] = surges_of(known, HALF_LIVES)[coded]
        return cls(neighbours_of(known, table_rows), items, surges)

    @property
    def by_clock(self) -> bool:
        return bool(self.items[:, -1].any())

    def floors(self, codes: np.ndarray, is_repeat: np.ndarray) -> np.ndarray:
        """Returns the least logit of each pair of a user and an item: the log of the item's surge.

        It is −∞ without a surge, and where the user has had an item that is seldom repeated.
        """
        surges = self.surges[codes]
        often_repeated = self.items[codes, 1] > OFTEN_REPEATED
        has_floor = (surges > 0) & (often_repeated | ~is_repeat)
        return np.log(surges, where=has_floor, out=np.full_like(surges, -np.inf))

    def describe(
        self, pasts: Pasts, owners: np.ndarray, items: np.ndarray, codes: np.ndarray
    ) -> np.ndarray:
        """[pairs, F] for pairs of a past and an item, which is numbered as the pasts' are.

        Each of the MEASURES is a weighted mean over the past's events, for each of the DECAYS.
        """
        distinct, columns = np.unique(codes, return_inverse=True)
        column_of = np.zeros(len(self.items), np.int32)  # 0 is that of any other item
        column_of[distinct] = np.where(distinct == UNKNOWN, 0, 1 + np.arange(len(distinct)))
        width = len(distinct) + 1
        keys, pair_of = owners * width + 1 + columns, np.zeros(len(pasts.sizes) * width, np.int32)
        pair_of[keys] = 1 + np.arange(len(keys))  # Of equal pairs, one stands for all.

        starts, others, values = self.neighbours
        events, entries = ranges(starts[pasts.codes], starts[pasts.codes + 1])
        pairs = pair_of.take(
            (pasts.owners * width).take(events) + column_of.take(others.take(entries))
        )
        (found,) = pairs.nonzero()
        weights, values = pasts.weights.take(events[found], 0), values.take(entries[found], 0)
        near = _sums(pairs[found], values[:, :, None] * weights[:, None], len(keys) + 1)
        own = pasts.shares(owners, items)
        of_items = self.items[np.where((codes == UNKNOWN) & (own[:, -1] > 0), PADDING, codes)]
        parts = [near.take(pair_of[keys], 0), own, of_items, pasts.sizes[owners]]
        return np.hstack(parts, dtype=np.float32)


class Affinities:
    """The `PairFeature` of `Counts.describe`. Its numbers are fractions."""

    field = AFFINITIES

    def __init__(self, counts: Counts, in_file_order: bool) -> None:
        self._counts, self._in_file_order = counts, in_file_order

    def values(self, pairs: Pairs) -> np.ndarray:
        store, items, codes = pairs.own.store, pairs.own.items, codes_of(pairs.everyone)
        keys = 2 * pairs.users.astype(np.int64) * len(store.users) + pairs.stops
        _, first, owners = np.unique(keys, return_index=True, return_inverse=True)
        order, values = np.argsort(owners), np.empty((len(codes), WIDTH), np.float32)
        starts = np.arange(0, len(first), PASTS_AT_ONCE)
        parts = np.split(order, owners[order].searchsorted(starts[1:]))
        for start, own in zip(starts, parts, strict=False):
            rows = first[start : start + PASTS_AT_ONCE]
            latest = latest_of(store, pairs.users[rows], pairs.stops[rows], self._in_file_order)
            pasts = Pasts.of(latest, store.item_codes, len(rows))
            values[own] = self._counts.describe(pasts, owners[own] - start, items[own], codes[own])
        return values

    def describe(self, everyone: EventStore) -> dict[str, Any]:
        return {"kind": self.field}


def codes_of(located: Located) -> np.ndarray:
    return np.where(located.items < 0, UNKNOWN, located.store.item_codes.take(located.items))


def _sums(groups: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
    """The sum of each group's rows, flattened."""
    places = np.arange(len(groups) + 1)
    members = sparse.csc_array(
        (np.ones(len(groups), np.float32), groups, places), (count, len(groups))
    )
    return members @ values.reshape(len(groups), np.prod(values.shape[1:]))
