"""This module breaks a split's request metrics down by slice, such as new users or one device.

A slicing is one way to divide the requests: by whether the item is new, whether the user is new,
the history's length, or a feature's value. A request's first positive row decides its slice.

A *request* is the list of items that a user was shown at one time. A *rule* is a simple baseline
that orders a request (see `request_rules.py`). An item is *new* if training never saw it, and a
user if they have no embedding of their own.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from bst_jax.core.batch import FIRST_CODE, UNKNOWN
from bst_jax.core.chunks import map_in_chunks, row_chunks
from bst_jax.data.batches.examples import Split
from bst_jax.data.features import Feature
from bst_jax.data.store.events import EventStore
from bst_jax.data.store.train_share import training_items
from bst_jax.evaluation.request_metrics import NAMES, sum_by_key
from bst_jax.settings import DataSettings

_LENGTH_EDGES = (0, 1, 10, 50, 200)  # The slices by history length start at these.
_MAX_SLICES = 5  # A slicing reports only this many slices, those with the most requests.

# The columns of a slice's sums are the number of requests, the model's NAMES, and each rule's AUC.
_COUNT_COLUMN = 0
_MODEL_COLUMNS = slice(1, 1 + len(NAMES))
_RULE_COLUMNS = slice(1 + len(NAMES), None)


class _Slicing(NamedTuple):
    """A `_Slicing` is one way to divide the requests."""

    title: str
    # It takes the store's rows, and their histories' lengths.
    slice_codes: Callable[[np.ndarray, np.ndarray], np.ndarray]
    slice_title: Callable[[int], str]  # It takes one of those codes.


class Slices:
    """`Slices` knows each request's slices, and averages any model's metrics within them.

    The slices are fixed when it is built. So a user who is new stays so, even if a replay later
    gives them an embedding.

    Args:
        split: The validation or the test split.
        positives: The number of each request's first positive example.
        history_lengths: The length of the history of each of the split's examples.
    """

    def __init__(self, split: Split, positives: np.ndarray, history_lengths: np.ndarray) -> None:
        self._slicings = _slicings(split.store, split.data)

        def slice_codes(numbers: np.ndarray) -> np.ndarray:
            rows = split.rows(numbers)
            lengths = history_lengths[numbers]
            return np.column_stack([one.slice_codes(rows, lengths) for one in self._slicings])

        self._codes = map_in_chunks(slice_codes, positives)  # [requests, slicings]

    def entries(self, model_metrics: np.ndarray, rule_metrics: dict[str, np.ndarray]) -> list[dict]:
        """Returns the entry "slices" of a split's request metrics.

        Args:
            model_metrics: The model's metrics, as [requests, NAMES].
            rule_metrics: The same for each baseline rule, by its name.
        """
        rule_aucs = [metrics[:, NAMES.index("auc")] for metrics in rule_metrics.values()]
        entries = []
        for slicing, request_codes in zip(self._slicings, self._codes.T, strict=True):
            codes, sums = _sums_by_slice(request_codes, [model_metrics, *rule_aucs])
            largest = np.argsort(-sums[:, _COUNT_COLUMN], kind="stable")[:_MAX_SLICES]
            for index in np.sort(largest):
                title = slicing.slice_title(int(codes[index]))
                means = _means(sums[index], list(rule_metrics))
                entries.append({"by": slicing.title, "value": title} | means)
        return entries


def _sums_by_slice(
    request_codes: np.ndarray, columns: list[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the distinct codes, and for each its number of requests and the columns' sums."""
    codes = []
    sums = []
    for chunk in row_chunks(len(request_codes)):
        ones = np.ones(chunk.stop - chunk.start)
        table = np.column_stack([ones, *(column[chunk] for column in columns)])
        chunk_codes, chunk_sums = sum_by_key(request_codes[chunk], table)
        codes.append(chunk_codes)
        sums.append(chunk_sums)
    return sum_by_key(np.concatenate(codes), np.concatenate(sums))


def _means(sums: np.ndarray, rule_names: list[str]) -> dict:
    count = sums[_COUNT_COLUMN]
    means = sums / count
    model_means = dict(zip(NAMES, means[_MODEL_COLUMNS].tolist(), strict=True))
    rule_aucs = dict(zip(rule_names, means[_RULE_COLUMNS].tolist(), strict=True))
    return model_means | {"count": round(count), "baselines": rule_aucs}


def _slicings(store: EventStore, data: DataSettings) -> list[_Slicing]:
    """Returns all the ways in which this log's requests are divided."""
    is_new = np.ones(store.item_count, bool)
    is_new[training_items(store, data)] = False

    def is_new_item(rows: np.ndarray, _lengths: np.ndarray) -> np.ndarray:
        return is_new[store.items.take(rows)]

    def is_new_user(rows: np.ndarray, _lengths: np.ndarray) -> np.ndarray:
        return store.codes("user", rows) == UNKNOWN

    def length_bucket(_rows: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        return np.searchsorted(_LENGTH_EDGES, lengths, "right") - 1

    def feature_code(feature: Feature, rows: np.ndarray, _lengths: np.ndarray) -> np.ndarray:
        return store.codes(feature.field, rows)

    slicings = [
        _Slicing("item", is_new_item, _novelty_title),
        _Slicing("user", is_new_user, _novelty_title),
        _Slicing("history length", length_bucket, _length_title),
    ]
    for feature in store.features:
        if feature.field != "action" and not feature.holds_lists:
            title = partial(_feature_value_title, store, feature)
            slicings.append(_Slicing(feature.column, partial(feature_code, feature), title))
    return slicings


def _novelty_title(is_new: int) -> str:
    return "new" if is_new else "known"


def _length_title(bucket: int) -> str:
    """Returns "0", "1 to 9", and so on up to "200 or more"."""
    low = _LENGTH_EDGES[bucket]
    if bucket == 0:
        return "0"
    if bucket == len(_LENGTH_EDGES) - 1:
        return f"{low} or more"
    return f"{low} to {_LENGTH_EDGES[bucket + 1] - 1}"


def _feature_value_title(store: EventStore, feature: Feature, code: int) -> str:
    """Returns the log's text for a categorical feature's code, or a numeric one's range."""
    if code < FIRST_CODE:
        return "unknown"
    if feature.kind == "numeric":
        edges = [-np.inf, *store.schema.fields[feature.field].edges, np.inf]
        index = code - FIRST_CODE
        return f"{edges[index]:g} to below {edges[index + 1]:g}"
    values = store.coded_values(feature.field)
    return values["value"][values["code"].index(code).as_py()].as_py()
