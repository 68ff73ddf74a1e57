"""Checks of a log's ids and features."""

from collections.abc import Iterator
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bst_jax.core.batch import FIRST_CODE, ITEM_COUNTS, UNKNOWN
from bst_jax.data.batches.dataset import Dataset
from bst_jax.data.features import Feature
from bst_jax.data.store.events import EventStore
from bst_jax.settings import DataSettings

DOMINANT_SHARE, DOMINANT_TIMES_THE_MEAN = 0.2, 10
UNKNOWN_SHARE = 0.5
_SAMPLE_VALUES = 200


def unknown_share(store: EventStore, field: str, split: str) -> float:
    """The share of the rows with a value that is missing, or that training did not keep."""
    rows = store.sample(split)
    if field not in store.list_fields:
        return float((store.codes(field, rows) == UNKNOWN).mean())
    if any(feature.field == field and feature.is_vector for feature in store.features):
        return float((store[field][rows] == 0).mean())
    return float((store.field_lists(field) == UNKNOWN).any(1)[store[field][rows]].mean())


def dominant_ids(dataset: Dataset) -> Iterator[str]:
    store, columns = dataset.store, dataset.data.columns
    for field in ("user", "item"):
        counts = np.bincount(store[field][store.sample("train")])
        share, value = counts.max() / counts.sum(), store.tables[field]["value"][counts.argmax()]
        if share > max(DOMINANT_SHARE, DOMINANT_TIMES_THE_MEAN / np.count_nonzero(counts)):
            yield (
                f"The {field} {value.as_py()[:40]!r} has {share:.0%} of the training rows. If it "
                f"stands for no {field}, list {columns[field]}={value.as_py()[:40]} in "
                "data.missing_values and raise data.max_bad_fraction to drop its rows, or change "
                f"data.columns.{field}."
            )


def damaged_ids(dataset: Dataset) -> Iterator[str]:
    for field in ("user", "item"):
        ids, column = dataset.store.tables[field]["value"], dataset.data.columns[field]
        mend = f"Write {column!r} (data.columns.{field}) again from its source, as text."
        rounded = ids.filter(pc.match_substring_regex(ids, r"^\d(\.\d+)?[eE]\+\d+$"))
        if rounded := rounded.to_pylist() or _float_grid(ids):
            yield (
                f"The {field} ids include {rounded[0]!r}. A spreadsheet or a data frame "
                f"has probably rounded long ids, so that several are now one. {mend}"
            )
        if field == "item" and pc.any(pc.equal(ids, "...")).as_py():
            yield f"The item ids include '...', so NumPy has printed only part of a list. {mend}"
        padded = ids.filter(pc.match_substring_regex(ids, r"^0+[1-9]\d*$"))
        twice = padded.filter(pc.is_in(pc.utf8_ltrim(padded, "0"), ids)) if len(padded) else padded
        if len(twice) > 0.1 * len(ids):
            yield (
                f"{len(twice):,} {field} ids, such as {twice[0].as_py()!r}, also occur without "
                f"their leading zeros, and each counts as two. If a tool dropped the zeros: {mend}"
            )


def _float_grid(ids: pa.ChunkedArray) -> list[str]:
    """The long ids, if all are floats of a size at which floats skip whole numbers."""
    long = ids.filter(pc.match_substring_regex(ids, r"^[1-9]\d{7,18}$"))[
        :_SAMPLE_VALUES
    ].to_pylist()
    for kind, exact in ((np.float32, 2**24), (np.float64, 2**53)):
        past = [text for text in long if int(text) > exact]
        # A float is printed with the fewest digits that tell it apart.
        if (
            len(past) >= 20
            and all(int(text) in (int(kind(text)), int(Decimal(str(kind(text))))) for text in past)
            and not all(text.endswith("00") for text in past)
        ):
            return past
    return []


def unknown_items(dataset: Dataset) -> Iterator[str]:
    if any(feature.field == ITEM_COUNTS for feature in dataset.batcher.pair_features):
        return  # They describe an item that training never saw.
    if (share := unknown_share(dataset.store, "item", "valid")) > UNKNOWN_SHARE:
        yield (
            f"{share:.0%} of the validation rows have an item that is unknown to training. Check "
            "data.columns.item and data.min_count, or describe the items in data.features.item."
        )


def odd_features(dataset: Dataset) -> Iterator[str]:
    store = dataset.store
    for feature in store.features:
        if wrong := feature.kind in ("categorical", "multi") and _unsplit(
            store, feature, dataset.data
        ):
            yield f"The column {feature.column!r} {wrong}"
        elif (share := unknown_share(store, feature.field, "valid")) > UNKNOWN_SHARE:
            yield (
                f"The column {feature.column!r} is missing, or unknown to training, in {share:.0%} "
                f"of the validation rows. If that is not expected, change {feature.key}."
            )


def _unsplit(store: EventStore, feature: Feature, data: DataSettings) -> str:
    """Names such as `Portland, OR` look the same, so only the user can say."""
    size = store.table_rows(feature.field) - FIRST_CODE
    values = store.tables[feature.field]["value"][:: size // _SAMPLE_VALUES + 1].to_pylist()
    for separator in ",;|^":
        parts = {part.strip() for value in values for part in value.split(separator)}
        if 0 < 2 * len(parts) <= len(values) and separator != data.features.list_separator:
            return (
                f"seems to hold lists, but is read as {size:,} unrelated values. Set "
                f"data.features.list_separator={separator!r}."
            )
    return ""
