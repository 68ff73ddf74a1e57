"""A split's request metrics by slice, such as for new users or for one device."""

from collections.abc import Callable
from functools import partial

import numpy as np

from bst_jax.core.batch import FIRST_CODE, UNKNOWN
from bst_jax.data.features import Feature
from bst_jax.data.store.events import EventStore
from bst_jax.evaluation.request_metrics import NAMES, summed_by

_LENGTHS = (0, 1, 10, 50, 200)  # at which the slices by history start
_MOST_VALUES = 5  # of a feature, the most frequent first


class Slices:
    """Sums of the requests' metrics in each slice. A request goes by its first positive row."""

    def __init__(self, store: EventStore) -> None:
        self._store = store
        self._features = [f for f in store.features if f.field != "action" and not f.holds_lists]
        self._rules: list[str] = []
        # By slicing: its codes, and a row for each of requests, the model's NAMES, the rules' AUCs.
        self._sums: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    def add(
        self, rows: np.ndarray, lengths: np.ndarray, own: np.ndarray, rules: dict[str, np.ndarray]
    ) -> None:
        """Takes each request's first positive row, its history's length, and columns of NAMES."""
        store = self._store
        self._rules = [*rules]
        rule_aucs = (values[:, NAMES.index("auc")] for values in rules.values())
        columns = np.column_stack([np.ones(len(rows)), own, *rule_aucs])
        slicings = [
            store.items.take(rows) >= store.schema.fields["item"].in_training,
            store.codes("user", rows) == UNKNOWN,
            np.searchsorted(_LENGTHS, lengths, "right") - 1,
            *(store[feature.field].take(rows) for feature in self._features),
        ]
        for number, codes in enumerate(slicings):
            earlier, sums = self._sums.get(number, (codes[:0], columns[:0]))
            self._sums[number] = summed_by(np.r_[earlier, codes], np.r_[sums, columns])

    def entries(self) -> list[dict]:
        titles: list[tuple[str, Callable[[int], str]]] = [
            *((field, ("known", "new").__getitem__) for field in ("item", "user")),
            ("history length", _span_of),
            *((f.column, partial(_text_of, self._store, f)) for f in self._features),
        ]
        return [
            {"by": by, "value": text_of(int(codes[at]))} | self._means(sums[at])
            for (by, text_of), (codes, sums) in zip(titles, self._sums.values(), strict=True)
            for at in np.sort(np.argsort(-sums[:, 0], kind="stable")[:_MOST_VALUES])
        ]

    def _means(self, sums: np.ndarray) -> dict:
        count = sums[0]
        own, of_rules = np.split(sums[1:] / count, [len(NAMES)])
        baselines = dict(zip(self._rules, of_rules.tolist(), strict=True))
        means = dict(zip(NAMES, own.tolist(), strict=True))
        return means | {"count": round(count), "baselines": baselines}


def _span_of(place: int) -> str:
    low, high = (*_LENGTHS, None)[place : place + 2]
    return f"{low} or more" if high is None else f"{low} to {high - 1}" if low else "0"


def _text_of(store: EventStore, feature: Feature, code: int) -> str:
    if code < FIRST_CODE:
        return "unknown"
    if feature.kind == "numeric":
        edges = [-np.inf, *store.schema.fields[feature.field].edges, np.inf]
        return f"{edges[code - FIRST_CODE]:g} to below {edges[code - FIRST_CODE + 1]:g}"
    return store.tables[feature.field]["value"][code - FIRST_CODE].as_py()
