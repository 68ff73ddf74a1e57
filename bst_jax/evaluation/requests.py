"""This module measures how well a model orders a split's requests, beside its rivals.

A request is the list of items that a user was shown at one time. A rival is a rule of
`request_rules.py`, or another model. The metrics of one request are in `request_metrics.py`. Here
they are averaged, with intervals, and broken down by *slice*, such as new users. The *click lift*
estimates the change in clicks if the requests had been displayed in a ranker's order. A *ranker* is
the model or a rival.

In the names of arrays, R counts requests, U users, and N the metrics in NAMES.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from bst_jax.core.chunks import row_chunks, row_numbers
from bst_jax.data.batches.examples import Split
from bst_jax.data.batches.histories import Histories
from bst_jax.evaluation.attention import PositionAttention
from bst_jax.evaluation.click_lift import ClickLift, LoggedRequests
from bst_jax.evaluation.request_metrics import NAMES, by_request, sum_by_key
from bst_jax.evaluation.request_rules import rule_scores
from bst_jax.evaluation.request_slices import Slices
from bst_jax.evaluation.statistics import Estimate, interval_by_user

CLICK_LIFT = "click_lift"
_MODEL = "model"  # the model's name among the rankers
_RIVAL = "rival"  # the name of the one rival in `gains_over`


class Scores(NamedTuple):
    """These are a ranker's two scores of each row. They are one array if it reads no position."""

    logged: np.ndarray  # with each row at its logged display position
    served: np.ndarray  # with each row at the top position; these give the order when serving

    @property
    def reads_positions(self) -> bool:
        """Whether the two scores can differ."""
        return self.served is not self.logged

    def in_chunk(self, chunk: slice) -> "Scores":
        """Returns the scores of some of the rows."""
        logged = self.logged[chunk]
        return Scores(logged, self.served[chunk] if self.reads_positions else logged)


class Requests:
    """`Requests` measures scores on the requests of a split. A log without request ids has none.

    It reads a chunk of whole requests at a time, and keeps only sums for each user and slice. Only
    the requests with both a positive and a negative row count.
    """

    def __init__(self, split: Split, rows: int | None = None) -> None:
        """Takes the requests among the split's first `rows` examples, or all of them."""
        self._split = split
        self._store = split.store
        self._chunks: list[slice] = []
        if self._store.schema.has_requests:
            # Each chunk's end moves on to the end of the request that it would cut.
            edges = split.request_edges
            plain_ends = [chunk.stop for chunk in row_chunks(rows or len(split))]
            ends = np.unique(edges[edges.searchsorted(plain_ends)])
            self._chunks = [slice(start, stop) for start, stop in pairwise([0, *ends.tolist()])]

    def summary(self, scores: np.ndarray) -> dict:
        """Returns {"requests": the mean metrics and the count}, or {} if no request counts."""
        count = 0
        sums_N = np.zeros(len(NAMES))
        for chunk in self._chunks:
            labels, requests = self._labels_and_requests(chunk)
            _, metrics_RN = _metric_table(labels, scores[chunk], requests)
            count += len(metrics_RN)
            sums_N += metrics_RN.sum(0)
        return {"requests": _means(sums_N, count)} if count else {}

    def measure(
        self,
        scores: Scores,
        histories: Histories,
        attention: PositionAttention | None,
        lengths: np.ndarray,
    ) -> dict:
        """Returns what `summary` does, with intervals, the baseline rules and the slices.

        Args:
            scores: The model's scores of the split's examples.
            histories: The log's histories, which the rules read.
            attention: How likely users are to notice each display position. The click lift is
                estimated only if it is given, and its `doubt` is empty.
            lengths: The length of each example's history.
        """

        def rules(chunk: slice) -> dict[str, Scores]:
            by_rule = rule_scores(histories, self._split.rows(row_numbers(chunk)))
            return {name: Scores(values, values) for name, values in by_rule.items()}

        entry = self._compare(scores, rules, histories, attention, lengths)
        return {"requests": entry} if entry else {}

    def gains_over(
        self,
        scores: Scores,
        rival: Scores,
        histories: Histories,
        attention: PositionAttention | None,
    ) -> dict:
        """Returns the intervals of the model's paired gains over another model, as for a rule."""
        entry = self._compare(
            scores, lambda chunk: {_RIVAL: rival.in_chunk(chunk)}, histories, attention
        )
        if not entry:
            return {}
        rival_entry = entry["baselines"][_RIVAL]
        return {
            key: rival_entry[key] for key in ("model_gain", "served_gain") if key in rival_entry
        }

    def _compare(
        self,
        scores: Scores,
        rivals_in_chunk: Callable[[slice], dict[str, Scores]],
        histories: Histories,
        attention: PositionAttention | None,
        history_lengths: np.ndarray | None = None,
    ) -> dict:
        """Returns the model's and its rivals' metrics, with slices if the lengths are given."""
        user_sums = _UserSums()
        slices = Slices(self._store)
        lifts = _Lifts(attention, histories) if attention and not attention.doubt else None
        for chunk in self._chunks:
            rows = self._split.rows(row_numbers(chunk))
            labels, requests = self._labels_and_requests(chunk)
            rivals = rivals_in_chunk(chunk)
            rankers = {_MODEL: scores.in_chunk(chunk)} | rivals

            # Each request is represented by its first positive, which is the same for all rankers.
            logged = {}
            served = {}
            for name, ranker_scores in rankers.items():
                positives, logged[name] = _metric_table(labels, ranker_scores.logged, requests)
                served[name] = logged[name]
                if ranker_scores.reads_positions:
                    _, served[name] = _metric_table(labels, ranker_scores.served, requests)

            user_sums.add(self._store.users.take(rows[positives]), logged, served)
            if history_lengths is not None:
                lengths = history_lengths[chunk][positives]
                rival_metrics = {name: logged[name] for name in rivals}
                slices.add(rows[positives], lengths, logged[_MODEL], rival_metrics)
            if lifts:
                lifts.add(rows, requests, labels, rankers)
        if not user_sums.request_count:
            return {}

        entry = user_sums.entry(scores.reads_positions)
        if lifts:
            lifts.write_into(entry)
        if history_lengths is not None:
            entry["slices"] = slices.entries()
        return entry

    def _labels_and_requests(self, chunk: slice) -> tuple[np.ndarray, np.ndarray]:
        """Returns each example's main label, and the number of its request."""
        numbers = row_numbers(chunk)
        labels_by_name = self._split.outcomes(self._split.take(numbers))
        main_labels = next(iter(labels_by_name.values()))
        return main_labels, self._split.request_edges.searchsorted(numbers, "right")


def _metric_table(
    labels: np.ndarray, scores: np.ndarray, requests: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns what `by_request` does, but with the metrics as one [R, N] array."""
    positive_rows, values = by_request(labels, scores, requests)
    return positive_rows, np.column_stack([values[name] for name in NAMES])


def _means(sums_N: np.ndarray, count: int) -> dict:
    means = dict(zip(NAMES, (sums_N / count).tolist(), strict=True))
    return means | {"count": count}


class _UserSums:
    """This sums each user's request metrics, for each ranker's logged and served scores.

    The intervals need sums by user, because one user's requests are not independent.
    """

    def __init__(self) -> None:
        self.request_count = 0
        self._ranker_names: list[str] = []
        self._users_by_chunk: list[np.ndarray] = []
        # The columns are the number of requests, then N for each ranker's logged scores, and then
        # N for each ranker's served scores.
        self._sums_by_chunk: list[np.ndarray] = []

    def add(
        self, users_R: np.ndarray, logged: dict[str, np.ndarray], served: dict[str, np.ndarray]
    ) -> None:
        """Adds some requests, given their users and each ranker's [R, N] metrics."""
        self.request_count += len(users_R)
        self._ranker_names = list(logged)
        table = np.column_stack([np.ones(len(users_R)), *logged.values(), *served.values()])
        users_U, sums = sum_by_key(users_R, table)
        self._users_by_chunk.append(users_U)
        self._sums_by_chunk.append(sums)

    def entry(self, reads_positions: bool) -> dict:
        """Returns the model's means and intervals, and under "baselines" those of its rivals.

        If the model `reads_positions`, the figures of its served scores are given too.
        """
        users_U, sums = sum_by_key(
            np.concatenate(self._users_by_chunk), np.concatenate(self._sums_by_chunk)
        )
        request_counts_U1 = sums[:, :1]
        logged_sums, served_sums = np.hsplit(sums[:, 1:], 2)
        logged = self._by_ranker(logged_sums)
        served = self._by_ranker(served_sums)

        def intervals(sums_UN: np.ndarray) -> dict:
            # A user's influence on a mean is (their sum − their requests · the mean) / requests.
            means_N = sums_UN.sum(0) / self.request_count
            influence_NU = ((sums_UN - request_counts_U1 * means_N) / self.request_count).T
            return {
                name: interval_by_user(Estimate(means_N[n, None], users_U, influence_NU[n, None]))
                for n, name in enumerate(NAMES)
            }

        def means_and_intervals(sums_UN: np.ndarray) -> dict:
            return _means(sums_UN.sum(0), self.request_count) | {"intervals": intervals(sums_UN)}

        entry = means_and_intervals(logged[_MODEL])
        entry["baselines"] = {}
        if reads_positions:
            entry["served"] = means_and_intervals(served[_MODEL])
        for name in self._ranker_names:
            if name == _MODEL:
                continue
            rival_entry = means_and_intervals(logged[name])
            rival_entry["model_gain"] = intervals(logged[_MODEL] - logged[name])
            if reads_positions:
                rival_entry["served_gain"] = intervals(served[_MODEL] - served[name])
            entry["baselines"][name] = rival_entry
        return entry

    def _by_ranker(self, sums: np.ndarray) -> dict[str, np.ndarray]:
        """Cuts [U, rankers × N] sums into each ranker's [U, N]."""
        parts = np.hsplit(sums, len(self._ranker_names))
        return dict(zip(self._ranker_names, parts, strict=True))


class _Lifts:
    """This adds up each ranker's click lift, and the model's lift minus each ranker's."""

    def __init__(self, attention: PositionAttention, histories: Histories) -> None:
        self._attention = attention
        self._histories = histories
        self._lifts: dict[str, ClickLift] = defaultdict(partial(ClickLift, attention))
        self._model_gains: dict[str, ClickLift] = defaultdict(partial(ClickLift, attention))

    def add(
        self, rows: np.ndarray, requests: np.ndarray, labels: np.ndarray, rankers: dict[str, Scores]
    ) -> None:
        """Adds a chunk of requests, in the order that each ranker would serve them."""
        logged = LoggedRequests(self._attention, self._histories, rows, requests, labels)
        reorderings = {name: logged.reordered(scores.served) for name, scores in rankers.items()}
        for name, reordering in reorderings.items():
            self._lifts[name].add(logged, reordering)
            self._model_gains[name].add(logged, reorderings[_MODEL].minus(reordering))

    def write_into(self, entry: dict) -> None:
        """Adds the lifts and their intervals to the entry that `_UserSums` gave."""
        entries = {_MODEL: entry} | entry["baselines"]
        for name, ranker_entry in entries.items():
            lift = self._lifts[name].estimate()
            model_gain = self._model_gains[name].estimate()
            if lift is None or model_gain is None:
                continue
            ranker_entry[CLICK_LIFT] = lift.mean
            ranker_entry["intervals"][CLICK_LIFT] = lift.interval
            if name != _MODEL:
                ranker_entry["model_gain"][CLICK_LIFT] = model_gain.interval
