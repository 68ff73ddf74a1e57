"""This module estimates a log's position bias: how attention falls with the display position.

The click rate by position will not do, since the old ranker put its best items first. So an item
is compared only with itself: given how many clicks it got in all, where were they? That is a
Poisson regression of the clicks on the position, with a fixed effect for each item.

The *attention* is the chance that a user notices a position, relative to the top. An item's
*appeal* is its chance of a click at the top.

A position's *depth* is 1 for the top, 2 for the next one, and so on. A *group* is a set of rows
that are taken to have the same appeal, such as an item's impressions in one period.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import scipy

from bst_jax.data.store.indexes import changes
from bst_jax.data.store.list_layout import (
    Impressions,
    Layout,
    detect_layout,
    has_fixed_order,
    top_position,
)
from bst_jax.data.store.position_bias import PositionBias, is_position

# At smaller depths, each position has a bucket to itself. From this depth on, each bucket starts
# deeper than the one before by the factor _BUCKET_GROWTH.
_FIRST_SHARED_DEPTH = 30
_BUCKET_GROWTH = 1.2
_MAX_PAGED_POSITIONS = 500  # In a log with pages, deeper positions share the last one's attention.
_GROUP_ROWS = 256  # An item's appeal is taken to hold for this many of its impressions.
_SMOOTHNESSES = 10.0 ** np.arange(4, -3, -1)  # These strengths of the prior are tried.
_SLOPE_DEVIATION = 3.0  # the prior's standard deviation of k, where attention ≈ position ** k
_MAX_NEWTON_STEPS = 50
_MAX_ERROR = 0.3  # A fit is precise if the standard error of its `mean_log` is at most this.
# If clicks are this many times as frequent below the top as at it, the column cannot be a display
# position. It is then an outcome, such as how far a video was played.
_MAX_RISE = 1.5
_Z95 = 1.96  # A 95% interval reaches this many standard errors to each side.

_INSEPARABLE = "This log cannot separate position from appeal, since"
FIXED_ORDER = (
    f"{_INSEPARABLE} its items hardly ever change places with each other. Shuffle the order in a "
    "small share of the requests."
)
FEW_MOVES = (
    f"{_INSEPARABLE} too few of its clicked items were shown in several places. Log for longer, or "
    "shuffle the order in a small share of the requests."
)


class _Buckets(NamedTuple):
    """These are the buckets into which the positions are grouped."""

    starts: np.ndarray  # the first position of each
    depths: np.ndarray  # the depth of that position


class _Curve(NamedTuple):
    """A `_Curve` is the result of one regression."""

    log_attention: np.ndarray  # by bucket, and 0 at the top
    covariance: np.ndarray
    evidence: float  # Laplace's approximation of the log marginal likelihood


class FittedBias(NamedTuple):
    """A `FittedBias` is a position bias, together with how far it can be trusted."""

    bias: PositionBias
    covariance: np.ndarray  # between the logarithms of its buckets' attention
    mean_log: float  # the mean logarithm of the attention, over the rows below the top
    error: float  # the standard error of that mean
    doubt: str = ""  # why the log cannot tell attention from appeal, if it cannot

    @property
    def is_precise(self) -> bool:
        """This is True if the rows say enough about the overall fall of the attention."""
        return self.error <= _MAX_ERROR

    @property
    def falls(self) -> bool:
        """This is True if the rows below the top surely get less attention than those at it."""
        return self.mean_log + _Z95 * self.error < 0

    def intervals(self) -> np.ndarray:
        """Returns the ends of the 95% interval of each bucket's attention, as [buckets, 2]."""
        margins = _Z95 * np.sqrt(np.diag(self.covariance))
        return np.array(self.bias.attention)[:, None] * np.exp(margins[:, None] * [-1, 1])


def fit_position_bias(rows: Impressions, chosen: np.ndarray | bool = True) -> FittedBias | None:
    """Estimates the position bias from the rows that the mask `chosen` picks, or from all.

    Where too few items were shown in several places, the whole fall of the click rate counts as
    attention. Any share of it that was left to the items would teach a model the old order.

    Returns:
        The bias. It is None if the rows have no clicks, if they have fewer than two positions, or
        if clicks rise so much with the position that it cannot be a display position.
    """
    top = top_position(rows.positions)
    is_used = is_position(rows.positions) & (rows.positions >= top) & chosen
    if not rows.labels[is_used].any():
        return None

    # The layout, the order and the lengths of the lists are judged by all their rows.
    layout = detect_layout(rows)
    starts, depths = _make_buckets(np.unique(layout.on_first_page))
    if len(starts) < 2:
        return None
    doubt = FIXED_ORDER if has_fixed_order(rows) else ""
    length_classes = _length_classes(rows.requests, layout)[is_used]

    rows = rows.where(is_used)
    buckets = np.searchsorted(starts[1:], layout.moved_to_first_page(rows.positions), "right")
    weights = _sampling_weights(rows, layout)
    rows_below_top = np.where(depths > 1, np.bincount(buckets, weights, len(starts)), 0)
    if not rows_below_top.any():
        return None
    bucket_shares = rows_below_top / rows_below_top.sum()

    def fit(groups: np.ndarray, doubt: str) -> FittedBias:
        curve = _fit_curve(groups, buckets, rows.labels, weights, depths)
        bias = PositionBias(starts.tolist(), np.exp(curve.log_attention).tolist())
        mean_log = float(bucket_shares @ curve.log_attention)
        error = float(np.sqrt(bucket_shares @ curve.covariance @ bucket_shares))
        return FittedBias(bias, curve.covariance, mean_log, error, doubt)

    fitted = fit(_item_groups(rows, length_classes), doubt)
    if not fitted.is_precise:
        # Without groups by item, the fit gives the click rate by position.
        fitted = fit(length_classes, doubt or FEW_MOVES)
    if fitted.mean_log - _Z95 * fitted.error > np.log(_MAX_RISE):
        return None
    return _repeat_on_every_page(fitted, layout) if layout.has_pages else fitted


def _make_buckets(positions: np.ndarray) -> _Buckets:
    """Groups the distinct positions, which ascend from the top, into buckets."""
    depths = list(range(1, min(len(positions), _FIRST_SHARED_DEPTH) + 1))
    while depths[-1] * _BUCKET_GROWTH <= len(positions):
        depths.append(int(depths[-1] * _BUCKET_GROWTH))
    return _Buckets(starts=positions[np.array(depths) - 1], depths=np.array(depths))


def _length_classes(requests: np.ndarray, layout: Layout) -> np.ndarray:
    """Returns a class for the length of each row's list: 1, 2, 3 to 4, 5 to 8, and so on.

    A short list has only top positions, and few rivals. So rows are compared only within a class.
    """
    if layout.lacks_rows:  # A sampled list's length reflects its clicks, not what was shown.
        return np.zeros(len(requests), np.int64)
    list_lengths = np.bincount(requests)[requests]
    return np.ceil(np.log2(list_lengths)).astype(np.int64)


def _sampling_weights(rows: Impressions, layout: Layout) -> np.ndarray:
    """Returns how many impressions each row stands for, scaled so that a click stands for one.

    A log's weights count only if it lacks rows. In a complete log they express importance, not
    sampling, and every row gets 1.
    """
    mean_click_weight = rows.weights[rows.labels == 1].mean()
    if layout.lacks_rows and mean_click_weight > 0:
        return rows.weights / mean_click_weight
    return np.ones(len(rows.weights))


def _repeat_on_every_page(first_page: FittedBias, layout: Layout) -> FittedBias:
    """Gives every page the first one's curve, since a user starts again at the top of each."""
    positions = layout.positions[:_MAX_PAGED_POSITIONS]
    buckets = first_page.bias.buckets(layout.moved_to_first_page(positions))
    bias = PositionBias(positions.tolist(), np.take(first_page.bias.attention, buckets).tolist())
    return first_page._replace(bias=bias, covariance=first_page.covariance[buckets][:, buckets])


def _item_groups(rows: Impressions, length_classes: np.ndarray) -> np.ndarray:
    """Returns each row's group. A group has one item, one class of list length and one period.

    A headline loses its appeal while it sinks down the page, so an item's impressions are cut
    into periods of _GROUP_ROWS rows.
    """
    order = np.lexsort((rows.times, length_classes, rows.items))
    starts_item_and_class = changes(rows.items[order], length_classes[order])
    indexes = np.arange(len(order))
    first_indexes = np.maximum.accumulate(np.where(starts_item_and_class, indexes, 0))
    starts_group = (indexes - first_indexes) % _GROUP_ROWS == 0
    groups = np.empty_like(order)
    groups[order] = np.cumsum(starts_group) - 1
    return groups


def _fit_curve(
    groups: np.ndarray,
    buckets: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray,
    depths: np.ndarray,
) -> _Curve:
    """Returns the curve that best explains where each group's clicks fell.

    A prior pulls it towards a power of the depth, since deep positions have few clicks. How hard
    it pulls is chosen by the marginal likelihood, so a log with many clicks can have any curve.
    """
    clicks = labels * weights
    clicks_by_group = np.bincount(groups, clicks)
    clicked = np.flatnonzero(clicks_by_group)  # A group without clicks says nothing.
    shape = (len(clicks_by_group), len(depths))
    shown = scipy.sparse.csr_array((weights, (groups, buckets)), shape)[clicked]
    clicks_by_bucket = np.bincount(buckets, clicks, len(depths))
    curves = []
    for smoothness in _SMOOTHNESSES:
        prior = _prior_precision(depths, smoothness)
        curves.append(_maximise_posterior(shown, clicks_by_group[clicked], clicks_by_bucket, prior))
    return max(curves, key=lambda curve: curve.evidence)


def _prior_precision(depths: np.ndarray, smoothness: float) -> np.ndarray:
    """Returns the precision matrix of a Gaussian prior on the log attention θ.

    Under it, the slope of θ over the log depth is a random walk. The more `smoothness`, the closer
    θ stays to a straight line, which is a power of the depth.
    """
    # `slopes @ θ` are the first differences of θ, and `bends @ θ` are the second ones.
    steps = np.diff(np.log(depths))
    slopes = np.diff(np.eye(len(depths)), axis=0) / steps[:, None]
    bends = np.diff(slopes, axis=0) / np.sqrt((steps[1:] + steps[:-1]) / 2)[:, None]
    first_slope_precision = np.outer(slopes[0], slopes[0]) / _SLOPE_DEVIATION**2
    return smoothness * bends.T @ bends + first_slope_precision


def _maximise_posterior(
    shown: scipy.sparse.csr_array,
    clicks_by_group: np.ndarray,
    clicks_by_bucket: np.ndarray,
    prior: np.ndarray,
) -> _Curve:
    """Finds the most probable log attention θ by Newton's method, with θ[0] fixed at 0.

    It maximises Σ_bucket clicks · θ − Σ_group clicks · log(shown @ exp θ) − θ · prior · θ / 2.

    Args:
        shown: The number of impressions, as a matrix of groups by buckets.
        clicks_by_group: The number of clicks in each group.
        clicks_by_bucket: The number of clicks in each bucket.
        prior: The precision matrix of the prior on θ.
    """

    def log_posterior(theta: np.ndarray) -> float:
        likelihood = clicks_by_bucket @ theta - clicks_by_group @ np.log(shown @ np.exp(theta))
        return likelihood - theta @ prior @ theta / 2

    theta = np.zeros(len(prior))
    for _ in range(_MAX_NEWTON_STEPS):
        noticed = shown * np.exp(theta)
        # These are the chances that a click of a group falls into each bucket.
        chances = noticed / noticed.sum(1)[:, None]
        expected = clicks_by_group @ chances
        gradient = clicks_by_bucket - expected - prior @ theta
        cross_terms = (chances.T @ (chances * clicks_by_group[:, None])).toarray()
        precision = (np.diag(expected) - cross_terms + prior)[1:, 1:]  # the negative Hessian
        step = np.r_[0, np.linalg.solve(precision, gradient[1:])]
        if np.abs(step).max() < 1e-6:
            break
        theta += step / max(np.abs(step).max(), 1)  # A longer step could overshoot.

    log_determinants = np.linalg.slogdet(prior[1:, 1:])[1] - np.linalg.slogdet(precision)[1]
    covariance = np.pad(np.linalg.inv(precision), (1, 0))
    return _Curve(theta, covariance, log_posterior(theta) + log_determinants / 2)
