"""This module holds the baselines that a model has to beat at ranking the catalogue.

They learn from the positive events of the splits before the measured one (`KnownBaskets`). Each
gives a [users, items] array of scores. Those that order a request are in `request_rules.py`.

A *basket* is one user's positive events at one timestamp. The *known* users and baskets are those
that the baselines learn from. For a user without events, every personalised baseline lists the most
popular items.
"""

from __future__ import annotations

import numpy as np
import scipy

from bst_jax.data.counting.known_baskets import KnownBaskets
from bst_jax.data.counting.latest import basket_ages
from bst_jax.evaluation.top import DenseRanker, UserBatch, top_k

# "Recently popular" counts the last 14 days, or the last tenth of the known period if that is less.
RECENT_MICROSECONDS = 14 * 86_400 * 10**6
_MIN_SCORE = 1e-5  # A personalised score up to this may be a rounding error, and is ignored.


def baselines(known: KnownBaskets) -> dict[str, DenseRanker]:
    """Returns every baseline, by its name in metrics.json."""
    counts = known.counts()
    recent_since = known.period.end - min(RECENT_MICROSECONDS, known.period.length // 10)
    recent_counts = known.counts(known.times >= recent_since)
    return {
        "popular": Popular(counts),
        "recently_popular": Popular(recent_counts, counts),
        "buy_again": BuyAgain(counts),
        "neighbours": Neighbours(known),
        "ease": Ease(known),
        "tifu_knn": TifuKnn(known),
    }


class Popular(DenseRanker):
    """This baseline gives every user the same list: the items with the most events first.

    An item's score is −rank / items, which lies between −1 and 0. The other baselines build on
    that: their positive scores come first, and the remaining items follow by popularity.
    """

    users_per_call = 1024

    def __init__(self, *counts: np.ndarray) -> None:
        """Takes each item's count. Further arrays of counts break the ties of the earlier ones."""
        self.items = len(counts[0])
        best_first = np.lexsort([-item_counts for item_counts in reversed(counts)])
        ranks = np.argsort(best_first)
        self._popularity = (-ranks / self.items).astype(np.float32)

    def scores(self, users: UserBatch) -> np.ndarray:
        return np.tile(self._popularity, (len(users), 1))


class BuyAgain(Popular):
    """This baseline lists the user's earlier items first: the most frequent, then the latest."""

    def scores(self, users: UserBatch) -> np.ndarray:
        scores = super().scores(users)
        seen = users.seen
        positive_counts, latest_rows = users.repeats.positives(*seen.pairs)
        # Each user's items are ranked from 1, the best one last. So the rank serves as the score.
        overall_ranks = np.argsort(np.lexsort((latest_rows, positive_counts, seen.user_indices)))
        user_starts = seen.user_indices.searchsorted(seen.user_indices)
        ranks = 1 + overall_ranks - user_starts
        is_liked = positive_counts > 0
        scores[seen.user_indices[is_liked], seen.columns[is_liked]] = ranks[is_liked]
        return scores


class _Collaborative(Popular):
    """This is the base of the baselines that score items by what other users took."""

    users_per_call = 256

    def __init__(self, known: KnownBaskets) -> None:
        super().__init__(known.counts())

    def _or_popularity(self, scores: np.ndarray) -> np.ndarray:
        """Returns the scores, with the popularity in place of those that hold no evidence."""
        return np.where(scores > _MIN_SCORE, scores, self._popularity)

    def _liked_items(self, users: UserBatch) -> scipy.sparse.csr_array:
        """Returns a [users, items] matrix, with ones where a user has a positive event."""
        seen = users.seen
        positive_counts, _ = users.repeats.positives(*seen.pairs)
        is_liked = positive_counts > 0
        ones = np.ones(is_liked.sum(), np.float32)
        indices = (seen.user_indices[is_liked], seen.columns[is_liked])
        return scipy.sparse.csr_array((ones, indices), (len(users), self.items))


class Neighbours(_Collaborative):
    """This is item-based collaborative filtering, with the cosine as its similarity.

        score(i) = Σ over the user's items j ≠ i of  users(i and j) / √(users(i) · users(j))

    Here users(...) counts the known users who had those items.
    """

    def __init__(self, known: KnownBaskets) -> None:
        super().__init__(known)
        self._user_counts = known.interactions.sum(0)
        norms = np.sqrt(np.maximum(self._user_counts, 1))
        self._unit_vectors = (known.interactions.T / norms[:, None]).tocsr()  # [items, known users]
        self._unit_vectors_transposed = self._unit_vectors.T.tocsr()

    def scores(self, users: UserBatch) -> np.ndarray:
        liked = self._liked_items(users)
        sums = ((liked @ self._unit_vectors) @ self._unit_vectors_transposed).toarray()
        # That sum holds a liked item's cosine with itself, which is 1 if any known user had it.
        user_indices, items = liked.nonzero()
        is_known = self._user_counts[items] > 0
        sums[user_indices[is_known], items[is_known]] -= 1
        return self._or_popularity(sums)


class Ease(_Collaborative):
    """This is EASE, a linear item-to-item model: score(i) = Σ over the user's items j of W[j, i].

    `data/counting/ease.py` fits the weights W, for the most popular items.
    """

    def __init__(self, known: KnownBaskets) -> None:
        super().__init__(known)
        self._fitted_items, self._weights = known.ease

    def scores(self, users: UserBatch) -> np.ndarray:
        liked = self._liked_items(users)[:, self._fitted_items]
        sums = np.zeros((len(users), self.items), np.float32)
        sums[:, self._fitted_items] = liked @ self._weights
        return self._or_popularity(sums)


class TifuKnn(_Collaborative):
    """This is TIFU-KNN, a baseline for the next basket (arXiv 2006.00556).

    A user's profile holds how often they took each item, with older baskets counting less. Then

        scores = SELF_WEIGHT · the profile + (1 − SELF_WEIGHT) · the nearest users' mean profile.
    """

    GROUPS = 7  # A user's baskets fall into this many consecutive groups.
    BASKET_DECAY = 0.9  # for each later basket in the same group
    GROUP_DECAY = 0.7  # for each later group
    NEAREST = 300  # the number of nearest users, by Euclidean distance
    SELF_WEIGHT = 0.7
    MAX_KNOWN_USERS = 2**15  # The nearest are sought among about this many evenly spaced users.

    def __init__(self, known: KnownBaskets) -> None:
        super().__init__(known)
        weights = self._event_weights(known.users, basket_ages(known.users, known.baskets))
        profiles = known.by_item(known.users, weights)
        stride = profiles.shape[0] // self.MAX_KNOWN_USERS + 1
        self._profiles = profiles[::stride]  # [known users, items]
        self._profiles_transposed = self._profiles.T.tocsr()
        self._squared_norms = (self._profiles**2).sum(1)

    def scores(self, users: UserBatch) -> np.ndarray:
        user_indices, items, ages = users.latest
        weights = self._event_weights(user_indices, ages)
        profiles = scipy.sparse.csr_array(
            (weights, (user_indices, users.columns[items])), (len(users), self.items)
        )
        # −|a − b|² = 2 a·b − |b|² − |a|², and the last term is the same for all of a user's b.
        closeness = 2 * (profiles @ self._profiles_transposed).toarray() - self._squared_norms
        nearest = top_k(closeness, self.NEAREST).columns
        neighbour_count = nearest.shape[1]

        shares = np.full(nearest.size, (1 - self.SELF_WEIGHT) / neighbour_count, np.float32)
        indices = (np.arange(len(users)).repeat(neighbour_count), nearest.ravel())
        from_neighbours = (
            scipy.sparse.csr_array((shares, indices), closeness.shape) @ self._profiles
        )
        scores = (self.SELF_WEIGHT * profiles + from_neighbours).toarray()
        # The nearest to an empty history are just the shortest profiles, which is no evidence.
        is_new = np.bincount(users.seen.user_indices, minlength=len(users)) == 0
        scores[is_new] = 0
        return self._or_popularity(scores)

    def _event_weights(self, user_indices: np.ndarray, ages: np.ndarray) -> np.ndarray:
        """Returns each event's weight in its user's profile.

        A profile is a decayed mean over groups, each of which is a decayed mean over its baskets.
        The events go by user, oldest first. A basket's age is the number of baskets after it.
        """
        oldest_events = user_indices.searchsorted(user_indices)
        basket_counts = 1 + ages[oldest_events]
        group_sizes = _ceil_divide(basket_counts, self.GROUPS)
        group_counts = _ceil_divide(basket_counts, group_sizes)
        group_ages, ages_in_group = np.divmod(ages, group_sizes)
        decays = self.BASKET_DECAY**ages_in_group * self.GROUP_DECAY**group_ages
        return (decays / group_sizes / group_counts).astype(np.float32)


def _ceil_divide(numerators: np.ndarray, denominators: np.ndarray | int) -> np.ndarray:
    return -(-numerators // denominators)
