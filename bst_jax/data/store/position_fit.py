"""Estimating a log's position bias.

The click rate by position will not do, since the old ranker put its best items first. So an item
is compared only with itself: given how many clicks it got in all, where were they? That is a
Poisson regression of the clicks on the position, with a fixed effect for each item.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from bst_jax.data.store.indexes import changes
from bst_jax.data.store.list_layout import (
    Impressions,
    Layout,
    has_fixed_order,
    layout_of,
    top_position,
)
from bst_jax.data.store.position_bias import PositionBias, is_position

_OWN_BUCKETS = 30  # The bucket of this position is the first to hold several.
_BUCKET_GROWTH = 1.2
_MOST_PAGED_POSITIONS = 500
_GROUP_ROWS = 256  # An item's appeal is taken to hold for so many of its impressions.
_SMOOTHNESSES = 10.0 ** np.arange(4, -3, -1)
_SLOPE_DEVIATION = 3.0  # the prior's standard deviation of k, where attention ≈ position ** k
_NEWTON_STEPS = 50
_LARGEST_ERROR = 0.3  # of `FittedBias.mean_log`
# If clicks are this many times as frequent below the top as at it, the column is no display
# position but an outcome, as a playback position is.
_LARGEST_RISE = 1.5
_Z95 = 1.96

_INSEPARABLE = "This log cannot separate position from appeal, since"
FIXED_ORDER = (
    f"{_INSEPARABLE} its items hardly ever change places with each other. Shuffle the order in a "
    "small share of the requests."
)
FEW_MOVES = (
    f"{_INSEPARABLE} too few of its clicked items were shown in several places. Log for longer, or "
    "shuffle the order in a small share of the requests."
)


class _Curve(NamedTuple):
    log_attention: np.ndarray  # by bucket, and 0 at the top
    covariance: np.ndarray
    evidence: float  # Laplace's approximation of the log marginal likelihood


class FittedBias(NamedTuple):
    """A position bias, and how far it can be trusted."""

    bias: PositionBias
    covariance: np.ndarray  # of the logarithms of its attention
    mean_log: float  # the mean logarithm of the attention, over the rows below the top
    error: float  # the standard error of that mean
    doubt: str = ""  # why the log cannot tell attention from appeal, if it cannot

    @property
    def is_precise(self) -> bool:
        return self.error <= _LARGEST_ERROR

    @property
    def falls(self) -> bool:
        """Whether the rows below the top surely get less attention than those at it."""
        return self.mean_log + _Z95 * self.error < 0

    def intervals(self) -> np.ndarray:
        """The ends of each bucket's 95% interval, as [buckets, 2]."""
        margins = _Z95 * np.sqrt(np.diag(self.covariance))
        return np.array(self.bias.attention)[:, None] * np.exp(margins[:, None] * [-1, 1])


def fit_position_bias(rows: Impressions, chosen: np.ndarray | bool = True) -> FittedBias | None:
    """The bias of the `chosen` rows. It is None if they have no clicks or no display positions.

    Where too few items were shown in several places, the whole fall of the click rate counts as
    attention. Any share of it that was left to the items would teach a model the old order.
    """
    kept = is_position(rows.positions) & (rows.positions >= top_position(rows.positions)) & chosen
    if not rows.labels[kept].any():
        return None
    layout = layout_of(rows)
    starts, depths = _bucket_starts(np.unique(layout.on_first_page))
    if len(starts) < 2:
        return None
    doubt = FIXED_ORDER if has_fixed_order(rows) else ""
    length_classes = _length_classes(rows.requests, layout)[kept]
    rows = rows.where(kept)
    buckets = np.searchsorted(starts[1:], layout.moved_to_first_page(rows.positions), "right")
    weights = _sampling_weights(rows, layout)
    below_top = np.bincount(buckets, weights, len(starts)) * (depths > 1)
    if not below_top.any():
        return None
    row_shares = below_top / below_top.sum()

    def fitted(groups: np.ndarray, doubt: str) -> FittedBias:
        curve = _fitted_curve(groups, buckets, rows.labels, weights, depths)
        bias = PositionBias(starts.tolist(), np.exp(curve.log_attention).tolist())
        mean_log = float(row_shares @ curve.log_attention)
        error = float(np.sqrt(row_shares @ curve.covariance @ row_shares))
        return FittedBias(bias, curve.covariance, mean_log, error, doubt)

    found = fitted(_item_groups(rows, length_classes), doubt)
    if not found.is_precise:  # Without groups by item, this is the click rate by position.
        found = fitted(length_classes, doubt or FEW_MOVES)
    if found.mean_log - _Z95 * found.error > np.log(_LARGEST_RISE):
        return None
    return _on_every_page(found, layout) if layout.has_pages else found


def _bucket_starts(positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first position of each bucket, and its depth: 1 for the top, 2 for the next one."""
    depths = [*range(1, min(len(positions), _OWN_BUCKETS) + 1)]
    while depths[-1] * _BUCKET_GROWTH <= len(positions):
        depths.append(int(depths[-1] * _BUCKET_GROWTH))
    return positions[np.array(depths) - 1], np.array(depths)


def _length_classes(requests: np.ndarray, layout: Layout) -> np.ndarray:
    """Classes of the rows' list lengths. A short list has only top positions, and few rivals."""
    if layout.lacks_rows:  # The rows that are left say more of the clicks than of the length.
        return np.zeros(len(requests), np.int64)
    return np.ceil(np.log2(np.bincount(requests)[requests])).astype(np.int64)


def _sampling_weights(rows: Impressions, layout: Layout) -> np.ndarray:
    """How many impressions each row stands for, scaled so that a click stands for one.

    A log's weights count only if it lacks rows. Otherwise they say what matters to its owner.
    """
    of_clicks = rows.weights[rows.labels == 1].mean()
    if layout.lacks_rows and of_clicks > 0:
        return rows.weights / of_clicks
    return np.ones(len(rows.weights))


def _on_every_page(first_page: FittedBias, layout: Layout) -> FittedBias:
    """The first page's curve, repeated. A user who asks for a page starts again at its top."""
    positions = layout.positions[:_MOST_PAGED_POSITIONS]
    buckets = first_page.bias.buckets(layout.moved_to_first_page(positions))
    bias = PositionBias(positions.tolist(), np.take(first_page.bias.attention, buckets).tolist())
    return first_page._replace(bias=bias, covariance=first_page.covariance[buckets][:, buckets])


def _item_groups(rows: Impressions, length_classes: np.ndarray) -> np.ndarray:
    """Numbers for the groups of rows that share an appeal: one item, list length and period.

    A headline loses its appeal while it sinks down the page, so a long life is cut into periods.
    """
    order = np.lexsort((rows.times, length_classes, rows.items))
    is_first = changes(rows.items[order], length_classes[order])
    places = np.arange(len(order))
    since_first = places - np.maximum.accumulate(places * is_first)
    groups = np.empty_like(order)
    groups[order] = np.cumsum(since_first % _GROUP_ROWS == 0) - 1
    return groups


def _fitted_curve(
    groups: np.ndarray,
    buckets: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray,
    depths: np.ndarray,
) -> _Curve:
    """The curve that best explains where each group's clicks fell.

    A prior pulls it towards a power of the depth, since deep positions have few clicks. How hard
    it pulls is chosen by the marginal likelihood, so a log with many clicks can have any curve.
    """
    clicks = labels * weights
    clicks_by_group = np.bincount(groups, clicks)
    (clicked,) = np.nonzero(clicks_by_group)
    shape = (len(clicks_by_group), len(depths))
    shown = sparse.csr_array((weights, (groups, buckets)), shape)[clicked]
    clicks_by_bucket = np.bincount(buckets, clicks, len(depths))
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
        cross_terms = (chances.T @ (chances * clicks_by_group[:, None])).toarray()
        precision = (np.diag(expected) - cross_terms + prior)[1:, 1:]  # the negative Hessian
        step = np.r_[0, np.linalg.solve(precision, gradient[1:])]
        if np.abs(step).max() < 1e-6:
            break
        theta += step / max(np.abs(step).max(), 1)  # A longer step could overshoot.

    log_determinants = np.linalg.slogdet(prior[1:, 1:])[1] - np.linalg.slogdet(precision)[1]
    covariance = np.pad(np.linalg.inv(precision), (1, 0))
    return _Curve(theta, covariance, log_posterior(theta) + log_determinants / 2)
