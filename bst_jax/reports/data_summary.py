"""What was understood of a log, as small tables for people."""

from itertools import zip_longest

import numpy as np

from bst_jax.core.batch import FIRST_CODE
from bst_jax.data.batches.dataset import Dataset
from bst_jax.data.batches.examples import Split
from bst_jax.data.reading import times
from bst_jax.data.store.events import EventStore
from bst_jax.data.store.schema import SplitInfo
from bst_jax.reports.log_checks.histories import HistorySample
from bst_jax.reports.log_checks.values import unknown_share
from bst_jax.reports.text_tables import Rows
from bst_jax.settings import DataSettings


def data_summary(dataset: Dataset) -> dict[str, Rows]:
    """The splits, histories, columns and dropped rows, as tables by their titles."""
    store, splits = dataset.store, dataset.splits
    dropped = [{"Reason": why, "Rows": f"{n:,}"} for why, n in store.schema.dropped.items()]
    tables = {
        "Splits": [_split_row(split) for split in splits.values()],
        "Histories": [_history_row(name, HistorySample.sample(dataset, name)) for name in splits],
        "Columns": _columns(store, dataset.data, dataset.batcher.histories.columns),
    }
    if columns := store.schema.columns:
        titles = ("Table", "Column", "Role")
        tables["Every column of the files"] = [
            dict(zip(titles, row, strict=True)) for row in columns
        ]
    return tables | ({"Dropped rows": dropped} if dropped else {})


def _split_row(split: Split) -> dict[str, str]:
    store, info = split.store, split.store.schema.splits[split.name]
    if len(split.events) < info.events:  # An update trains on its new rows alone.
        moments, labels = (store.column(name, split.events) for name in ("time", "label"))
        info = SplitInfo(len(labels), int(labels.sum()), int(moments.min()), int(moments.max()))
    return {
        "Split": split.name,
        "Rows": f"{len(split):,}",
        "Sampled negatives": f"{len(split) - info.events:,}",
        "Click rate" if store.labelled else "Real events": f"{info.positives / len(split):.1%}",
        "From (UTC)": times.describe(info.start),
        "To": times.describe(info.end),
    }


def _history_row(split: str, histories: HistorySample) -> dict[str, str]:
    lengths, longest = histories.lengths, histories.mask.shape[1]
    return {
        "Split": split,
        "Empty": f"{(lengths == 0).mean():.1%}",
        "Median length": f"{np.median(lengths):g}",
        "Mean length": f"{lengths.mean():.1f}",
        f"Full, at {longest}": f"{(lengths == longest).mean():.1%}",
        "Unknown items": f"{histories.unknown_share:.1%}",
    }


def _columns(store: EventStore, data: DataSettings, histories: tuple[str, ...]) -> Rows:
    described = [(field, data.columns[field], field, "id") for field in ("user", "item")]
    for feature in store.features:
        role = f"{feature.scope} feature" if feature.field.startswith("feature") else feature.field
        described.append((feature.field, feature.column, role, feature.kind))
    rows = [
        {
            "Column": column,
            "Role": role,
            "Kind": kind,
            "Values in training": f"{store.table_rows(field) - FIRST_CODE:,}",
        }
        | {
            f"Unknown in {title}": f"{unknown_share(store, field, split):.1%}"
            for split, title in (("valid", "validation"), ("test", "test"))
            if split in store.schema.splits
        }
        for field, column, role, kind in described
    ]
    others = [(data.columns.timestamp, "time", store.schema.time_format)]
    names = data.columns.labels or [store.schema.label_column]
    labels = [(str(name), "label", _label_rule(data)) for name in names]
    others += labels if store.labelled else [("(none)", "label", "negatives are sampled")]
    others += [(data.columns[role], role.replace("_", " "), "list") for role in histories]
    others += [(str(cross), "cross", "") for cross in data.features.crosses]
    return rows + [dict(zip_longest(rows[0], row, fillvalue="")) for row in others]


def _label_rule(data: DataSettings) -> str:
    if data.label.threshold is not None:
        return f"at least {data.label.threshold:g}"
    return ", ".join(map(str, data.label.positive_values)) or "0 or 1"
