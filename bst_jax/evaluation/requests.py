"""Measuring a split's requests, beside simple rules and by slice."""

from collections.abc import Iterator

import numpy as np

from bst_jax.core.batch import FIRST_CODE, UNKNOWN
from bst_jax.data.batches.examples import Split
from bst_jax.data.batches.histories import Histories
from bst_jax.data.features import Feature
from bst_jax.data.store.events import EventStore
from bst_jax.evaluation.request_metrics import by_request
from bst_jax.evaluation.request_rules import rule_scores
from bst_jax.evaluation.row_metrics import mean_influence
from bst_jax.evaluation.statistics import Estimate, interval_by_user

_LENGTHS = (0, 1, 10, 50, 200)  # at which the slices by history start
_MOST_VALUES = 5  # of a feature, the most frequent first


class Requests:
    """Those among a split's first `rows` examples, or all. A log without any has none."""

    def __init__(self, split: Split, rows: int | None = None) -> None:
        self._store, examples = split.store, split.take(np.arange(rows or len(split)))
        self._rows, self._labels = examples.rows, next(iter(split.outcomes(examples).values()))
        self._numbers = np.arange(len(self._rows))
        if self._store.schema.has_requests:
            self._numbers = split.request_edges.searchsorted(self._numbers, "right")

    def summary(self, scores: np.ndarray) -> dict:
        """The entry `requests` of a split's metrics. It is absent if none has both labels."""
        if not self._store.schema.has_requests:
            return {}
        return _summary(*by_request(self._labels, scores, self._numbers))

    def measure(self, scores: np.ndarray, histories: Histories, lengths: np.ndarray) -> dict:
        """`summary` with intervals, rules and slices. `lengths` are the rows' histories'."""
        if not self._store.schema.has_requests:
            return {}
        clicked, own = by_request(self._labels, scores, self._numbers)
        if not (summary := _summary(clicked, own)):
            return {}
        users = self._store["user"].take(self._rows[clicked])

        def intervals(values: dict[str, np.ndarray]) -> dict:
            return {
                name: interval_by_user(Estimate.of([mean_influence(x)], users))
                for name, x in values.items()
            }

        rules = {
            name: by_request(self._labels, theirs, self._numbers)[1]
            for name, theirs in rule_scores(histories, self._rows).items()
        }
        baselines = {
            name: _means(theirs)
            | {"count": len(clicked), "intervals": intervals(theirs)}
            | {"model_gain": intervals({key: own[key] - theirs[key] for key in own})}
            for name, theirs in rules.items()
        }
        slices = [
            {"by": by, "value": value, "count": int(kept.sum())}
            | _means({name: x[kept] for name, x in own.items()})
            | {"baselines": {name: float(x["auc"][kept].mean()) for name, x in rules.items()}}
            for by, value, kept in _slices(self._store, self._rows[clicked], lengths[clicked])
            if kept.any()
        ]
        further = {"intervals": intervals(own), "baselines": baselines, "slices": slices}
        return {"requests": summary["requests"] | further}


def _summary(clicked: np.ndarray, values: dict[str, np.ndarray]) -> dict:
    return {"requests": _means(values) | {"count": len(clicked)}} if len(clicked) else {}


def _means(values: dict[str, np.ndarray]) -> dict:
    return {name: float(x.mean()) for name, x in values.items()}


def _slices(
    store: EventStore, rows: np.ndarray, lengths: np.ndarray
) -> Iterator[tuple[str, str, np.ndarray]]:
    """Each request is described by its first positive row."""
    new_items = store["item"].take(rows) >= store.schema.fields["item"].in_training
    for field, new in (("item", new_items), ("user", store.codes("user", rows) == UNKNOWN)):
        yield from ((field, "known", ~new), (field, "new", new))
    for low, high in zip(_LENGTHS, (*_LENGTHS[1:], np.inf), strict=True):
        span = f"{low} or more" if high == np.inf else f"{low} to {high - 1}" if low else "0"
        yield "history length", span, (low <= lengths) & (lengths < high)
    for feature in store.features:
        if feature.field != "action" and not feature.holds_lists:
            codes = store[feature.field].take(rows)
            for code in np.sort(np.argsort(-np.bincount(codes), kind="stable")[:_MOST_VALUES]):
                yield feature.column, _text_of(store, feature, int(code)), codes == code


def _text_of(store: EventStore, feature: Feature, code: int) -> str:
    if code < FIRST_CODE:
        return "unknown"
    if feature.kind == "numeric":
        edges = [-np.inf, *store.schema.fields[feature.field].edges, np.inf]
        return f"{edges[code - FIRST_CODE]:g} to below {edges[code - FIRST_CODE + 1]:g}"
    return store.tables[feature.field]["value"][code - FIRST_CODE].as_py()
