"""Rules that a model has to beat. They learn from the positive events of the earlier splits."""

import numpy as np
from scipy import sparse

from bst_jax.data.counting.known_baskets import KnownBaskets
from bst_jax.data.counting.latest import ages_of
from bst_jax.evaluation.top import DenseRanker, UserBatch, highest

RECENT = 14 * 86_400 * 10**6


class Popular(DenseRanker):
    """By the number of events. Its scores lie from −1 to 0, and break the other rules' ties."""

    users_at_once = 1024

    def __init__(self, *counts: np.ndarray) -> None:
        self.items = len(counts[0])
        order = np.lexsort([-own for own in reversed(counts)])
        self._scores = (-np.argsort(order) / self.items).astype(np.float32)

    def scores(self, users: UserBatch) -> np.ndarray:
        return np.tile(self._scores, (len(users), 1))


class BuyAgain(Popular):
    """The user's own items by their number of events, and then by the latest."""

    def scores(self, users: UserBatch) -> np.ndarray:
        scores, seen = super().scores(users), users.seen
        counts, rows = users.repeats.positives(*seen.pairs)
        ranks = np.argsort(np.lexsort((rows, counts, seen.owners)))
        own = 1 + ranks - seen.owners.searchsorted(seen.owners)
        scores[seen.owners[counts > 0], seen.columns[counts > 0]] = own[counts > 0]
        return scores


class FromCounts(Popular):
    """A rule that sums counts. Items without any follow by their popularity."""

    users_at_once = 256

    def __init__(self, known: KnownBaskets) -> None:
        super().__init__(known.counts())

    def _then_popular(self, sums: np.ndarray) -> np.ndarray:
        return np.where(sums > 1e-5, sums, self._scores)

    def _liked(self, users: UserBatch) -> sparse.csr_array:
        """[users, items]: ones at their positive events."""
        seen = users.seen
        liked = users.repeats.positives(*seen.pairs)[0] > 0
        places = seen.owners[liked], seen.columns[liked]
        return sparse.csr_array(
            (np.ones(liked.sum(), np.float32), places), (len(users), self.items)
        )


class Neighbours(FromCounts):
    """By the sum of an item's cosines with the user's other items, over who had them."""

    def __init__(self, known: KnownBaskets) -> None:
        super().__init__(known)
        self._sizes = known.had.sum(0)
        self._by_item = (known.had.T / np.sqrt(np.maximum(self._sizes, 1))[:, None]).tocsr()
        self._by_user = self._by_item.T.tocsr()

    def scores(self, users: UserBatch) -> np.ndarray:
        own = self._liked(users)
        sums, places = ((own @ self._by_item) @ self._by_user).toarray(), own.nonzero()
        sums[places] -= self._sizes[places[1]] > 0
        return self._then_popular(sums)


class Ease(FromCounts):
    def __init__(self, known: KnownBaskets) -> None:
        super().__init__(known)
        self._ease = known.ease

    def scores(self, users: UserBatch) -> np.ndarray:
        (items, weights), sums = self._ease, np.zeros((len(users), self.items), np.float32)
        sums[:, items] = self._liked(users)[:, items] @ weights
        return self._then_popular(sums)


class TifuKnn(FromCounts):
    """A user's fading counts, mixed with those of the nearest users (arXiv 2006.00556)."""

    GROUPS, BASKET_DECAY, GROUP_DECAY, NEAREST, OWN_SHARE = 7, 0.9, 0.7, 300, 0.7
    MOST_USERS = 2**15  # among whom the nearest are sought

    def __init__(self, known: KnownBaskets) -> None:
        super().__init__(known)
        weights = self._weights(known.users, ages_of(known.users, known.baskets))
        others = known.by_item(known.users, weights)
        self._others = others[:: others.shape[0] // self.MOST_USERS + 1]
        self._by_item, self._squares = self._others.T.tocsr(), (self._others**2).sum(1)

    def scores(self, users: UserBatch) -> np.ndarray:
        owners, items, ages = users.latest
        events = self._weights(owners, ages), (owners, users.columns[items])
        own = sparse.csr_array(events, (len(users), self.items))
        closeness = 2 * (own @ self._by_item).toarray() - self._squares
        nearest = highest(closeness, self.NEAREST).columns
        shares = np.full(nearest.size, (1 - self.OWN_SHARE) / nearest.shape[1], np.float32)
        places = np.arange(len(users)).repeat(nearest.shape[1]), nearest.ravel()
        theirs = sparse.csr_array((shares, places), closeness.shape) @ self._others
        return self._then_popular((self.OWN_SHARE * own + theirs).toarray())

    def _weights(self, owners: np.ndarray, ages: np.ndarray) -> np.ndarray:
        """A user's baskets fall into equal groups. Both are averaged, with older ones fading."""
        baskets = 1 + ages[owners.searchsorted(owners)]
        size = -(-baskets // self.GROUPS)
        fading = self.BASKET_DECAY ** (ages % size) * self.GROUP_DECAY ** (ages // size)
        return (fading / size / -(-baskets // size)).astype(np.float32)


def baselines(known: KnownBaskets) -> dict[str, DenseRanker]:
    counts = known.counts()
    recent_since = known.period.end - min(RECENT, known.period.length // 10)
    recent = known.counts(known.times >= recent_since)
    return {
        "popular": Popular(counts),
        "recently_popular": Popular(recent, counts),
        "buy_again": BuyAgain(counts),
        "neighbours": Neighbours(known),
        "ease": Ease(known),
        "tifu_knn": TifuKnn(known),
    }
