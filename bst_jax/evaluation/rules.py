"""Rules that a model has to beat. They learn from the positive events of the earlier splits."""

import numpy as np
from scipy import sparse

from bst_jax.data.store.events import EventStore
from bst_jax.data.store.splits import SPLITS
from bst_jax.evaluation.top import Ranker, UserBatch

RECENT = 14 * 86_400 * 10**6
MOST_EVENTS = 5_000_000  # Of a larger log, about this many of the latest are read.


class Popular:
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


class Neighbours(Popular):
    """By the sum of an item's cosines with the user's other items, over who had them."""

    users_at_once = 256

    def __init__(self, counts: np.ndarray, users: np.ndarray, items: np.ndarray) -> None:
        super().__init__(counts)
        shape = (self.items, users.max(initial=0) + 1)
        had = sparse.csr_array((np.ones(len(users), np.float32), (items, users)), shape).sign()
        self._sizes = had.sum(1)
        self._by_item = (had / np.sqrt(np.maximum(self._sizes, 1))[:, None]).tocsr()
        self._by_user = self._by_item.T.tocsr()

    def scores(self, users: UserBatch) -> np.ndarray:
        seen = users.seen
        liked = users.repeats.positives(*seen.pairs)[0] > 0
        places = seen.owners[liked], seen.columns[liked]
        own = sparse.csr_array((np.ones(liked.sum(), np.float32), places), (len(users), self.items))
        sums = ((own @ self._by_item) @ self._by_user).toarray()
        sums[places] -= self._sizes[places[1]] > 0
        return np.where(sums > 1e-5, sums, self._scores)


def baselines(store: EventStore, split: str) -> dict[str, Ranker]:
    rows = np.concatenate([store[f"{name}_rows"] for name in SPLITS[: SPLITS.index(split)]])
    times = store["time"].take(rows)
    start = np.quantile(
        times[:: len(rows) // MOST_EVENTS + 1], max(1 - MOST_EVENTS / len(rows), 0), method="lower"
    )
    kept = (times >= start) & (store["label"].take(rows) == 1)
    rows, times = rows[kept], times[kept]
    items, size = store["item"].take(rows), len(store["item_codes"])
    counts, end = np.bincount(items, minlength=size), times.max(initial=start)
    recent = np.bincount(items[times >= end - min(RECENT, (end - start) // 10)], minlength=size)
    return {
        "popular": Popular(counts),
        "recently_popular": Popular(recent, counts),
        "buy_again": BuyAgain(counts),
        "neighbours": Neighbours(counts, store["user"].take(rows), items),
    }
