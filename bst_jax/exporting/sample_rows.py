"""Some of a run's rows as raw cells again, on which an export is compared with the model.

The store keeps codes, so a cell is a value with the stored code, such as the lower edge of a
number's bucket. A value that the run does not know is blank.
"""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bst_jax.core.batch import FIRST_CODE, PADDING
from bst_jax.data.features import Feature
from bst_jax.data.reading.spelling import LIST_JOINER
from bst_jax.data.store.coding import Texts
from bst_jax.data.store.events import EventStore
from bst_jax.data.store.position_bias import is_position
from bst_jax.data.store.splits import SPLITS
from bst_jax.serving.coder import Coder, Columns
from bst_jax.serving.given_positions import SHOWN

UNKNOWN_VALUE = "(a value that the run does not know)"
_ROWS_A_SPLIT = 8


def sample_rows(store: EventStore) -> np.ndarray:
    """A few examples of each split, and always the same ones."""
    rng = np.random.default_rng(0)
    splits = [store.split_rows(name) for name in SPLITS]
    drawn = [rng.choice(rows, min(len(rows), _ROWS_A_SPLIT), replace=False) for rows in splits]
    return np.concatenate(drawn)


def columns_of(coder: Coder, rows: np.ndarray, features: Iterable[Feature]) -> Columns:
    """The rows' ids, positions and these features, and any ready-made histories."""
    store = coder.store
    columns: Columns = {
        "user_id": store.own_ids("user", rows).to_pylist(),
        "item_id": store.own_ids("item", rows).to_pylist(),
    }
    for feature in features:
        columns[feature.field] = cells_of(store, feature, rows)
    if store.schema.position_bias:
        columns[SHOWN] = position_cells_of(store, rows)
    for field in store.schema.ready_made:
        histories = store[f"past_{field}"].reshape(-1, coder.batcher.histories.length)
        columns[f"{field}_history"] = _lists(store, field, histories[rows])
    return columns


def cells_of(store: EventStore, feature: Feature, rows: np.ndarray) -> Texts:
    """One feature's cells in these rows."""
    field = feature.field
    if feature.kind == "multi":
        return _lists(store, field, store.codes(field, rows))
    if feature.kind == "vector":
        return _vectors(store.field_basis(field), store.codes(field, rows))
    if feature.kind == "numeric":
        return _numbers(list(store.schema.fields[field].edges), store[field][rows])
    return _values(store, field, store[field][rows])


def position_cells_of(store: EventStore, rows: np.ndarray) -> Texts:
    positions = store[SHOWN][rows]
    cells = zip(positions.tolist(), is_position(positions), strict=True)
    return [str(position) if is_given else None for position, is_given in cells]


def _values(store: EventStore, field: str, codes: np.ndarray) -> Texts:
    table = store.tables[field]
    places = pc.index_in(pa.array(codes).cast(table["code"].type), table["code"])
    return [text or None for text in table["value"].take(places).to_pylist()]


def _lists(store: EventStore, field: str, codes: np.ndarray) -> Texts:
    filled = codes != PADDING
    values = np.full(codes.shape, None)
    values[filled] = [text or UNKNOWN_VALUE for text in _values(store, field, codes[filled])]
    return [LIST_JOINER.join(filter(None, row)) or None for row in values]


def _numbers(edges: list[float], codes: np.ndarray) -> Texts:
    below_all = np.nextafter(min(edges, default=0.0), -np.inf)
    numbers = [below_all, *edges]
    return [str(numbers[code - FIRST_CODE]) if code >= FIRST_CODE else None for code in codes]


def _vectors(basis: np.ndarray, projections: np.ndarray) -> Texts:
    vectors = (projections - basis[-1]) @ np.linalg.pinv(basis[:-1])
    vectors = vectors.astype(np.float32)  # as vectors are read
    return [
        LIST_JOINER.join(map(str, vector.tolist())) if projection.any() else None
        for vector, projection in zip(vectors, projections, strict=True)
    ]
