"""This file picks the candidates that the second stage re-ranks, and computes their features.

A user's candidates come from four sources:

- the items that the user has seen before, best prior first;
- the unseen items with the highest priors;
- the unseen items that are closest to the user's latest items, by the item-to-item counts;
- the items that are trending among all users.

A *prior* is an item's logit before the second stage, which is usually the network's. A *column* is
an item's index in the catalogue that is being ranked, and its *code* is its embedding row. An item
*surges* if its popularity has lately risen by far more than chance explains. A *floor* is the
lowest logit that such an item may get.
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
    ItemStat,
    WeightedHistories,
)
from bst_jax.evaluation.top import Barred, DenseRanker, UserBatch, top_k
from bst_jax.model.next_item.reranker import Evidence

# To propose items, the counts are merged into one closeness. These are the weights of the
# neighbours' MEASURES (ease, next, after, before, together; see data/counting/neighbours.py), and
# of the DECAYS by which a history's older events count less (see data/counting/affinities.py).
_MEASURE_WEIGHTS = np.array([4.0, 1.0, 0.3, 0.2, 0.3], np.float32)
_DECAY_WEIGHTS = np.array([0.5, 1.0, 1.0, 1.0], np.float32)
_TRENDING_ITEMS = 32  # Everyone gets this many recently popular items, and as many surging ones.


class Candidates(NamedTuple):
    """`Candidates` are (user, item) pairs with their features, sorted by user and then by item."""

    user_indices: np.ndarray  # into the batch of users
    columns: np.ndarray
    evidence: Evidence  # the inputs of the second stage's model
    floors: np.ndarray  # see `Counts.floors`


class CandidateGenerator:
    """A `CandidateGenerator` finds the candidates of any batch of users in one catalogue.

    Args:
        prior: The ranker that gives the priors.
        counts: The item-to-item counts.
        codes: The code of each item of the catalogue.
    """

    users_per_chunk = HISTORIES_PER_CHUNK

    def __init__(self, prior: DenseRanker, counts: Counts, codes: np.ndarray) -> None:
        self.catalogue_size = prior.items
        self._prior = prior
        self._counts = counts
        self._codes = codes
        self._closeness = _closeness_matrix(counts, codes)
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
        priors = self._prior.scores(users)
        priors[barred] = -np.inf
        store = users.histories.store
        histories = WeightedHistories.from_latest(users.latest, store.item_codes, len(users))
        # The candidates are known by their columns, so the histories' items must be too.
        histories = histories._replace(items=users.columns[histories.items])

        user_indices, columns = self._propose(users, histories, priors, size)
        codes = self._codes[columns]
        evidence = Evidence(
            priors=priors[user_indices, columns],
            repeats=self._repeat_features(users, user_indices, columns),
            affinities=self._counts.describe(histories, user_indices, columns, codes),
        )
        floors = self._counts.floors(codes, evidence.is_repeat)
        return Candidates(user_indices, columns, evidence, floors)

    def pair_keys(self, user_indices: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Returns one integer for each pair, which sorts by the user and then by the column."""
        return user_indices * self.catalogue_size + columns

    def _propose(
        self, users: UserBatch, histories: WeightedHistories, priors: np.ndarray, size: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Merges the sources into distinct pairs, and returns their user indices and columns."""
        seen_users = users.seen.user_indices
        seen_columns = users.seen.columns
        seen_priors = priors[seen_users, seen_columns]
        best_first = np.lexsort((-seen_priors, seen_users))
        best_seen = best_first[_index_within_segment(seen_users) < size]
        seen_keys = self.pair_keys(seen_users[best_seen], seen_columns[best_seen])

        # The seen items are hidden from the other sources in place, since the array is large.
        priors[seen_users, seen_columns] = -np.inf
        other_keys = self._propose_from_other_sources(histories, priors, size)
        priors[seen_users, seen_columns] = seen_priors

        keys = np.concatenate([other_keys, seen_keys])
        keys.sort()
        is_distinct = np.diff(keys, prepend=-1) > 0
        user_indices, columns = np.divmod(keys[is_distinct], self.catalogue_size)
        is_allowed = priors[user_indices, columns] > -np.inf
        return user_indices[is_allowed], columns[is_allowed]

    def _propose_from_other_sources(
        self, histories: WeightedHistories, priors: np.ndarray, size: int
    ) -> np.ndarray:
        """Returns the keys of the pairs that the priors, the neighbours and the trends propose."""
        trending_shape = (len(priors), len(self._trending_columns))
        proposals = [
            top_k(priors, size).columns,
            self._closest_items(histories, priors, size),
            np.broadcast_to(self._trending_columns, trending_shape),
        ]
        columns = np.sort(np.hstack(proposals), 1)
        # This drops both the duplicates and the padding of −1.
        user_indices, slots = np.nonzero(np.diff(columns, prepend=-1) > 0)
        return self.pair_keys(user_indices, columns[user_indices, slots])

    def _closest_items(
        self, histories: WeightedHistories, priors: np.ndarray, size: int
    ) -> np.ndarray:
        """Returns [users, size]: the columns that are closest to each history, padded with −1.

        It skips the pairs whose prior is −∞.
        """
        user_count = len(priors)
        event_weights = histories.weights @ _DECAY_WEIGHTS
        weights_by_user_and_code = scipy.sparse.csr_array(
            (event_weights, (histories.history_ids, histories.codes)),
            shape=(user_count, self._closeness.shape[0]),
        )
        closeness = (weights_by_user_and_code @ self._closeness).tocoo()
        is_allowed = (closeness.data > 0) & (priors[closeness.coords] > -np.inf)
        columns, scores = pad_by_user(
            closeness.row[is_allowed],
            closeness.col[is_allowed],
            closeness.data[is_allowed],
            user_count,
            min_width=size,
        )
        best_slots = np.argpartition(scores, -size, 1)[:, -size:]
        return np.take_along_axis(columns, best_slots, 1)

    def _repeat_features(
        self, users: UserBatch, user_indices: np.ndarray, columns: np.ndarray
    ) -> np.ndarray:
        """Returns the pairs' repeat features. They are 0 unless the user has seen the item."""
        seen = users.seen
        _, candidate_indices, seen_indices = np.intersect1d(
            self.pair_keys(user_indices, columns),
            self.pair_keys(seen.user_indices, seen.columns),
            assume_unique=True,
            return_indices=True,
        )
        seen_pairs = [array[seen_indices] for array in seen.pairs]
        features = np.zeros((len(columns), REPEAT_WIDTH), np.int32)
        features[candidate_indices] = users.repeats.describe(*seen_pairs)
        return features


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


def pad_by_user(
    user_indices: np.ndarray,
    columns: np.ndarray,
    scores: np.ndarray,
    user_count: int,
    min_width: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Arranges scored pairs, which are sorted by user, in matrices with a row for each user.

    Returns:
        The columns, padded with −1, and the scores, padded with −∞.
    """
    first_pairs = user_indices.searchsorted(np.arange(user_count))
    slots = np.arange(len(user_indices)) - first_pairs.take(user_indices)
    shape = (user_count, max(slots.max(initial=0) + 1, min_width))
    padded_columns = np.full(shape, -1, columns.dtype)
    padded_columns[user_indices, slots] = columns
    padded_scores = np.full(shape, -np.inf, np.float32)
    padded_scores[user_indices, slots] = scores
    return padded_columns, padded_scores


def _index_within_segment(segment_ids: np.ndarray) -> np.ndarray:
    """Numbers the entries of each run of ascending ids from 0: [4, 4, 7] gives [0, 1, 0]."""
    return np.arange(len(segment_ids)) - segment_ids.searchsorted(segment_ids)


def _closeness_matrix(counts: Counts, codes: np.ndarray) -> scipy.sparse.csr_array:
    """Returns the closeness from each item code to each column of a catalogue with these codes."""
    neighbours = counts.neighbours
    table_rows = len(counts.items)
    closeness_between_codes = scipy.sparse.csr_array(
        (neighbours.values @ _MEASURE_WEIGHTS, neighbours.codes, neighbours.starts),
        shape=(table_rows, table_rows),
    )
    coded_columns = np.flatnonzero(codes >= FIRST_CODE)
    code_to_column = scipy.sparse.csr_array(
        (np.ones(len(coded_columns), np.float32), (codes[coded_columns], coded_columns)),
        shape=(table_rows, len(codes)),
    )
    return closeness_between_codes @ code_to_column


def _largest_positive(values: np.ndarray, count: int) -> np.ndarray:
    """Returns the indices of the `count` largest values, or of fewer if fewer are above 0."""
    indices = np.argsort(-values, kind="stable")[:count]
    return indices[values[indices] > 0]
