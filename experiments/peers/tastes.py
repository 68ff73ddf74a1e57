"""These features say whether a candidate was clicked by users with the taste of the scored user.

They are co-clicks of low rank, which also relate items that few users have had together. At the
start of each *period*, an SVD of the known clicks and behaviour gives each user and item a vector.
An event then has two *tastes*, each of length 1. The lasting one is its user's vector, and the
recent one is the sum of the vectors of the user's latest items. A candidate's known clicks and
impressions count by the dot product of their taste with that of the scored row.

The shapes' letters are B for a period's rows, U for the users, I for the items' codes, L for the
lists that were shown, and D for a vector's width.
"""

from collections import defaultdict
from collections.abc import Callable

import numpy as np
from scipy import sparse

from bst_jax.core.batch import FIRST_CODE, IDENTITY, PADDING, WHOLE_SHARE
from bst_jax.data.draws import first_not_below
from bst_jax.data.store.indexes import changes
from experiments.peers.features import Columns
from experiments.peers.known_events import Entries, KnownEvents

RANK = 32
PERIODS_IN_TRAINING = 16
EARLIER_PERIODS = 3  # A candidate's events count from this many periods before the current one.
LATEST_ITEMS = 30
_POWER_ITERATIONS = 4

Taste = Callable[[np.ndarray], np.ndarray]  # It turns rows of the store into [rows, D].


class Tastes:
    """`Tastes` compute these features for any rows of a log's store."""

    def __init__(self, events: KnownEvents) -> None:
        store = events.store
        self._events = events
        self._store = store
        self._code_count = store.item_count + FIRST_CODE
        training = store.schema.splits["train"]
        self._start = training.start
        self._period = (training.end - training.start) // PERIODS_IN_TRAINING + 1

        # A user's events of one time share their latest items, which are kept once for them all.
        starts_list = changes(store.users, store.times)
        self._list_numbers = starts_list.cumsum() - 1
        latest = events.latest(IDENTITY, np.flatnonzero(starts_list), LATEST_ITEMS)
        lists, slots = np.nonzero(latest != PADDING)
        self._latest_LI = self._item_matrix(lists, latest[lists, slots], len(latest))

    def columns(self, rows: np.ndarray) -> Columns:
        """Returns the features of these rows, by name."""
        columns: Columns = defaultdict(lambda: np.zeros(len(rows), np.float32))
        periods = (self._store.times[rows] - self._start) // self._period
        for period in np.unique(periods):
            in_period = periods == period
            start = self._start + period * self._period
            for name, values_B in self._period_columns(rows[in_period], start).items():
                columns[name][in_period] = values_B
        return dict(columns)

    def similar_sums(
        self, entries: Entries, rows: np.ndarray, taste: Taste
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns two sums of the known entries of each row's item: by like taste, and plain."""
        order = np.lexsort((entries.known_at, self._store.items[entries.keys]))
        entry_rows, known_at, weights = (column[order] for column in entries)
        entry_items = self._store.items[entry_rows]
        items_B = self._store.items[rows]
        starts_B = entry_items.searchsorted(items_B, "left")
        ends_B = entry_items.searchsorted(items_B, "right")
        stops_B = first_not_below(known_at, starts_B, ends_B, self._store.times[rows])

        def sums(values: np.ndarray) -> np.ndarray:
            # The sums are of whole numbers, so no rounding error carries a later entry into them.
            sums_before = np.zeros((len(values) + 1, *values.shape[1:]), np.int64)
            sums_before[1:] = values
            sums_before.cumsum(0, out=sums_before)
            return (sums_before[stops_B] - sums_before[starts_B]) / WHOLE_SHARE

        taste_sums_BD = sums(taste(entry_rows) * weights[:, None].astype(np.float32))
        return (taste_sums_BD * taste(rows)).sum(1), sums(weights)

    def _period_columns(self, rows: np.ndarray, start: int) -> Columns:
        """Returns the features of the rows of the period that begins at `start`."""
        users_UD, items_ID = self._vectors(start)

        def lasting(rows: np.ndarray) -> np.ndarray:
            return users_UD[self._store.users[rows]]

        def recent(rows: np.ndarray) -> np.ndarray:
            lists, indices = np.unique(self._list_numbers[rows], return_inverse=True)
            return _unit_rows(self._latest_LI[lists] @ items_ID)[indices]

        window = (start - EARLIER_PERIODS * self._period, start + self._period)
        clicks = self._events.clicks.known_between(*window)
        impressions = self._events.impressions.known_between(*window)
        candidates_BD = items_ID[self._store.codes(IDENTITY, rows)]
        columns: dict[str, np.ndarray] = {}
        for name, taste in {"lasting taste": lasting, "recent taste": recent}.items():
            similar_clicks_B, clicks_B = self.similar_sums(clicks, rows, taste)
            similar_shown_B, shown_B = self.similar_sums(impressions, rows, taste)
            excess_B = similar_clicks_B - similar_shown_B * (clicks_B + 1) / (shown_B + 1)
            columns |= {
                f"{name}, excess per click": excess_B / (clicks_B + 10),
                f"{name}, significance of the excess": excess_B / np.sqrt(clicks_B + 3),
                f"{name}, likeness of the clickers": similar_clicks_B / (clicks_B + 5),
                f"{name}, cosine": (candidates_BD * taste(rows)).sum(1),
            }
        return columns

    def _vectors(self, time: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the vectors [U, D] and [I, D], from what was known before this time."""
        known = self._events.clicks_and_behaviour
        rows = known.keys[known.known_at < time]
        items = self._store.codes(IDENTITY, rows)
        clicks_UI = self._item_matrix(self._store.users[rows], items, self._store.user_count).sign()
        # Without these weights, the busiest users and the most popular items would fill the rank.
        user_counts_U = clicks_UI.sum(1)
        user_weights_U = (user_counts_U > 1) * (user_counts_U + 1) ** -0.5
        item_weights_I = (clicks_UI.sum(0) + 10) ** -0.3
        weighted_UI = (clicks_UI * user_weights_U[:, None] * item_weights_I).tocsr()
        # The first singular vector tells only popularity.
        basis_ID = _right_singular_vectors(weighted_UI, RANK + 1)[:, 1:]
        users_UD = weighted_UI @ basis_ID
        items_ID = basis_ID * np.linalg.norm(users_UD, axis=0)
        return _unit_rows(users_UD), _unit_rows(items_ID)

    def _item_matrix(self, indices: np.ndarray, items: np.ndarray, height: int) -> sparse.csr_array:
        """Returns [height, I]: how often each item comes with each index."""
        ones = np.ones(len(items), np.float32)
        return sparse.csr_array((ones, (indices, items)), (height, self._code_count))


def _right_singular_vectors(matrix: sparse.csr_array, rank: int) -> np.ndarray:
    """Returns the leading ones as columns, by subspace iteration.

    Unlike ARPACK, it takes a matrix of any rank, such as the empty one at the start of a log.
    """
    basis = np.random.default_rng(0).standard_normal((matrix.shape[1], 2 * rank), np.float32)
    for _ in range(_POWER_ITERATIONS):
        basis, _ = np.linalg.qr(matrix.T @ (matrix @ basis))
    projected = matrix @ basis
    _, rotation = np.linalg.eigh(projected.T @ projected)
    return basis @ rotation[:, ::-1][:, :rank]


def _unit_rows(vectors: np.ndarray) -> np.ndarray:
    """Scales each row to length 1, but leaves one that is nearly 0 so."""
    return vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-3)
