"""These functions turn some of a run's rows back into raw values, to check an export with.

A *cell* is one raw value of a log, as text, or None if it is blank. The store (the run's coded log)
keeps only *codes*, which are embedding rows. So a cell here is some value that gets the stored
code, such as the lower edge of a number's bucket. A value that the run does not know becomes blank.
"""

from collections.abc import Iterable, Sequence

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
from bst_jax.serving.given_positions import POSITIONS_KEY

# Inside a list, a blank would be dropped, so an unknown value needs a text.
UNKNOWN_VALUE = "(a value that the run does not know)"


def sample_rows(store: EventStore, rows_per_split: int = 8) -> np.ndarray:
    """Returns the rows of some examples of each split, and always the same ones."""
    rng = np.random.default_rng(0)
    samples = []
    for split in SPLITS:
        rows = store.split_rows(split)
        samples.append(rng.choice(rows, min(len(rows), rows_per_split), replace=False))
    return np.concatenate(samples)


def raw_columns(coder: Coder, rows: np.ndarray, features: Iterable[Feature]) -> Columns:
    """Returns the cells of the rows' ids, `features`, display positions and listed histories."""
    store = coder.store
    columns: Columns = {
        "user_id": store.raw_ids("user", rows).to_pylist(),
        "item_id": store.raw_ids("item", rows).to_pylist(),
    }
    for feature in features:
        columns[feature.field] = feature_cells(store, feature, rows)
    if store.schema.position_bias:
        columns[POSITIONS_KEY] = position_cells(store, rows)
    for field in store.schema.ready_made:
        histories = store.ready_made_histories(field, coder.batcher.histories.length)
        columns[f"{field}_history"] = _decode_lists(store, field, histories[rows])
    return columns


def feature_cells(store: EventStore, feature: Feature, rows: np.ndarray) -> Texts:
    """Returns one feature's cells in these rows."""
    field = feature.field
    codes = store.codes(field, rows)
    if feature.kind == "multi":
        return _decode_lists(store, field, codes)
    if feature.kind == "vector":
        return _decode_vectors(store.field_basis(field), codes)
    if feature.kind == "numeric":
        return _decode_numbers(store.schema.fields[field].edges, codes)
    if feature.kind == "text":
        texts = store.field_texts(field).take(store.field_values(field)[rows])
        return [text or None for text in texts.to_pylist()]
    return _decode_categories(store, field, codes)


def position_cells(store: EventStore, rows: np.ndarray) -> Texts:
    """Returns the cells of the rows' display positions."""
    assert store.display_positions is not None
    positions = store.display_positions[rows]
    return [
        str(position) if is_given else None
        for position, is_given in zip(positions.tolist(), is_position(positions), strict=True)
    ]


def _decode_categories(store: EventStore, field: str, codes: np.ndarray) -> Texts:
    """Returns, for each code, the value that has it, or None for UNKNOWN."""
    vocabulary = store.coded_values(field)
    indices = pc.index_in(pa.array(codes).cast(vocabulary["code"].type), vocabulary["code"])
    return [text or None for text in vocabulary["value"].take(indices).to_pylist()]


def _decode_lists(store: EventStore, field: str, codes: np.ndarray) -> Texts:
    """Returns a cell for each row of padded codes, in which the row's values are joined."""
    is_filled = codes != PADDING
    texts = _decode_categories(store, field, codes[is_filled])
    values = np.full(codes.shape, None)
    values[is_filled] = [text or UNKNOWN_VALUE for text in texts]
    return [LIST_JOINER.join(filter(None, row)) or None for row in values]


def _decode_numbers(edges: Sequence[float], codes: np.ndarray) -> Texts:
    """Returns the lower edge of each code's bucket. The first bucket gets a number just below."""
    below_first_edge = np.nextafter(min(edges, default=0.0), -np.inf)
    number_by_bucket = [below_first_edge, *edges]
    return [
        str(number_by_bucket[code - FIRST_CODE]) if code >= FIRST_CODE else None for code in codes
    ]


def _decode_vectors(basis: np.ndarray, projections: np.ndarray) -> Texts:
    """Returns vectors that have these stored projections. A projection of zeros is a blank.

    Training stored `vector @ matrix + offset`. `basis` is that matrix, and then the offset's row.
    """
    matrix = basis[:-1]
    offset = basis[-1]
    vectors = (projections - offset) @ np.linalg.pinv(matrix)
    vectors = vectors.astype(np.float32)  # Vectors are read in this precision.
    return [
        LIST_JOINER.join(map(str, vector.tolist())) if projection.any() else None
        for vector, projection in zip(vectors, projections, strict=True)
    ]
