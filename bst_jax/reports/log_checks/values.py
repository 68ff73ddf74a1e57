"""These checks look at the values of a log's ids and features.

The store is the encoded log, and a field is one of its encoded columns. A value's code is its
embedding row. Values without an embedding share the code UNKNOWN, and the others start at
FIRST_CODE.
"""

from collections.abc import Iterator
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bst_jax.core.batch import ITEM_COUNTS, UNKNOWN
from bst_jax.data.batches.dataset import Dataset
from bst_jax.data.features import Feature
from bst_jax.data.store.events import EventStore
from bst_jax.settings import DataSettings

# An id is dominant if it has this share of the rows, and this multiple of the mean id's share.
_DOMINANT_SHARE = 0.2
_DOMINANT_TIMES_THE_MEAN = 10
_MAX_UNKNOWN_SHARE = 0.5
_SAMPLE_VALUES = 200
_MIN_IDS_THAT_SHOW_ROUNDING = 20
# Above these limits, each type of float skips some whole numbers.
_EXACT_LIMITS = {np.float32: 2**24, np.float64: 2**53}


def unknown_share(store: EventStore, field: str, split: str) -> float:
    """Returns the share of a split's rows whose value in a field is missing or has no embedding."""
    rows = store.sample(split)
    if field not in store.list_fields:
        return float((store.codes(field, rows) == UNKNOWN).mean())
    list_numbers = store.field_values(field)[rows]
    if any(feature.field == field and feature.is_vector for feature in store.features):
        return float((list_numbers == 0).mean())  # The first vector stands for a missing one.
    list_has_unknown = (store.id_codes(field)[store.field_lists(field)] == UNKNOWN).any(axis=1)
    return float(list_has_unknown[list_numbers].mean())


def dominant_ids(dataset: Dataset) -> Iterator[str]:
    """Warns of a user or an item with so many rows that it may be a placeholder, like "guest"."""
    store = dataset.store
    for field in ("user", "item"):
        counts = np.bincount(store.field_values(field)[store.sample("train")])
        share = counts.max() / counts.sum()
        if share > max(_DOMINANT_SHARE, _DOMINANT_TIMES_THE_MEAN / np.count_nonzero(counts)):
            value = store.tables[field]["value"][counts.argmax()].as_py()[:40]
            yield (
                f"The {field} {value!r} has {share:.0%} of the training rows. If it "
                f"stands for no {field}, list {dataset.data.columns[field]}={value} in "
                "data.missing_values and raise data.max_bad_fraction to drop its rows, or change "
                f"data.columns.{field}."
            )


def damaged_ids(dataset: Dataset) -> Iterator[str]:
    """Warns of ids that another tool has rounded, cut short or stripped of leading zeros."""
    for field in ("user", "item"):
        ids = dataset.store.tables[field]["value"]
        column = dataset.data.columns[field]
        advice = f"Write {column!r} (data.columns.{field}) again from its source, as text."

        in_scientific_notation = _matching(ids, r"^\d(\.\d+)?[eE]\+\d+$").to_pylist()
        rounded = in_scientific_notation or _ids_rounded_to_floats(ids)
        if rounded:
            yield (
                f"The {field} ids include {rounded[0]!r}. A spreadsheet or a data frame "
                f"has probably rounded long ids, so that several are now one. {advice}"
            )

        if field == "item" and pc.any(pc.equal(ids, "...")).as_py():
            yield f"The item ids include '...', so NumPy has printed only part of a list. {advice}"

        twins = _ids_that_also_occur_without_zeros(ids)
        if len(twins) > 0.1 * len(ids):
            yield (
                f"{len(twins):,} {field} ids, such as {twins[0].as_py()!r}, also occur without "
                "their leading zeros, and each counts as two. If a tool dropped the zeros: "
                f"{advice}"
            )


def _matching(ids: pa.ChunkedArray, pattern: str) -> pa.ChunkedArray:
    return ids.filter(pc.match_substring_regex(ids, pattern))


def _ids_that_also_occur_without_zeros(ids: pa.ChunkedArray) -> pa.ChunkedArray:
    padded = _matching(ids, r"^0+[1-9]\d*$")
    if not len(padded):
        return padded
    return padded.filter(pc.is_in(pc.utf8_ltrim(padded, "0"), ids))


def _ids_rounded_to_floats(ids: pa.ChunkedArray) -> list[str]:
    """Returns a sample of the long ids if they seem to have passed through a float, or else [].

    Floats skip most large whole numbers, so real ids would not all happen to be floats.
    """
    long_ids = _matching(ids, r"^[1-9]\d{7,18}$")[:_SAMPLE_VALUES].to_pylist()
    for float_type, limit in _EXACT_LIMITS.items():
        large = [text for text in long_ids if int(text) > limit]
        if len(large) < _MIN_IDS_THAT_SHOW_ROUNDING:
            continue
        are_round_numbers = all(text.endswith("00") for text in large)
        if not are_round_numbers and all(_is_a_float(text, float_type) for text in large):
            return large
    return []


def _is_a_float(text: str, float_type: type) -> bool:
    """Says whether the digits are a float's exact value, or its shortest printed form."""
    number = float_type(text)
    return int(text) in (int(number), int(Decimal(str(number))))


def unknown_items(dataset: Dataset) -> Iterator[str]:
    """Warns if most validation rows have an item that training never saw."""
    if any(feature.field == ITEM_COUNTS for feature in dataset.batcher.pair_features):
        return  # The model knows such an item by the counts of its recent events.
    share = unknown_share(dataset.store, "item", "valid")
    if share > _MAX_UNKNOWN_SHARE:
        yield (
            f"{share:.0%} of the validation rows have an item that is unknown to training. Check "
            "data.columns.item and data.min_count, or describe the items in data.features.item."
        )


def misread_features(dataset: Dataset) -> Iterator[str]:
    """Warns of a feature that seems to hold unsplit lists, or that is mostly unknown."""
    store = dataset.store
    for feature in store.features:
        separator = _unused_separator(store, feature, dataset.data)
        if separator:
            size = len(store.coded_values(feature.field))
            yield (
                f"The column {feature.column!r} seems to hold lists, but is read as {size:,} "
                f"unrelated values. Set data.features.list_separator={separator!r}."
            )
            continue
        share = unknown_share(store, feature.field, "valid")
        if share > _MAX_UNKNOWN_SHARE:
            yield (
                f"The column {feature.column!r} is missing, or unknown to training, in {share:.0%} "
                f"of the validation rows. If that is not expected, change {feature.key}."
            )


def _unused_separator(store: EventStore, feature: Feature, data: DataSettings) -> str | None:
    """Returns a separator that would split a feature's values into far fewer distinct parts.

    Names such as `Portland, OR` look the same as lists, so only the user can decide to split them.
    """
    if not feature.has_vocabulary:
        return None
    coded = store.coded_values(feature.field)["value"]
    values = coded[:: len(coded) // _SAMPLE_VALUES + 1].to_pylist()
    for separator in ",;|^":
        parts = {part.strip() for value in values for part in value.split(separator)}
        if 0 < 2 * len(parts) <= len(values) and separator != data.features.list_separator:
            return separator
    return None
