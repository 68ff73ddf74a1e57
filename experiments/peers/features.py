"""A table of numbers for each example, from the batches that our own models read."""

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
from bst_jax.data.batches.examples import Split
from bst_jax.model.counts import ItemCountInputs, UserCountInputs

LATEST_EVENTS, LATEST_SECONDS = (1, 3, 10, 30), (600, 3600, 86_400, 30 * 86_400)
FEW_CODES = 128
_NO_FEATURES = ("action", CLOCK, IDENTITY)
_CHUNK_ROWS, _MOST_ACTIONS = 4096, 8


def feature_table(dataset: Dataset, split: Split) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The columns by name, and the labels. A name that ends in `:id` holds unordered codes."""
    chunks = [
        _columns(dataset, dataset.batcher.gather(split.take(numbers)))
        for numbers in np.array_split(np.arange(len(split)), len(split) // _CHUNK_ROWS + 1)
    ]
    columns = {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}
    return columns, split.all().labels


def _columns(dataset: Dataset, batch: Batch) -> dict[str, np.ndarray]:
    derived = dataset.batcher.fields.derived
    ordered = {f.field for f in dataset.store.features if f.kind == "numeric"}
    ordered |= {name for name, field in derived.items() if field.role == "other"}  # the trends
    ordered |= {DISPLAY_POSITION, LATEST_CLICK_POSITION}
    columns = {
        name if name in ordered else f"{name}:id": codes[:, 0]
        for name, codes in batch.target.items()
        if name not in (*_NO_FEATURES, ITEM_COUNTS, USER_COUNTS)
    }
    for inputs in (ItemCountInputs(), UserCountInputs()):
        if inputs.field in batch.target:
            values = np.asarray(inputs.apply({}, batch.target[inputs.field]))
            columns |= {f"{inputs.field} {number}": x for number, x in enumerate(values.T)}
    for name in dataset.batcher.store.list_fields:
        if (rows := dataset.store.table_rows(name)) <= FEW_CODES:
            lists = batch.target[name]
            columns |= {
                f"{name} {code}": (lists == code).any(1) for code in range(FIRST_CODE, rows)
            }
    # The latest event's features, which our models read in its token.
    single = (f.field for f in dataset.store.features if not f.holds_lists)
    for name in (name for name in single if name in batch.history):
        columns[f"latest {name}" + ("" if name in ordered else ":id")] = batch.history[name][:, -1]
    gaps = batch.target[CLOCK] - batch.history[CLOCK]
    actions = _action_columns(dataset, batch)
    for name, picked in _groups(batch, gaps).items():
        count = picked.sum(1)
        columns[f"{name} count"] = count
        columns[f"{name} gap"] = np.where(picked, gaps, np.inf).min(1)
        means = (picked[:, None].astype(np.float32) @ actions)[:, 0] / np.maximum(count, 1)[:, None]
        for number, mean in enumerate(means.T):
            columns[f"{name} action {number}"] = np.where(count > 0, mean, np.nan)
    return {name: column.astype(np.float32) for name, column in columns.items()}


def _groups(batch: Batch, gaps: np.ndarray) -> dict[str, np.ndarray]:
    """Parts of each history: all, the latest, and the events that share an id with the target."""
    back = np.arange(batch.mask.shape[1], 0, -1)
    groups = {"all": batch.mask}
    groups |= {f"last {count}": back <= count for count in LATEST_EVENTS}
    groups |= {f"last {seconds} s": gaps <= seconds for seconds in LATEST_SECONDS}
    for field, codes in batch.history.items():
        if field not in ("action", CLOCK) and not (field == "item" and IDENTITY in batch.history):
            first = codes if codes.ndim == 2 else codes[..., 0]
            groups[f"same {field}"] = (first == batch.target[field][:, :1]) & (first != UNKNOWN)
    return {name: picked & batch.mask for name, picked in groups.items()}


def _action_columns(dataset: Dataset, batch: Batch) -> np.ndarray:
    """[B, L, F]: each event's action as a number, and which action it is if there are over two."""
    if "action" not in batch.history:
        return np.zeros((*batch.mask.shape, 0), np.float32)
    codes, kinds = (
        batch.history["action"][..., None],
        dataset.store.table_rows("action") - FIRST_CODE,
    )
    each = FIRST_CODE + np.arange(min(kinds, _MOST_ACTIONS) if kinds > 2 else 0)
    return np.concatenate([codes, codes == each], -1, dtype=np.float32)
