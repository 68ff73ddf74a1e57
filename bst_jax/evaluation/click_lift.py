"""The click lift is the relative change in clicks if each request had been shown in another order.

The attention at a position is the chance that a user notices an item there (see `attention.py`).
Each logged click gets the weight attention[new position] / attention[logged position], and then

    lift = Σ click · (weight − 1) / Σ click.

This is inverse propensity scoring under the position-based click model (Li et al., KDD 2018,
arXiv 1804.10488). For example, a click that moves from an attention of 0.25 to one of 0.5 counts as
two clicks.

A *request* is the list of items that a user was shown at one time. Its *slots* are the positions
that its items had. A *curve* gives the attention in each bucket of positions. Items that the user
has clicked or viewed before, the *familiar* ones, may have a curve of their own.
"""

import math
from typing import NamedTuple

import numpy as np

from bst_jax.data.batches.histories import Histories
from bst_jax.data.store.indexes import changes
from bst_jax.data.store.position_bias import PositionBias, is_position
from bst_jax.evaluation.attention import PositionAttention, are_familiar
from bst_jax.evaluation.statistics import Difference, Variance, variance_of_users


class Reordering(NamedTuple):
    """A `Reordering` is the effect of showing some requests in another order."""

    click_gains: np.ndarray  # each row's weight − 1: the clicks that a click on it would gain
    # The gradient of the total gain with respect to the log attention of each bucket of positions,
    # for one curve after the other. It carries the curves' uncertainty into the lift's.
    attention_grad: np.ndarray

    def minus(self, other: "Reordering") -> "Reordering":
        """Returns how much more this order gains than another one of the same requests."""
        return Reordering(
            self.click_gains - other.click_gains, self.attention_grad - other.attention_grad
        )


class _Curve(NamedTuple):
    """This is a curve of the attention by position, with a mask of the rows that it describes."""

    bias: PositionBias
    applies: np.ndarray


class LoggedRequests:
    """These are requests as they were shown. One in which a row lacks a position is left out."""

    def __init__(
        self,
        attention: PositionAttention,
        histories: Histories,
        rows: np.ndarray,
        requests: np.ndarray,
        labels: np.ndarray,
    ) -> None:
        """Reads the rows' positions, and gives each row its curve.

        Args:
            attention: The log's curves.
            histories: They give the store, and tell which items were familiar to their user.
            rows: The requests' rows in the store.
            requests: The number of each row's request, in ascending order.
            labels: Each row's label. A missing one counts as no click.
        """
        store = histories.store
        assert store.display_positions is not None
        positions = store.display_positions.take(rows)
        incomplete_requests = requests[~is_position(positions)]
        self._is_used = ~np.isin(requests, incomplete_requests)
        rows = rows[self._is_used]
        self._requests = requests[self._is_used]
        self._positions = positions[self._is_used]
        # A request's slots are its logged positions, from the top. Another order fills them anew.
        self._slots = self._positions[np.lexsort((self._positions, self._requests))]
        self.users = store.users.take(rows)
        self.clicks = (labels[self._is_used] == 1).astype(np.float64)

        if attention.familiar:
            is_familiar = are_familiar(histories, rows)
            self._curves = [
                _Curve(attention.new.bias, ~is_familiar),
                _Curve(attention.familiar.bias, is_familiar),
            ]
        else:
            self._curves = [_Curve(attention.new.bias, np.ones(len(rows), bool))]

    def expected_clicks(self) -> np.ndarray:
        """Returns each row's chance of a click, if a curve's items were all equally attractive."""
        expected = np.zeros(len(self.clicks))
        for bias, applies in self._curves:
            attention = bias.at(self._positions[applies])
            expected[applies] = attention * self.clicks[applies].sum() / (attention.sum() or 1)
        return expected

    def reordered(self, scores: np.ndarray) -> Reordering:
        """Returns the effect of giving each request's top slots to its highest scores.

        Rows with equal scores count as if they were shuffled, so each gets the mean attention of
        the slots that they share.
        """
        scores = scores[self._is_used]
        row_in_slot = np.lexsort((-scores, self._requests))
        # A tie is a request's rows with one score. Most ties hold a single row.
        tie_of_slot = changes(self._requests[row_in_slot], scores[row_in_slot]).cumsum() - 1
        tie_of_row = np.empty_like(tie_of_slot)
        tie_of_row[row_in_slot] = tie_of_slot
        tie_sizes = np.bincount(tie_of_slot)

        click_gains = np.zeros(len(scores))
        attention_grads = []
        for bias, applies in self._curves:
            logged_attention = bias.at(self._positions)
            slot_attention = bias.at(self._slots)
            tie_attention = np.bincount(tie_of_slot, slot_attention) / tie_sizes
            weights = tie_attention[tie_of_row] / logged_attention
            click_gains[applies] = weights[applies] - 1

            # A weighted click grows with the attention where it arrives, and shrinks with the
            # attention where it leaves. So a bucket's gradient is the difference of the two sums.
            clicks = np.where(applies, self.clicks, 0.0)
            tie_unbiased_clicks = np.bincount(tie_of_row, clicks / logged_attention) / tie_sizes
            slot_clicks = tie_unbiased_clicks[tie_of_slot] * slot_attention
            bucket_count = len(bias.attention)
            arriving = np.bincount(bias.buckets(self._slots), slot_clicks, bucket_count)
            leaving = np.bincount(bias.buckets(self._positions), clicks * weights, bucket_count)
            attention_grads.append(arriving - leaving)
        return Reordering(click_gains, np.concatenate(attention_grads))


class ClickLift:
    """A `ClickLift` adds up the effects of one order on a split's requests, a chunk at a time."""

    def __init__(self, attention: PositionAttention) -> None:
        curves = [attention.new, attention.familiar] if attention.familiar else [attention.new]
        self._covariances = [curve.covariance for curve in curves]
        self._attention_grad = np.zeros(sum(len(covariance) for covariance in self._covariances))
        self._user_sums: list[np.ndarray] = []  # Their columns are: user, clicks, gained clicks.
        self._expected_gain_variance = 0.0

    def add(self, logged: LoggedRequests, reordering: Reordering) -> None:
        """Adds one chunk of requests, and the effect of the order on them."""
        users, user_indices = np.unique(logged.users, return_inverse=True)
        clicks = np.bincount(user_indices, logged.clicks)
        gains = np.bincount(user_indices, logged.clicks * reordering.click_gains)
        self._user_sums.append(np.column_stack([users, clicks, gains]))
        self._attention_grad += reordering.attention_grad

        chances = np.minimum(logged.expected_clicks(), 1)
        click_variances = chances * (1 - chances)
        self._expected_gain_variance += float(click_variances @ reordering.click_gains**2)

    def estimate(self) -> Difference | None:
        """Returns the lift with its two sources of variance, or None if there are no clicks.

        One source is the sample of users. A user's influence on the lift is
        (their gained clicks − lift · their clicks) / all clicks. The other source is the fit of the
        attention, whose variance is gᵀ Σ g by the delta method. Here g is the lift's gradient with
        respect to a curve's log attention, and Σ is the covariance of that.
        """
        users, clicks, gains = np.concatenate(self._user_sums).T
        total_clicks = clicks.sum()
        if not total_clicks:
            return None
        lift = gains.sum() / total_clicks

        _, user_indices = np.unique(users, return_inverse=True)  # A user may be in several chunks.
        influences = np.bincount(user_indices, gains - lift * clicks) / total_clicks
        user_variance = variance_of_users(influences)
        # A click far down the page has a large weight. A sample that happens to hold none would
        # look surer than it is. So the variance is at least what it would be if each row were
        # clicked independently, with the chance that `expected_clicks` gives it.
        min_variance = self._expected_gain_variance / total_clicks**2
        user_variance = user_variance._replace(value=max(user_variance.value, min_variance))

        curve_ends = np.cumsum([len(covariance) for covariance in self._covariances])
        curve_grads = np.split(self._attention_grad / total_clicks, curve_ends[:-1])
        attention_variance = sum(
            grad @ covariance @ grad
            for grad, covariance in zip(curve_grads, self._covariances, strict=True)
        )
        variances = (user_variance, Variance("attention", attention_variance, math.inf))
        return Difference(float(lift), variances)
