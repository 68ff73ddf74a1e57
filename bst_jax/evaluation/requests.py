"""Measuring a split's requests, beside other ways to order them."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from bst_jax.core.chunks import row_chunks, row_numbers
from bst_jax.data.batches.examples import Split
from bst_jax.data.batches.histories import Histories
from bst_jax.evaluation.attention import Attention
from bst_jax.evaluation.click_lift import ClickLift, LoggedRequests
from bst_jax.evaluation.request_metrics import NAMES, by_request, summed_by
from bst_jax.evaluation.request_rules import rule_scores
from bst_jax.evaluation.request_slices import Slices
from bst_jax.evaluation.statistics import Estimate, interval_by_user

CLICK_LIFT = "click_lift"
_MODEL = "model"


class Scores(NamedTuple):
    """A ranker's scores of some rows. They are one array for a ranker that reads no position."""

    logged: np.ndarray  # at each row's logged position
    served: np.ndarray  # at the top, which gives the order of `rank`

    def of(self, part: slice) -> "Scores":
        logged = self.logged[part]
        return Scores(logged, logged if self.served is self.logged else self.served[part])


class Requests:
    """Those among a split's first `rows` examples, or all. A log without any has none.

    It takes a stretch of whole requests at a time, and keeps only sums for each user and slice.
    """

    def __init__(self, split: Split, rows: int | None = None) -> None:
        self._split, self._store, self._parts = split, split.store, list[slice]()
        if self._store.schema.has_requests:
            edges, end = split.request_edges, rows or len(split)
            cuts = np.unique(edges[edges.searchsorted([part.stop for part in row_chunks(end)])])
            self._parts = [slice(start, stop) for start, stop in pairwise([0, *cuts.tolist()])]

    def summary(self, scores: np.ndarray) -> dict:
        """The entry `requests` of a split's metrics. It is absent if none has both labels."""
        count = 0
        sums = np.zeros(len(NAMES))
        for part in self._parts:
            _, values = _by_request(*self._labels_and_requests(part), scores[part])
            count += len(values)
            sums += values.sum(0)
        return {"requests": _means(sums, count)} if count else {}

    def measure(
        self, scores: Scores, histories: Histories, attention: Attention | None, lengths: np.ndarray
    ) -> dict:
        """`summary` with intervals, rules and slices. `lengths` are the rows' histories'."""

        def rules_of(part: slice) -> dict[str, Scores]:
            rules = rule_scores(histories, self._split.rows(row_numbers(part)))
            return {name: Scores(own, own) for name, own in rules.items()}

        found = self._compared(scores, rules_of, histories, attention, lengths)
        return {"requests": found} if found else {}

    def gains_over(
        self, scores: Scores, rival: Scores, histories: Histories, attention: Attention | None
    ) -> dict:
        """The intervals of the paired gains over another model, as a rule's entry has them."""
        found = self._compared(scores, lambda part: {"": rival.of(part)}, histories, attention)
        entry = found["baselines"][""] if found else {}
        return {key: entry[key] for key in ("model_gain", "served_gain") if key in entry}

    def _compared(
        self,
        scores: Scores,
        rivals_of: Callable[[slice], dict[str, Scores]],
        histories: Histories,
        attention: Attention | None,
        lengths: np.ndarray | None = None,
    ) -> dict:
        sums = _UserSums()
        slices = Slices(self._store)
        lifts = _Lifts(attention, histories) if attention and not attention.doubt else None
        rivals: dict[str, Scores] = {}
        for part in self._parts:
            rows = self._split.rows(row_numbers(part))
            labels, requests = self._labels_and_requests(part)
            rivals = rivals_of(part)
            rankers = {_MODEL: scores.of(part)} | rivals
            logged, served = {}, {}
            for name, own in rankers.items():
                clicked, logged[name] = _by_request(labels, requests, own.logged)
                served[name] = logged[name]
                if own.served is not own.logged:
                    _, served[name] = _by_request(labels, requests, own.served)
            sums.add(self._store.users.take(rows[clicked]), logged, served)
            if lengths is not None:
                of_rivals = {name: logged[name] for name in rivals}
                slices.add(rows[clicked], lengths[part][clicked], logged[_MODEL], of_rivals)
            if lifts:
                lifts.add(rows, requests, labels, rankers)
        if not sums.count:
            return {}

        entry = sums.entry(reads_positions=scores.served is not scores.logged)
        if lifts:
            lifts.add_to(entry)
        return entry | ({} if lengths is None else {"slices": slices.entries()})

    def _labels_and_requests(self, part: slice) -> tuple[np.ndarray, np.ndarray]:
        split, numbers = self._split, row_numbers(part)
        labels = next(iter(split.outcomes(split.take(numbers)).values()))
        return labels, split.request_edges.searchsorted(numbers, "right")


def _by_request(
    labels: np.ndarray, requests: np.ndarray, scores: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """`by_request`, with NAMES as columns."""
    clicked, values = by_request(labels, scores, requests)
    return clicked, np.column_stack([values[name] for name in NAMES])


def _means(sums_N: np.ndarray, count: int) -> dict:
    return dict(zip(NAMES, (sums_N / count).tolist(), strict=True)) | {"count": count}


class _UserSums:
    """Each user's sums of NAMES, for each ranker's logged scores and for its served ones."""

    def __init__(self) -> None:
        self.count = 0  # of the requests
        self._rankers: list[str] = []
        self._parts: list[tuple[np.ndarray, np.ndarray]] = []

    def add(self, users: np.ndarray, logged: dict, served: dict) -> None:
        """Takes each request's user, and its values by ranker."""
        self.count += len(users)
        self._rankers = [*logged]
        columns = np.column_stack([np.ones(len(users)), *logged.values(), *served.values()])
        self._parts.append(summed_by(users, columns))

    def entry(self, reads_positions: bool) -> dict:
        """The model's means and intervals, and under `baselines` those of its rivals."""
        users, sums = summed_by(*map(np.concatenate, zip(*self._parts, strict=True)))
        counts = sums[:, :1]
        logged, served = (
            dict(zip(self._rankers, np.hsplit(half, len(self._rankers)), strict=True))
            for half in np.hsplit(sums[:, 1:], 2)
        )

        def intervals(sums_UN: np.ndarray) -> dict:
            means = sums_UN.sum(0) / self.count
            influences = (sums_UN - counts * means) / self.count
            return {
                name: interval_by_user(Estimate(means[n, None], users, influences.T[n, None]))
                for n, name in enumerate(NAMES)
            }

        def described(sums_UN: np.ndarray) -> dict:
            return _means(sums_UN.sum(0), self.count) | {"intervals": intervals(sums_UN)}

        entry: dict = described(logged[_MODEL]) | {"baselines": {}}
        if reads_positions:
            entry["served"] = described(served[_MODEL])
        for name in self._rankers[1:]:
            gains = {"model_gain": intervals(logged[_MODEL] - logged[name])}
            if reads_positions:
                gains["served_gain"] = intervals(served[_MODEL] - served[name])
            entry["baselines"][name] = described(logged[name]) | gains
        return entry


class _Lifts:
    """Each ranker's click lift, and the model's less each rival's."""

    def __init__(self, attention: Attention, histories: Histories) -> None:
        self._logged = partial(LoggedRequests, attention, histories)
        self._own: dict[str, ClickLift] = defaultdict(partial(ClickLift, attention))
        self._gains: dict[str, ClickLift] = defaultdict(partial(ClickLift, attention))

    def add(
        self, rows: np.ndarray, requests: np.ndarray, labels: np.ndarray, rankers: dict[str, Scores]
    ) -> None:
        logged = self._logged(rows, requests, labels)
        changes = {name: logged.reordered(own.served) for name, own in rankers.items()}
        for name, change in changes.items():
            self._own[name].add(logged, change)
            self._gains[name].add(logged, changes[_MODEL].less(change))

    def add_to(self, entry: dict) -> None:
        """Completes the entry that `_UserSums` gave."""
        for name, figures in ({_MODEL: entry} | entry["baselines"]).items():
            lift = self._own[name].estimate()
            gain = self._gains[name].estimate()
            if lift and gain:
                figures[CLICK_LIFT] = lift.mean
                figures["intervals"][CLICK_LIFT] = lift.interval
                if name != _MODEL:
                    figures["model_gain"][CLICK_LIFT] = gain.interval
