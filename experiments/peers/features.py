"""This module turns our batches into a flat table of features, for the boosted trees.

The table is made from the batches that our models read, so both have the same information. Trees
cannot read a sequence, so each history is summarized by statistics of some subsets of its events.

A column whose name ends in ":id" holds unordered codes. Every other column holds ordered numbers.
The shapes' letters are B for the batch, L for the history's length, and A for an action's features.
"""

import os
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from bst_jax import Dataset
from bst_jax.core.batch import (
    CLOCK,
    DISPLAY_POSITION,
    FIRST_CODE,
    IDENTITY,
    ITEM_COUNTS,
    LATEST_CLICK_POSITION,
    UNKNOWN,
    USER_COUNTS,
    Batch,
)
from bst_jax.core.chunks import row_chunks
from bst_jax.data.batches.batcher import Examples
from bst_jax.model.counts import ItemCountInputs, UserCountInputs

# A history's statistics are also taken over its latest events, by their number and by their age.
LATEST_EVENTS = (1, 3, 10, 30)
LATEST_SECONDS = (600, 3600, 86_400, 30 * 86_400)
SMALL_VOCABULARY = 128  # A field of lists gets a column for each code if it has at most this many.

_NOT_PLAIN_COLUMNS = ("action", CLOCK, IDENTITY, ITEM_COUNTS, USER_COUNTS)
_ROWS_PER_CHUNK = 4096
_MAX_ONE_HOT_ACTIONS = 8

Columns = dict[str, np.ndarray]


def feature_columns(dataset: Dataset, examples: Examples) -> Columns:
    """Returns the examples' feature columns by name."""
    count = len(examples.rows)
    # Histories of similar lengths share a chunk, so most of their padding can be cut off.
    histories = dataset.batcher.histories.require_events("The trees' features need times.")
    lengths = histories.spans_for_rows(examples.rows).length
    order = lengths.argsort(kind="stable")
    chunks = [order[chunk] for chunk in row_chunks(count, _ROWS_PER_CHUNK)]

    def chunk_columns(chunk: np.ndarray) -> Columns:
        batch = dataset.batcher.gather(Examples(*(values[chunk] for values in examples)))
        return _batch_columns(dataset, _without_padding(batch))

    columns: Columns = defaultdict(lambda: np.empty(count, np.float32))
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        for chunk, part in zip(chunks, threads.map(chunk_columns, chunks), strict=True):
            for name, column in part.items():
                columns[name][chunk] = column
    return dict(columns)


def _without_padding(batch: Batch) -> Batch:
    """Returns the batch without the first slots of its histories, if no row has an event there."""
    first_slot = int(batch.mask.any(0).argmax()) if batch.mask.any() else -1
    history = {field: codes[:, first_slot:] for field, codes in batch.history.items()}
    return Batch(history, batch.target, batch.mask[:, first_slot:])


def _batch_columns(dataset: Dataset, batch: Batch) -> Columns:
    """Returns all the feature columns of one batch."""
    ordered_fields = _ordered_fields(dataset)

    def column_name(field: str) -> str:
        return field if field in ordered_fields else f"{field}:id"

    columns = {}
    for field, codes in batch.target.items():
        if field not in _NOT_PLAIN_COLUMNS:
            columns[column_name(field)] = codes[:, 0]
    columns |= _count_columns(batch)
    columns |= _multi_hot_columns(dataset, batch)
    # These are the latest event's features, which our models read in its token.
    for feature in dataset.store.features:
        if not feature.holds_lists and feature.field in batch.history:
            columns[f"latest {column_name(feature.field)}"] = batch.history[feature.field][:, -1]
    return columns | _history_columns(dataset, batch)


def _ordered_fields(dataset: Dataset) -> set[str]:
    """Returns the fields whose codes have an order: the numbers, the trends and the positions."""
    numeric = {feature.field for feature in dataset.store.features if feature.kind == "numeric"}
    derived = dataset.batcher.fields.derived
    trends = {name for name, field in derived.items() if field.role == "other"}
    return numeric | trends | {DISPLAY_POSITION, LATEST_CLICK_POSITION}


def _count_columns(batch: Batch) -> Columns:
    """Returns the item's and the user's live counts, in the form that our MLP gets them."""
    columns = {}
    for module in (ItemCountInputs(), UserCountInputs()):
        if module.field in batch.target:
            values = np.asarray(module.apply({}, batch.target[module.field]))
            for number, column in enumerate(values.T):
                columns[f"{module.field} {number}"] = column
    return columns


def _multi_hot_columns(dataset: Dataset, batch: Batch) -> Columns:
    """Returns, for each small field of lists such as genres, whether the target has each code."""
    columns = {}
    for field in dataset.batcher.store.list_fields:
        code_count = dataset.store.table_rows(field)
        if code_count <= SMALL_VOCABULARY:
            for code in range(FIRST_CODE, code_count):
                columns[f"{field} {code}"] = (batch.target[field] == code).any(1)
    return columns


def _history_columns(dataset: Dataset, batch: Batch) -> Columns:
    """Returns each history subset's size, the age of its latest event, and its mean action."""
    gaps_BL = batch.target[CLOCK] - batch.history[CLOCK]
    actions_BLA = _action_features(dataset, batch)
    columns = {}
    for name, in_subset_BL in _history_subsets(batch, gaps_BL).items():
        count_B = in_subset_BL.sum(1)
        columns[f"{name} count"] = count_B
        columns[f"{name} gap"] = np.where(in_subset_BL, gaps_BL, np.inf).min(1)
        sums_BA = (in_subset_BL[:, None].astype(np.float32) @ actions_BLA)[:, 0]
        means_BA = sums_BA / np.maximum(count_B, 1)[:, None]
        for number, mean_B in enumerate(means_BA.T):
            columns[f"{name} action {number}"] = np.where(count_B > 0, mean_B, np.nan)
    return columns


def _history_subsets(batch: Batch, gaps_BL: np.ndarray) -> dict[str, np.ndarray]:
    """Returns masks of all events, of the latest, and of those that share an id with the target."""
    steps_back_L = np.arange(batch.mask.shape[1], 0, -1)  # It is 1 for the latest event.
    subsets = {"all": batch.mask}
    for count in LATEST_EVENTS:
        subsets[f"last {count}"] = steps_back_L <= count
    for seconds in LATEST_SECONDS:
        subsets[f"last {seconds} s"] = gaps_BL <= seconds

    for field, codes in batch.history.items():
        # IDENTITY tells even rare items apart, so it stands in for the item's code.
        if field in ("action", CLOCK) or (field == "item" and IDENTITY in batch.history):
            continue
        codes_BL = codes if codes.ndim == 2 else codes[..., 0]  # A list counts by its first value.
        matches_BL = codes_BL == batch.target[field][:, :1]
        subsets[f"same {field}"] = matches_BL & (codes_BL != UNKNOWN)
    return {name: subset & batch.mask for name, subset in subsets.items()}


def _action_features(dataset: Dataset, batch: Batch) -> np.ndarray:
    """Returns [B, L, A]: each event's action as a number, and one-hot if over two kinds exist."""
    if "action" not in batch.history:
        return np.zeros((*batch.mask.shape, 0), np.float32)
    codes_BL1 = batch.history["action"][..., None]
    action_count = dataset.store.table_rows("action") - FIRST_CODE
    one_hot_width = min(action_count, _MAX_ONE_HOT_ACTIONS) if action_count > 2 else 0
    one_hot = codes_BL1 == FIRST_CODE + np.arange(one_hot_width)
    return np.concatenate([codes_BL1, one_hot], -1, dtype=np.float32)
