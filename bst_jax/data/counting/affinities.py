"""Affinities are the count features of a (user, item) pair that the second stage reads.

The *second stage* is a small model that re-ranks the next-item network's best candidates. The
affinities say how close the item is to the items in the user's history, how much of that history is
the item itself, how popular the item is, and how long the history is. `AffinityColumns` lists them.

A history is weighted in several ways at once. Under a *decay* d, an event that lies n baskets
before the user's latest basket has the weight dⁿ.

A *basket* is one user's positive events at one timestamp. An item's *number* is its index among all
the log's items, and its *code* is its row in the embedding table. A *surge* is a recent rise in an
item's popularity that chance cannot explain.
"""

from enum import IntEnum
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import scipy

from bst_jax.core.batch import AFFINITIES, FIRST_CODE, PADDING, UNKNOWN, Array
from bst_jax.core.chunks import row_chunks
from bst_jax.data.counting.best_sellers import best_seller_shares
from bst_jax.data.counting.known_baskets import KnownBaskets
from bst_jax.data.counting.latest import MAX_EVENTS_PER_HISTORY, LatestEvents, latest_events
from bst_jax.data.counting.neighbours import MEASURES, Neighbours, find_neighbours
from bst_jax.data.counting.surges import estimate_surges
from bst_jax.data.derived.interface import Pairs, StoreItems
from bst_jax.data.draws import ranges
from bst_jax.data.store.events import EventStore

DECAYS = np.array([0.0, 0.6, 0.9, 1.0], np.float32)
LATEST_BASKET_ONLY = 0  # the index of the decay 0
NO_DECAY = len(DECAYS) - 1  # the index of the decay 1

HALF_LIVES = (1 / 256, 1 / 32, 1 / 8)  # of recent popularity, as shares of the log's period
HISTORIES_PER_CHUNK = 256
OFTEN_REPEATED = 0.1  # An item is often repeated if a larger share of its events are repeats.

# A client of the JAX export computes the affinities from these files.
NEIGHBOURS_FILE = "item_neighbours.parquet"
ITEM_STATS_FILE = "item_stats.parquet"


class ItemStat(IntEnum):
    """These are the columns of `Counts.items`.

    A popularity is the item's share of the events, times the number of rows of the item table. So
    it is about 1 for an average item.
    """

    POPULARITY = 0
    REPEAT_RATE = 1  # the smoothed share of its events whose user had it before
    SHORT_TERM_POPULARITY = 2  # In these three, old events fade with each of the HALF_LIVES.
    MEDIUM_TERM_POPULARITY = 3
    LONG_TERM_POPULARITY = 4


class HistorySize(IntEnum):
    """These are the columns of `WeightedHistories.sizes`."""

    EVENTS = 0
    BASKETS = 1
    EVENTS_IN_LATEST_BASKET = 2


class AffinityColumns(NamedTuple):
    """These are the groups of columns of the affinities, in the order of the array."""

    # [pairs, MEASURES * DECAYS]: the weighted mean closeness from the history's items to the item
    closeness: Array
    history_shares: Array  # [pairs, DECAYS]: the item's own share of the weighted history
    item_stats: Array  # [pairs, ItemStat]
    history_sizes: Array  # [pairs, HistorySize]


AFFINITY_WIDTH = len(MEASURES) * len(DECAYS) + len(DECAYS) + len(ItemStat) + len(HistorySize)


def decay_weights(ages: np.ndarray) -> np.ndarray:
    """Returns the weights of events with these ages in baskets, as [events, DECAYS]."""
    return DECAYS ** ages[:, None].astype(np.float32)


class WeightedHistories(NamedTuple):
    """These are the events of several histories in flat arrays, with a weight for each decay."""

    history_ids: np.ndarray  # [events]: the history that each event belongs to
    items: np.ndarray  # [events]: numbers, which also tell apart the items that have no code
    codes: np.ndarray  # [events]: the items' codes
    weights: np.ndarray  # [events, DECAYS]; they sum to 1 over each history
    sizes: np.ndarray  # [histories, HistorySize]

    @classmethod
    def from_latest(cls, latest: LatestEvents, item_codes: np.ndarray, history_count: int) -> Self:
        """Weights these events. `item_codes` maps an item's number in their store to its code."""
        history_ids = latest.history_ids
        weights = decay_weights(latest.ages)
        totals = np.stack(
            [np.bincount(history_ids, column, minlength=history_count) for column in weights.T], 1
        )
        normalised_weights = (weights / totals[history_ids]).astype(np.float32)

        sizes = np.zeros((history_count, len(HistorySize)))
        sizes[:, HistorySize.EVENTS] = totals[:, NO_DECAY]
        np.maximum.at(sizes[:, HistorySize.BASKETS], history_ids, latest.ages + 1)
        sizes[:, HistorySize.EVENTS_IN_LATEST_BASKET] = totals[:, LATEST_BASKET_ONLY]
        codes = item_codes.take(latest.items)
        return cls(history_ids, latest.items, codes, normalised_weights, sizes)

    def shares(self, history_ids: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Returns each item's share of a history's weight, as [pairs, DECAYS]. −1 has no share."""
        # An extra last key has the weight 0. An item that is not in its history looks that one up.
        event_keys = np.r_[_pair_keys(self.history_ids, self.items), np.iinfo(np.int64).max]
        keys, key_by_event = np.unique(event_keys, return_inverse=True)
        weight_by_key = _segment_sums(key_by_event[:-1], self.weights, len(keys))

        wanted_keys = _pair_keys(history_ids, items)
        indices = keys.searchsorted(wanted_keys)
        is_absent = (keys[indices] != wanted_keys) | (items < 0)
        indices[is_absent] = len(keys) - 1
        return weight_by_key.take(indices, 0)


class Overrides(NamedTuple):
    """These overrule the second stage's MLPs for surging items and for users without events.

    Validation has too few such cases to fit on. Each array has an entry for each (user, item) pair.
    """

    floors: Array  # the minimum of the corrected logit; see `Counts.floors`
    best_seller_shares: Array  # the item's share if the user has no positive event, and else 0


class Counts(NamedTuple):
    """`Counts` hold all that is counted about the items, indexed by their codes.

    An item that training never saw has no code, and so no counts. If it is in the user's own
    history, it gets the row PADDING of `items`, which describes a typical new item. The second
    stage is fitted on histories of counted items, and would not know what to make of zeros there.
    """

    neighbours: Neighbours
    items: np.ndarray  # [table rows, ItemStat]
    surges: np.ndarray  # [table rows]; see `estimate_surges`
    best_sellers: np.ndarray  # [table rows]; see `best_seller_shares`

    @classmethod
    def from_baskets(cls, known: KnownBaskets, table_rows: int, by_clock: bool) -> Self:
        """Counts these baskets.

        Args:
            known: The baskets to count.
            table_rows: The number of rows of the items' embedding table, without the spare ones.
            by_clock: Whether the times of different users may be compared. If not, the recent
                popularities and the surges are 0.
        """
        has_code = known.codes >= FIRST_CODE
        codes = known.codes[has_code]
        counts = known.counts()
        stats = _item_stats(known, counts, table_rows, by_clock)
        stats_by_code = np.zeros((table_rows, len(ItemStat)), np.float32)
        stats_by_code[codes] = stats[has_code]

        is_new = (counts > 0) & ~has_code
        if not is_new.any():  # The rarest items stand in for new ones.
            is_new = counts == counts[counts > 0].min()
        stats_by_code[PADDING] = stats[is_new].mean(0)

        surges = np.zeros(table_rows, np.float32)
        if by_clock:
            surges[codes] = estimate_surges(known, HALF_LIVES)[has_code]

        best_sellers = best_seller_shares(known, table_rows, by_clock)
        return cls(find_neighbours(known, table_rows), stats_by_code, surges, best_sellers)

    def padded(self, table_rows: int) -> "Counts":
        """Returns the counts for a larger table, whose further codes count as the unknown item."""
        codes = np.arange(table_rows)
        codes[len(self.items) :] = UNKNOWN
        starts = np.pad(self.neighbours.starts, (0, table_rows - len(self.items)), mode="edge")
        neighbours = self.neighbours._replace(starts=starts)
        return Counts(neighbours, self.items[codes], self.surges[codes], self.best_sellers[codes])

    @property
    def by_clock(self) -> bool:
        """This tells whether the counts were made with recent popularities."""
        return bool(self.items[:, ItemStat.LONG_TERM_POPULARITY].any())

    def overrides(self, codes: Array, is_repeat: Array, affinities: Array) -> Overrides:
        """Returns the `Overrides` of some (user, item) pairs, given their items' codes."""
        xp = codes.__array_namespace__()  # This is NumPy, or JAX when an export traces the method.
        history_sizes = affinities[:, -len(HistorySize) :]
        has_no_events = history_sizes[:, HistorySize.EVENTS] == 0
        shares = xp.where(has_no_events, xp.asarray(self.best_sellers)[codes], 0)
        return Overrides(self.floors(codes, is_repeat), shares)

    def floors(self, codes: Array, is_repeat: Array) -> Array:
        """Returns the minimum logit of each (user, item) pair: the log of the item's surge.

        It is −∞ without a surge, and where the user has had an item that is seldom repeated.
        """
        xp = codes.__array_namespace__()
        surges = xp.asarray(self.surges)[codes]
        repeat_rates = xp.asarray(self.items[:, ItemStat.REPEAT_RATE])[codes]
        has_floor = (surges > 0) & ((repeat_rates > OFTEN_REPEATED) | ~is_repeat)
        with np.errstate(divide="ignore"):  # The logarithm of 0 is the −∞ that is wanted.
            return xp.log(xp.where(has_floor, surges, 0))

    def describe(
        self,
        histories: WeightedHistories,
        history_ids: np.ndarray,
        items: np.ndarray,
        codes: np.ndarray,
    ) -> np.ndarray:
        """Returns the affinities of some (history, item) pairs, as [pairs, AFFINITY_WIDTH].

        Args:
            histories: The users' histories.
            history_ids: The history of each pair.
            items: The item of each pair, numbered in the same way as `histories.items`.
            codes: The code of each pair's item.
        """
        history_shares = histories.shares(history_ids, items)
        is_new_item_in_history = (codes == UNKNOWN) & (history_shares[:, NO_DECAY] > 0)
        columns = AffinityColumns(
            closeness=self._closeness(histories, history_ids, codes),
            history_shares=history_shares,
            item_stats=self.items[np.where(is_new_item_in_history, PADDING, codes)],
            history_sizes=histories.sizes[history_ids],
        )
        return np.hstack(columns, dtype=np.float32)

    def _closeness(
        self, histories: WeightedHistories, history_ids: np.ndarray, codes: np.ndarray
    ) -> np.ndarray:
        """Returns each measure's weighted mean from a history's items to the pair's item.

        It walks over the neighbours of every event, and adds each to the pair that asks for it.
        """
        # A flat table of [histories, requested items] gives the pair that asks for a neighbour. Its
        # column 0 stands for any item that no pair asks for, and the pair number 0 for no pair.
        requested_codes, requested_index = np.unique(codes, return_inverse=True)
        table_width = 1 + len(requested_codes)
        column_by_code = np.zeros(len(self.items), np.int32)
        column_by_code[requested_codes] = np.arange(1, table_width)
        column_by_code[UNKNOWN] = 0
        pair_cells = history_ids * table_width + 1 + requested_index
        pair_by_cell = np.zeros(len(histories.sizes) * table_width, np.int32)
        pair_by_cell[pair_cells] = 1 + np.arange(len(codes))  # Equal pairs share one number.

        neighbours = self.neighbours
        starts = neighbours.starts[histories.codes]
        stops = neighbours.starts[histories.codes + 1]
        events, entries = ranges(starts, stops)
        entry_cells = (histories.history_ids * table_width).take(events)
        entry_cells += column_by_code.take(neighbours.codes.take(entries))
        entry_pairs = pair_by_cell.take(entry_cells)

        hits = np.flatnonzero(entry_pairs)
        measures = neighbours.values.take(entries[hits], 0)
        weights = histories.weights.take(events[hits], 0)
        terms = measures[:, :, None] * weights[:, None, :]  # [hits, MEASURES, DECAYS]
        sums = _segment_sums(entry_pairs[hits], terms, 1 + len(codes))
        return sums.take(pair_by_cell[pair_cells], 0)


def _item_stats(
    known: KnownBaskets, counts: np.ndarray, table_rows: int, by_clock: bool
) -> np.ndarray:
    """Returns [items of the store, ItemStat], given each item's number of events."""

    def popularity(weighted_counts: np.ndarray) -> np.ndarray:
        return weighted_counts * table_rows / max(weighted_counts.sum(), 1)

    stats = np.zeros((len(counts), len(ItemStat)))
    stats[:, ItemStat.POPULARITY] = popularity(counts)
    repeats = counts - known.interactions.sum(0)
    stats[:, ItemStat.REPEAT_RATE] = repeats / (counts + 2)
    if by_clock:
        ages = known.period.ages(known.times)
        for column, half_life in enumerate(HALF_LIVES, ItemStat.SHORT_TERM_POPULARITY):
            stats[:, column] = popularity(known.counts(0.5 ** (ages / half_life)))
    return stats


class Affinities:
    """This `PairFeature` adds the affinities to a batch. Unlike other counts, they are floats."""

    field = AFFINITIES

    def __init__(self, counts: Counts, in_file_order: bool) -> None:
        self.counts = counts
        self.in_file_order = in_file_order

    def values(self, pairs: Pairs) -> np.ndarray:
        """Returns the affinities of these pairs, as [pairs, AFFINITY_WIDTH]."""
        store, items = pairs.history
        codes = item_codes_or_unknown(pairs.everyone)

        # Pairs with the same user and stop share a history, which is read only once.
        history_keys = 2 * pairs.users.astype(np.int64) * store.event_count + pairs.stops
        _, first_pairs, history_ids = np.unique(
            history_keys, return_index=True, return_inverse=True
        )
        by_history = np.argsort(history_ids)
        sorted_history_ids = history_ids[by_history]

        values = np.empty((len(codes), AFFINITY_WIDTH), np.float32)
        for chunk in row_chunks(len(first_pairs), HISTORIES_PER_CHUNK):
            users = pairs.users[first_pairs[chunk]]
            stops = pairs.stops[first_pairs[chunk]]
            latest = latest_events(store, users, stops, self.in_file_order)
            histories = WeightedHistories.from_latest(latest, store.item_codes, len(users))

            start, stop = sorted_history_ids.searchsorted([chunk.start, chunk.stop])
            indices = by_history[start:stop]
            values[indices] = self.counts.describe(
                histories, history_ids[indices] - chunk.start, items[indices], codes[indices]
            )
        return values

    def describe(self, everyone: EventStore) -> dict[str, Any]:
        """Returns the field's entry in an export's inputs.json."""
        return {
            "kind": self.field,
            "neighbours": NEIGHBOURS_FILE,
            "item_stats": ITEM_STATS_FILE,
            "max_events": MAX_EVENTS_PER_HISTORY,
            "file_order": self.in_file_order,
            "measures": MEASURES,
            "decays": DECAYS.tolist(),
        }

    def export_tables(self) -> dict[str, pa.Table]:
        """Returns the tables that an export's client needs to compute the field, by file name."""
        neighbours = self.counts.neighbours
        codes = np.arange(len(self.counts.items), dtype=np.int32)
        pairs = {"code": codes.repeat(np.diff(neighbours.starts)), "neighbour": neighbours.codes}
        measures = dict(zip(MEASURES, neighbours.values.T, strict=True))
        stats = {stat.name.lower(): self.counts.items[:, stat] for stat in ItemStat}
        return {
            NEIGHBOURS_FILE: pa.table(pairs | measures),
            ITEM_STATS_FILE: pa.table({"code": codes} | stats),
        }


def item_codes_or_unknown(located: StoreItems) -> np.ndarray:
    """Returns the items' codes, with UNKNOWN for an item that their store lacks."""
    return np.where(located.items < 0, UNKNOWN, located.store.item_codes.take(located.items))


def _pair_keys(history_ids: np.ndarray, items: np.ndarray) -> np.ndarray:
    """Returns one integer for each (history, item) pair."""
    return (history_ids.astype(np.int64) << 32) + items


def _segment_sums(segment_ids: np.ndarray, values: np.ndarray, segments: int) -> np.ndarray:
    """Sums the rows of `values` that have the same id, and flattens each sum into one row."""
    rows = len(segment_ids)
    # This sparse matrix of [segments, rows] has a single 1 in each column.
    membership = scipy.sparse.csc_array(
        (np.ones(rows, np.float32), segment_ids, np.arange(rows + 1)), (segments, rows)
    )
    return membership @ values.reshape(rows, np.prod(values.shape[1:]))
