"""This file picks the candidates that the second stage re-ranks, and computes their features.

A user's candidates come from four sources:

- the items that the user has seen before, best prior first;
- the unseen items with the highest priors;
- the unseen items that are closest to the user's latest items, by the item-to-item counts, or the
  best sellers if the user has no events;
- the items that are trending among all users.

A *prior* is an item's logit before the second stage, which is usually the network's. A *column* is
an item's index in the catalogue that is being ranked, and its *code* is its embedding row. An item
*surges* if its popularity has lately risen by far more than chance explains.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import scipy

from bst_jax.core.batch import FIRST_CODE
from bst_jax.core.count_columns import REPEAT_WIDTH, RepeatColumn
from bst_jax.data.counting.affinities import (
    HISTORIES_PER_CHUNK,
    Counts,
    HistorySize,
    ItemStat,
    Overrides,
    WeightedHistories,
)
from bst_jax.evaluation.top import (
    Allowed,
    Barred,
    DenseRanker,
    FullRanker,
    SeenItems,
    Shortlist,
    UserBatch,
    pad_by_user,
)
from bst_jax.model.next_item.reranker import Evidence

# To propose items, a history's events get one weight each. It is a mix of the DECAYS by which older
# events count less (see data/counting/affinities.py).
_DECAY_WEIGHTS = np.array([0.5, 1.0, 1.0, 1.0], np.float32)
_TRENDING_ITEMS = 32  # Everyone gets this many recently popular items, and as many surging ones.


class Candidates(NamedTuple):
    """`Candidates` are (user, item) pairs with their features, sorted by user and then by item."""

    user_indices: np.ndarray  # into the batch of users
    columns: np.ndarray
    evidence: Evidence  # the inputs of the second stage's model
    overrides: Overrides


class _Proposals(NamedTuple):
    """These are (user, item) pairs with their priors. A pair may occur several times."""

    user_indices: np.ndarray
    columns: np.ndarray
    priors: np.ndarray


class CandidateGenerator:
    """A `CandidateGenerator` finds the candidates of any batch of users in one catalogue.

    Args:
        prior: The ranker that gives the priors.
        counts: The item-to-item counts.
        codes: The code of each item of the catalogue.
    """

    users_per_chunk = HISTORIES_PER_CHUNK

    def __init__(self, prior: FullRanker, counts: Counts, codes: np.ndarray) -> None:
        self.catalogue_size = prior.items
        self._prior = prior
        self._counts = counts
        self._codes = codes
        self._closeness = _closeness_matrix(counts, codes)
        self._best_sellers = _largest_positive(counts.best_sellers[codes], len(codes))
        recent_popularity = counts.items[codes, ItemStat.MEDIUM_TERM_POPULARITY]
        self._trending_columns = np.union1d(
            _largest_positive(recent_popularity, _TRENDING_ITEMS),
            _largest_positive(counts.surges[codes], _TRENDING_ITEMS),
        )

    def candidates(self, users: UserBatch, size: int, barred: Barred) -> Candidates:
        """Returns the candidates of these users, with up to `size` from each personal source.

        Args:
            users: The users to recommend for.
            size: The number of items that a source may propose to a user.
            barred: The (user, column) pairs that must not be recommended.
        """
        allowed = Allowed.of(users, self.catalogue_size, barred)
        store = users.histories.store
        histories = WeightedHistories.from_latest(users.latest, store.item_codes, len(users))
        # The candidates are known by their columns, so the histories' items must be too.
        histories = histories._replace(items=users.columns[histories.items])

        trending = np.broadcast_to(
            self._trending_columns, (len(users), len(self._trending_columns))
        )
        by_counts = np.hstack([self._closest_items(histories, allowed.is_hidden, size), trending])
        shortlist = self._prior.shortlist(users, size, allowed, asked=by_counts)
        unseen = _unseen_proposals(shortlist, by_counts, allowed.is_hidden)
        is_proposed = self._is_seen_proposed(allowed.seen, shortlist.seen_scores, size)
        seen = allowed.seen.select(is_proposed)

        # No pair is both unseen and seen, but several sources may propose the same unseen one.
        user_indices = np.concatenate([unseen.user_indices, seen.user_indices])
        columns = np.concatenate([unseen.columns, seen.columns])
        priors = np.concatenate([unseen.priors, shortlist.seen_scores[is_proposed]])
        keys = self.pair_keys(user_indices, columns)
        order = np.argsort(keys)
        order = order[np.diff(keys[order], prepend=-1) > 0]
        user_indices = user_indices[order]
        columns = columns[order]

        seen_indices = order - len(unseen.columns)
        is_seen = seen_indices >= 0
        repeats = np.zeros((len(columns), REPEAT_WIDTH), np.int32)
        repeats[is_seen] = users.repeats.describe(*seen.select(seen_indices[is_seen]).pairs)
        codes = self._codes[columns]
        evidence = Evidence(
            priors=priors[order],
            repeats=repeats,
            affinities=self._counts.describe(histories, user_indices, columns, codes),
        )
        overrides = self._counts.overrides(codes, evidence.is_repeat, evidence.affinities)
        return Candidates(user_indices, columns, evidence, overrides)

    def pair_keys(self, user_indices: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Returns one integer for each pair, which sorts by the user and then by the column."""
        return user_indices * self.catalogue_size + columns

    def _is_seen_proposed(self, seen: SeenItems, priors: np.ndarray, size: int) -> np.ndarray:
        """Returns whether each seen item is trending, or among its user's `size` best."""
        is_proposed = np.isin(seen.columns, self._trending_columns)
        best_first = np.lexsort((-priors, seen.user_indices))
        is_proposed[best_first[_index_within_segment(seen.user_indices) < size]] = True
        return is_proposed

    def _closest_items(
        self, histories: WeightedHistories, is_hidden: np.ndarray, size: int
    ) -> np.ndarray:
        """Returns [users, size]: the columns that are closest to each history, padded with −1.

        An empty history gets the best sellers.
        """
        user_count = len(is_hidden)
        event_weights = histories.weights @ _DECAY_WEIGHTS
        weights_by_user_and_code = scipy.sparse.csr_array(
            (event_weights, (histories.history_ids, histories.codes)),
            shape=(user_count, self._closeness.shape[0]),
        )
        closeness = (weights_by_user_and_code @ self._closeness).tocoo()
        is_allowed = (closeness.data > 0) & ~is_hidden[closeness.coords]
        columns, scores = pad_by_user(
            closeness.row[is_allowed],
            closeness.col[is_allowed],
            closeness.data[is_allowed].astype(np.float32, copy=False),
            user_count,
            min_width=size,
        )
        closest = columns[:, :size].copy()
        # A partition is slow on a row that is mostly padding, and such a row may need none.
        has_more = np.flatnonzero((columns[:, size : size + 1] >= 0).any(1))
        best_slots = np.argpartition(scores[has_more], -size, 1)[:, -size:]
        closest[has_more] = columns[has_more[:, None], best_slots]

        for user in np.flatnonzero(histories.sizes[:, HistorySize.EVENTS] == 0):
            # Each hidden item may push the last one that is needed back by one place.
            best_sellers = self._best_sellers[: size + np.count_nonzero(is_hidden[user])]
            best_sellers = best_sellers[~is_hidden[user, best_sellers]][:size]
            closest[user, : len(best_sellers)] = best_sellers
        return closest


class FrequencyRanker(DenseRanker):
    """This ranker gives priors from counts alone, to show what the network adds to them.

    For an item that the user has seen, the prior is the log of half its share of their events. For
    any other item, it is the log of its smoothed share of everyone's events.
    """

    users_per_call = HISTORIES_PER_CHUNK

    def __init__(self, counts: Counts, codes: np.ndarray) -> None:
        self.items = len(codes)
        shares_of_events = counts.items[codes, ItemStat.POPULARITY] / len(counts.items)
        self._popularity_logits = np.log(shares_of_events + 0.01 / self.items)

    def scores(self, users: UserBatch) -> np.ndarray:
        """Returns a log-probability for each user and item."""
        scores = np.tile(self._popularity_logits, (len(users), 1))
        seen = users.seen
        repeats = users.repeats.describe(*seen.pairs)
        user_shares = repeats[:, RepeatColumn.ITEM_EVENTS] / repeats[:, RepeatColumn.USER_EVENTS]
        scores[seen.user_indices, seen.columns] = np.log(user_shares / 2)
        return scores


def _unseen_proposals(
    shortlist: Shortlist, by_counts: np.ndarray, is_hidden: np.ndarray
) -> _Proposals:
    """Returns the unseen items with the best priors, and those that the counts have proposed."""
    columns = np.hstack([shortlist.unseen.columns, by_counts])
    priors = np.hstack([shortlist.unseen.scores, shortlist.asked_scores])
    is_kept = (columns >= 0) & ~np.take_along_axis(is_hidden, columns, 1)
    user_indices = np.repeat(np.arange(len(columns)), is_kept.sum(1))
    return _Proposals(user_indices, columns[is_kept], priors[is_kept])


def _index_within_segment(segment_ids: np.ndarray) -> np.ndarray:
    """Numbers the entries of each run of ascending ids from 0: [4, 4, 7] gives [0, 1, 0]."""
    return np.arange(len(segment_ids)) - segment_ids.searchsorted(segment_ids)


def _closeness_matrix(counts: Counts, codes: np.ndarray) -> scipy.sparse.csr_array:
    """Returns the closeness from each item code to each column of a catalogue with these codes."""
    table_rows = len(counts.items)
    coded_columns = np.flatnonzero(codes >= FIRST_CODE)
    code_to_column = scipy.sparse.csr_array(
        (np.ones(len(coded_columns), np.float32), (codes[coded_columns], coded_columns)),
        shape=(table_rows, len(codes)),
    )
    return counts.neighbours.closeness() @ code_to_column


def _largest_positive(values: np.ndarray, count: int) -> np.ndarray:
    """Returns the indices of the `count` largest values, or of fewer if fewer are above 0."""
    indices = np.argsort(-values, kind="stable")[:count]
    return indices[values[indices] > 0]
