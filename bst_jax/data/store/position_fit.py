"""Estimating a log's position bias.

The click rate by position will not do, since the old ranker put its best items first. So an item
is compared only with itself: given how many clicks it got in all, where were they? That is a
Poisson regression of the clicks on the position, with a fixed effect for each item.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from bst_jax.data.store.indexes import changes
from bst_jax.data.store.position_bias import PositionBias, is_position

_OWN_BUCKETS = 30  # So many positions have a bucket each. Beyond them, the buckets grow.
_BUCKET_GROWTH = 1.2
_STRAY_SHARE = 0.01  # A position above the top has less than this share of the commonest's rows.
_GROUP_ROWS = 256  # An item's appeal is taken to hold for so many of its rows.
_SMOOTHNESSES = 10.0 ** np.arange(4, -3, -1)
_SLOPE_DEVIATION = 3.0  # of the prior on the power by which attention falls
_NEWTON_STEPS = 50
_LARGEST_ERROR = 0.3  # in the logarithm of the attention, at the median row's position
_LARGEST_RISE = 1.5  # A column whose clicks rise more is an outcome, as a playback position is.
_FEWEST_PAIRS = 100
_FEWEST_SWAPS = 0.01  # as a share of the times that two neighbours meet again


class Impressions(NamedTuple):
    """Some training rows, with those of each request next to each other."""

    items: np.ndarray
    times: np.ndarray
    requests: np.ndarray  # numbered from 0
    positions: np.ndarray
    labels: np.ndarray


class _Curve(NamedTuple):
    log_attention: np.ndarray  # by bucket, and 0 at the top
    covariance: np.ndarray
    evidence: float  # Laplace's approximation of the log marginal likelihood


class FittedBias(NamedTuple):
    """A position bias, and how far it can be trusted."""

    bias: PositionBias
    covariance: np.ndarray  # of the logarithms of its attention
    middle: int  # the bucket of the median row, or else the second one
    doubt: str = ""  # why the log cannot tell attention from appeal, if it cannot

    @property
    def is_precise(self) -> bool:
        return bool(np.sqrt(self.covariance[self.middle, self.middle]) <= _LARGEST_ERROR)

    @property
    def falls(self) -> bool:
        """Whether the median row surely gets less attention than the top one."""
        return bool(self.intervals()[self.middle, 1] < 1)

    def intervals(self) -> np.ndarray:
        """The ends of each bucket's 95% interval, as [buckets, 2]."""
        margins = 1.96 * np.sqrt(np.diag(self.covariance))
        return np.array(self.bias.attention)[:, None] * np.exp(margins[:, None] * [-1, 1])


def fit_position_bias(rows: Impressions, chosen: np.ndarray | bool = True) -> FittedBias | None:
    """The bias of the `chosen` rows. None if they lack clicks, or what could be display positions.

    Where too few items change places, the whole fall of the click rate counts as attention. Any
    share of it that was left to the items would teach a model the old order.
    """
    doubt = "its items hardly ever change places with each other" if _has_fixed_order(rows) else ""
    kept = is_position(rows.positions) & chosen
    sizes = _size_classes(rows.requests)[kept]
    rows = Impressions(*(column[kept] for column in rows))
    starts, depths = _bucket_starts(rows.positions)
    if len(starts) < 2 or not rows.labels.any():
        return None
    buckets = np.searchsorted(starts[1:], rows.positions, "right")
    middle = max(int(np.median(buckets)), 1)

    def fitted(groups: np.ndarray, doubt: str) -> FittedBias:
        curve = _fitted_curve(groups, buckets, rows.labels, depths)
        bias = PositionBias(starts.tolist(), np.exp(curve.log_attention).tolist())
        return FittedBias(bias, curve.covariance, middle, doubt)

    found = fitted(_item_groups(rows, sizes), doubt)
    if not found.is_precise:
        found = fitted(sizes, doubt or "too few of its clicked items were shown in several places")
    return found if found.intervals()[middle, 0] <= _LARGEST_RISE else None


def top_position(positions: np.ndarray) -> float:
    """The lowest position that is no stray, such as 0 or 1. It is NaN if no row has any."""
    values, counts = np.unique(positions[is_position(positions)], return_counts=True)
    return values[counts >= _STRAY_SHARE * counts.max()][0] if len(values) else np.nan


def _bucket_starts(positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first position of each bucket, and its depth: 1 for the top, 2 for the next one."""
    values = np.unique(positions[positions >= top_position(positions)])
    depths = [*range(1, min(len(values), _OWN_BUCKETS) + 1)]
    while depths and depths[-1] * _BUCKET_GROWTH <= len(values):
        depths.append(int(depths[-1] * _BUCKET_GROWTH))
    return values[np.array(depths, int) - 1], np.array(depths)


def _size_classes(requests: np.ndarray) -> np.ndarray:
    """Classes of the rows' list lengths. A short list has only top positions, and few rivals."""
    return np.ceil(np.log2(np.bincount(requests)[requests])).astype(np.int64)


def _item_groups(rows: Impressions, sizes: np.ndarray) -> np.ndarray:
    """Numbers for the groups of rows that share an appeal: one item, list length and period.

    A headline loses its appeal while it sinks down the page, so a long life is cut into periods.
    """
    order = np.lexsort((rows.times, sizes, rows.items))
    is_first = changes(rows.items[order], sizes[order])
    places = np.arange(len(order))
    since_first = places - np.maximum.accumulate(places * is_first)
    groups = np.empty_like(order)
    groups[order] = np.cumsum(since_first % _GROUP_ROWS == 0) - 1
    return groups


def _has_fixed_order(rows: Impressions) -> bool:
    """Whether neighbours that meet again nearly always come in the same order.

    An item's position then follows from the list's other items, and so does its competition.
    """
    order = np.lexsort((rows.positions, rows.requests))
    items = rows.items[order].astype(np.int64)
    are_neighbours = (np.diff(rows.requests[order]) == 0) & (np.diff(items) != 0)
    upper = items[:-1][are_neighbours]
    lower = items[1:][are_neighbours]
    keys = np.minimum(upper, lower) * (items.max() + 1) + np.maximum(upper, lower)
    _, pairs, meetings = np.unique(keys, return_inverse=True, return_counts=True)
    ascending = np.bincount(pairs, upper < lower, len(meetings))
    swaps = np.minimum(ascending, meetings - ascending).sum()
    repeats = (meetings - 1).sum()
    return bool(repeats >= _FEWEST_PAIRS and swaps < _FEWEST_SWAPS * repeats)


def _fitted_curve(
    groups: np.ndarray, buckets: np.ndarray, labels: np.ndarray, depths: np.ndarray
) -> _Curve:
    """The curve that best explains where each group's clicks fell.

    A prior pulls it towards a power of the depth, since deep positions have few clicks. How hard
    it pulls is chosen by the marginal likelihood, so a log with many clicks can have any curve.
    """
    clicks_by_group = np.bincount(groups, labels)
    (clicked,) = np.nonzero(clicks_by_group)
    shape = (len(clicks_by_group), len(depths))
    shown = sparse.csr_array((np.ones(len(groups)), (groups, buckets)), shape)[clicked]
    clicks_by_bucket = np.bincount(buckets, labels, len(depths))
    curves = [
        _most_likely(shown, clicks_by_group[clicked], clicks_by_bucket, _prior(depths, smoothness))
        for smoothness in _SMOOTHNESSES
    ]
    return max(curves, key=lambda curve: curve.evidence)


def _prior(depths: np.ndarray, smoothness: float) -> np.ndarray:
    """The precision matrix of a prior under which the slope over log depth is a random walk."""
    steps = np.diff(np.log(depths))
    slopes = np.diff(np.eye(len(depths)), axis=0) / steps[:, None]
    bends = np.diff(slopes, axis=0) / np.sqrt((steps[1:] + steps[:-1]) / 2)[:, None]
    return smoothness * bends.T @ bends + np.outer(slopes[0], slopes[0]) / _SLOPE_DEVIATION**2


def _most_likely(
    shown: sparse.csr_array,
    clicks_by_group: np.ndarray,
    clicks_by_bucket: np.ndarray,
    prior: np.ndarray,
) -> _Curve:
    """Newton's method on the log attention θ, with θ[0] = 0. `shown` counts rows by group, bucket.

    It maximises Σ_bucket clicks · θ − Σ_group clicks · log(shown @ exp θ) − θ · prior · θ / 2.
    """

    def log_posterior(theta: np.ndarray) -> float:
        likelihood = clicks_by_bucket @ theta - clicks_by_group @ np.log(shown @ np.exp(theta))
        return likelihood - theta @ prior @ theta / 2

    theta = np.zeros(len(prior))
    for _ in range(_NEWTON_STEPS):
        noticed = shown * np.exp(theta)
        chances = noticed / noticed.sum(1)[:, None]  # of a group's click to fall in each bucket
        expected = clicks_by_group @ chances
        gradient = clicks_by_bucket - expected - prior @ theta
        overlap = (chances.T @ (chances * clicks_by_group[:, None])).toarray()
        precision = (np.diag(expected) - overlap + prior)[1:, 1:]
        step = np.r_[0, np.linalg.solve(precision, gradient[1:])]
        if np.abs(step).max() < 1e-6:
            break
        theta += step / max(np.abs(step).max(), 1)  # A longer step could overshoot.

    volume = np.linalg.slogdet(prior[1:, 1:])[1] - np.linalg.slogdet(precision)[1]
    covariance = np.pad(np.linalg.inv(precision), (1, 0))
    return _Curve(theta, covariance, log_posterior(theta) + volume / 2)
