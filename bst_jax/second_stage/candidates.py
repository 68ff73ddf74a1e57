"""The first stage: candidates from the user's own past, from the network and from the counts."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from bst_jax.core.batch import FIRST_CODE
from bst_jax.data.counting.affinities import PASTS_AT_ONCE, Counts, Pasts
from bst_jax.data.derived.repeats import DESCRIBED
from bst_jax.evaluation.top import Barred, DenseRanker, UserBatch, highest
from bst_jax.model.next_item.rank import Evidence

# How the counts propose: the weight of each of the neighbours' measures, and of each decay.
_OF_MEASURES = np.array([4.0, 1.0, 0.3, 0.2, 0.3], np.float32)
_OF_DECAYS = np.array([0.5, 1.0, 1.0, 1.0], np.float32)
_TRENDING = 32  # items that everyone gets, by their latest events, and at most as many by surges


class Candidates(NamedTuple):
    """Pairs of a user and an item, in that order, with what the second stage reads of each."""

    owners: np.ndarray
    columns: np.ndarray
    evidence: Evidence
    floors: np.ndarray  # see `Counts.floors`

    def slots(self) -> np.ndarray:
        """Each pair's place among its user's."""
        return np.arange(len(self.owners)) - self.owners.searchsorted(self.owners)


class Match:
    def __init__(self, prior: DenseRanker, counts: Counts, codes: np.ndarray) -> None:
        """`codes` are those of the catalogue's items."""
        self._prior, self._counts, self._codes = prior, counts, codes
        self.items, self.users_at_once = prior.items, PASTS_AT_ONCE
        starts, others, values = counts.neighbours
        shape, (coded,) = (len(counts.items),) * 2, np.nonzero(codes >= FIRST_CODE)
        columns = sparse.csr_array(
            (np.ones(len(coded), np.float32), (codes[coded], coded)), (shape[0], len(codes))
        )
        self._near = sparse.csr_array((values @ _OF_MEASURES, others, starts), shape) @ columns
        recent = _largest_positive(counts.items[codes, -2], _TRENDING)
        surging = _largest_positive(counts.surges[codes], _TRENDING)
        self._trending = np.union1d(recent, surging)

    def candidates(self, users: UserBatch, size: int, barred: Barred) -> Candidates:
        """Up to `size` from each source."""
        priors, seen = self._prior.scores(users), users.seen
        pasts = Pasts.of(users.latest, users.histories.store.item_codes, len(users))
        pasts = pasts._replace(items=users.columns[pasts.items])
        priors[barred], had = -np.inf, (seen.owners, seen.columns)
        own_priors, priors[had] = priors[had], -np.inf
        best_first = np.lexsort((-own_priors, seen.owners))
        own = best_first[np.arange(len(best_first)) - seen.owners.searchsorted(seen.owners) < size]

        events = pasts.weights @ _OF_DECAYS, (pasts.owners, pasts.codes)
        near = (sparse.csr_array(events, (len(users), self._near.shape[0])) @ self._near).tocoo()
        allowed = (near.data > 0) & (priors[near.coords] > -np.inf)
        rows, columns = (x[allowed] for x in near.coords)
        proposed = [
            highest(priors, size).columns,
            _highest_of(rows, columns, near.data[allowed], len(users), size),
            np.broadcast_to(self._trending, (len(users), len(self._trending))),
        ]
        new = np.sort(np.hstack(proposed), 1)
        owners, places = np.nonzero(np.diff(new, prepend=-1) > 0)
        priors[had] = own_priors
        keys = np.r_[
            owners * self.items + new[owners, places], had[0][own] * self.items + had[1][own]
        ]
        keys.sort()
        owners, columns = np.divmod(keys[np.diff(keys, prepend=-1) > 0], self.items)
        owners, columns = (x[priors[owners, columns] > -np.inf] for x in (owners, columns))
        counted = self._counts.describe(pasts, owners, columns, self._codes[columns])
        repeats = self._repeats(users, owners * self.items + columns)
        evidence = Evidence(priors[owners, columns], repeats, counted)
        floors = self._counts.floors(self._codes[columns], evidence.is_repeat)
        return Candidates(owners, columns, evidence, floors)

    def _repeats(self, users: UserBatch, keys: np.ndarray) -> np.ndarray:
        seen, repeats = users.seen, np.zeros((len(keys), DESCRIBED), np.int32)
        _, places, had = np.intersect1d(keys, seen.owners * self.items + seen.columns, True, True)
        repeats[places] = users.repeats.describe(*(x[had] for x in seen.pairs))
        return repeats


def _largest_positive(values: np.ndarray, most: int) -> np.ndarray:
    """Returns the places of the `most` largest values, or of fewer if fewer are above 0."""
    places = np.argsort(-values, kind="stable")[:most]
    return places[values[places] > 0]


def _highest_of(
    owners: np.ndarray, columns: np.ndarray, scores: np.ndarray, users: int, k: int
) -> np.ndarray:
    """The columns of each user's `k` highest, in any order, or −1. The owners ascend."""
    slots = np.arange(len(owners)) - owners.searchsorted(np.arange(users)).take(owners)
    shape = users, max(slots.max(initial=0) + 1, k)
    padded, found = np.full(shape, -np.inf, np.float32), np.full(shape, -1, columns.dtype)
    padded[owners, slots], found[owners, slots] = scores, columns
    return np.take_along_axis(found, np.argpartition(padded, -k, 1)[:, -k:], 1)


class Frequencies(DenseRanker):
    """Stands in for the network, to show what counting does alone."""

    users_at_once = PASTS_AT_ONCE

    def __init__(self, counts: Counts, codes: np.ndarray) -> None:
        self.items, shares = len(codes), counts.items[codes, 0] / len(counts.items)
        self._logits = np.log(shares + 0.01 / self.items)

    def scores(self, users: UserBatch) -> np.ndarray:
        scores, seen = np.tile(self._logits, (len(users), 1)), users.seen
        own, _, events, *_ = users.repeats.describe(*seen.pairs).T
        scores[seen.owners, seen.columns] = np.log(own / events / 2)
        return scores
