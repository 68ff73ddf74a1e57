"""The relative change in clicks if each request had been shown in another order.

A logged click is weighted by attention[new position] / attention[logged position]. This is inverse
propensity scoring under the position-based click model (Li et al., KDD 2018, arXiv 1804.10488).
"""

import math
from typing import NamedTuple

import numpy as np

from bst_jax.data.batches.histories import Histories
from bst_jax.data.store.indexes import changes
from bst_jax.data.store.position_bias import is_position
from bst_jax.evaluation.attention import Attention, are_familiar
from bst_jax.evaluation.statistics import Difference, Variance, variance_of_users


class Change(NamedTuple):
    """What a change of order does to some requests."""

    factors: np.ndarray  # each row's weight less 1: the clicks that a logged click would gain
    slopes: np.ndarray  # the gradient of the total gain in each curve's log attention

    def less(self, other: "Change") -> "Change":
        return Change(self.factors - other.factors, self.slopes - other.slopes)


class LoggedRequests:
    """Whole requests as they were shown. Those in which a row lacks its position are left out."""

    def __init__(
        self,
        attention: Attention,
        histories: Histories,
        rows: np.ndarray,
        requests: np.ndarray,
        labels: np.ndarray,
    ) -> None:
        """`requests` numbers the rows' requests in ascending order. A missing label is no click."""
        store = histories.store
        positions = store["shown"].take(rows)
        self._kept = ~np.isin(requests, requests[~is_position(positions)])
        rows = rows[self._kept]
        self._requests = requests[self._kept]
        self._positions = positions[self._kept]
        # Each request's positions from the top, which another order would fill anew.
        self._slots = self._positions[np.lexsort((self._positions, self._requests))]
        self.users = store.users.take(rows)
        self.clicks = (labels[self._kept] == 1).astype(np.float64)

        is_new = np.ones(len(rows), bool)
        self._curves = [(attention.new.bias, is_new)]
        if attention.familiar:
            is_new &= ~are_familiar(histories, rows)
            self._curves.append((attention.familiar.bias, ~is_new))

    def expected_clicks(self) -> np.ndarray:
        """Each row's chance of a click, if all the items of a curve had the same appeal."""
        expected = np.zeros(len(self.clicks))
        for bias, is_own in self._curves:
            noticed = bias.at(self._positions[is_own])
            expected[is_own] = noticed * self.clicks[is_own].sum() / (noticed.sum() or 1)
        return expected

    def reordered(self, scores: np.ndarray) -> Change:
        """The change if the highest scores got the top positions. Ties count as if shuffled."""
        scores = scores[self._kept]
        order = np.lexsort((-scores, self._requests))
        tie_of_slot = changes(self._requests[order], scores[order]).cumsum() - 1
        tie_of_row = np.empty_like(tie_of_slot)
        tie_of_row[order] = tie_of_slot
        tie_sizes = np.bincount(tie_of_slot)

        factors = np.zeros(len(scores))
        slopes = []
        for bias, is_own in self._curves:
            logged = bias.at(self._positions)
            of_slots = bias.at(self._slots)
            weights = (np.bincount(tie_of_slot, of_slots) / tie_sizes)[tie_of_row] / logged
            factors[is_own] = weights[is_own] - 1

            # A click counts in proportion to the attention where it goes, and inversely to that
            # where it was.
            clicks = self.clicks * is_own
            appeal_of_slots = (np.bincount(tie_of_row, clicks / logged) / tie_sizes)[tie_of_slot]
            size = len(bias.attention)
            arriving = np.bincount(bias.buckets(self._slots), appeal_of_slots * of_slots, size)
            leaving = np.bincount(bias.buckets(self._positions), clicks * weights, size)
            slopes.append(arriving - leaving)
        return Change(factors, np.concatenate(slopes))


class ClickLift:
    """Adds up the changes of a split's requests, a chunk at a time."""

    def __init__(self, attention: Attention) -> None:
        curves = filter(None, (attention.new, attention.familiar))
        self._covariances = [curve.covariance for curve in curves]
        self._slopes = np.zeros(sum(map(len, self._covariances)))
        self._by_user: list[np.ndarray] = []  # with the columns user, clicks and gained clicks
        self._expected_squares = 0.0

    def add(self, logged: LoggedRequests, change: Change) -> None:
        users, places = np.unique(logged.users, return_inverse=True)
        sums = (np.bincount(places, x) for x in (logged.clicks, logged.clicks * change.factors))
        self._by_user.append(np.column_stack([users, *sums]))
        self._slopes += change.slopes
        chances = np.minimum(logged.expected_clicks(), 1)
        self._expected_squares += float((chances * (1 - chances)) @ change.factors**2)

    def estimate(self) -> Difference | None:
        """The lift, with the variances of the users and of the attention. None without clicks."""
        users, clicks, gains = np.concatenate(self._by_user).T
        if not (total := clicks.sum()):
            return None
        lift = gains.sum() / total
        places = np.unique(users, return_inverse=True)[1]
        of_users = variance_of_users(np.bincount(places, gains - lift * clicks) / total)
        # A click far down the page has a large weight. A sample that happens to hold none would
        # look surer than it is, so the variance is at least what such clicks lead one to expect.
        of_users = of_users._replace(value=max(of_users.value, self._expected_squares / total**2))

        ends = np.cumsum([len(covariance) for covariance in self._covariances])
        curves = zip(np.split(self._slopes / total, ends[:-1]), self._covariances, strict=True)
        of_attention = sum(slopes @ covariance @ slopes for slopes, covariance in curves)
        return Difference(float(lift), (of_users, Variance("attention", of_attention, math.inf)))
