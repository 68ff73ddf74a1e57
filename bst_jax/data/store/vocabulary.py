"""Fitting the vocabularies and the bucket edges, on training rows alone.

SQL counts the values, parses numbers and lists the distinct cells. `coding.py` gives their codes.
"""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from bst_jax.core.batch import FIRST_CODE, UNKNOWN
from bst_jax.core.errors import UserError
from bst_jax.data.features import Feature
from bst_jax.data.reading.spelling import LIST_GAP, LIST_JOINER, Spelling
from bst_jax.data.reading.sql import Connection, first_row, literal
from bst_jax.data.store import vectors
from bst_jax.data.store.coding import MAX_LIST_LENGTH, Buckets, Lists, TextIndex, Vocabulary
from bst_jax.data.store.earlier import STORED_VECTOR
from bst_jax.data.store.events import EventStore, open_table
from bst_jax.data.store.schema import FieldInfo
from bst_jax.settings import DataSettings

_FEW_CELLS = 10_000  # These are numbered without a join, since hundreds of joins are slow to plan.
_LISTS_AT_ONCE = 100_000


class Fitted(NamedTuple):
    """How to write one array of the store: `coded` takes what `sql` selects."""

    info: FieldInfo
    sql: str
    join: str = ""
    coded: Callable[[np.ndarray], np.ndarray] = np.asarray


def index_ids(
    db: Connection,
    field: str,
    data: DataSettings,
    folder: Path,
    ready_made: bool,
    parent: EventStore | None = None,
) -> Fitted:
    """Numbers all the log's users or items in the table `<field>_ids`, and codes the known ones.

    Items seen in training come first, so that test rows cannot shift their numbers.
    """
    order = "seen = 0, value" if field == "item" else "value"
    min_count, values = data.min_count, f"SELECT {field}_id AS value, split FROM split_events"
    if ready_made:
        values += f" UNION ALL SELECT *, 0 FROM ({_values_in_histories(field, data)})"
    first = _inherit(db, field, parent)
    db.execute(f"""CREATE TABLE {field}_ids AS
        SELECT value, (row_number() OVER (ORDER BY {order}) - 1)::INT AS index, seen,
            coalesce(code, CASE WHEN seen < {min_count} THEN {UNKNOWN} ELSE {first} - 1 +
                row_number() OVER (PARTITION BY seen < {min_count}, code IS NULL ORDER BY value)
                END)::INT AS code
        FROM (SELECT value, count_if(split = 0)::BIGINT AS seen FROM ({values}) GROUP BY ALL)
        LEFT JOIN {field}_inherited USING (value)""")
    if parent:
        absent = f"FROM {field}_inherited ANTI JOIN {field}_ids USING (value) ORDER BY code"
        _save(db, absent, folder, f"{field}_absent")
    _save(db, f"SELECT value, code FROM {field}_ids ORDER BY index", folder, field)
    codes = db.execute(f"SELECT code FROM {field}_ids ORDER BY index").fetchnumpy()["code"]
    np.save(folder / f"{field}_codes.npy", np.asarray(codes))
    (in_training,) = first_row(db, f"SELECT count(*) FROM {field}_ids WHERE seen > 0")
    info = FieldInfo(max(int(codes.max()) + 1, first), len(codes), in_training)
    return Fitted(info, f"{field}_ids.index", f"JOIN {field}_ids ON {field}_id = {field}_ids.value")


def fit_feature(
    db: Connection,
    feature: Feature,
    data: DataSettings,
    folder: Path,
    ready_made: bool,
    parent: EventStore | None,
) -> Fitted:
    """Of a list or a vector, an event keeps the number of its row in `<field>_lists`."""
    field, separator = feature.field, Spelling.of(data).remaining_separator
    if feature.kind == "numeric":
        edges = parent.schema.fields[field].edges if parent else _edges(db, field, data)
        info, buckets = FieldInfo(FIRST_CODE + len(edges) + 1, edges=edges), Buckets(feature, edges)
        return Fitted(info, f"coalesce({_number(field)}, 'NaN')", "", buckets.of_numbers)
    cells, in_training, number, join = _distinct_cells(db, field)
    if feature.is_vector:
        return Fitted(
            _code_vectors(cells, in_training, feature, data, folder, parent), number, join
        )
    value = f"unnest({_split_list(field, separator)})" if feature.kind == "multi" else field
    values = f"SELECT {value} AS value FROM split_events WHERE split = 0"
    if ready_made:
        values += f" UNION ALL {_values_in_histories(field, data)}"
    first = _inherit(db, field, parent)
    known = f"""FROM (FROM {field}_inherited UNION ALL
        SELECT value, (row_number() OVER (ORDER BY value) + {first} - 1)::INT AS code
        FROM ({values}) ANTI JOIN {field}_inherited USING (value) WHERE value != {literal(LIST_GAP)}
        GROUP BY value HAVING count(*) >= {data.min_count}) ORDER BY code"""
    _save(db, known, folder, field)
    table = open_table(folder, field)
    rows, vocabulary = FIRST_CODE + len(table), Vocabulary(table)
    if feature.kind == "categorical":
        return Fitted(FieldInfo(rows), number, join, vocabulary.codes(cells).take)
    (longest,) = first_row(
        db, f"SELECT max(len({_split_list('text', separator)})) FROM {field}_cells"
    )
    lists = Lists(feature, vocabulary, separator, min(max(longest, 1), MAX_LIST_LENGTH))
    starts = range(0, len(cells), _LISTS_AT_ONCE)
    codes = np.concatenate([lists.codes(cells[at : at + _LISTS_AT_ONCE]) for at in starts])
    np.save(folder / f"{field}_lists.npy", codes)
    width = int(np.count_nonzero(codes, 1)[in_training].max(initial=1))
    return Fitted(FieldInfo(rows, longest_in_training=width), number, join)


def _distinct_cells(db: Connection, field: str) -> tuple[list[str], np.ndarray, str, str]:
    """The cells, the empty one first; which are in training; SQL and a join for their places."""
    cell = f"coalesce({field}, '')"
    db.execute(f"""CREATE TABLE {field}_cells AS
        SELECT text, bool_or(split = 0) AS in_training,
            (row_number() OVER (ORDER BY text) - 1)::INT AS index
        FROM (SELECT {cell} AS text, split FROM split_events UNION ALL SELECT '', 1)
        GROUP BY text""")
    cells = db.sql(f"FROM {field}_cells ORDER BY index").to_arrow_table()
    number, join = f"{field}_cells.index", f"JOIN {field}_cells ON {cell} = {field}_cells.text"
    if len(cells) <= _FEW_CELLS:
        db.execute(
            f"CREATE TYPE {field}_kind AS ENUM (SELECT text FROM {field}_cells ORDER BY index)"
        )
        number, join = f"enum_code({cell}::{field}_kind)::INT", ""
    return cells["text"].to_pylist(), cells["in_training"].to_numpy(), number, join


def _inherit(db: Connection, field: str, parent: EventStore | None) -> int:
    """Makes `<field>_inherited`, an earlier run's codes. Returns the first free code."""
    db.execute(f"CREATE TABLE {field}_inherited (value VARCHAR, code INT)")
    for name in {field, f"{field}_absent"}.intersection(parent.tables) if parent else ():
        db.register("earlier", parent and parent.tables[name])
        db.execute(f"INSERT INTO {field}_inherited FROM earlier WHERE code >= {FIRST_CODE}")
    return parent.table_rows(field) if parent else FIRST_CODE


def _values_in_histories(field: str, data: DataSettings) -> str:
    """SQL for the values in the training rows' ready-made histories, as far back as is read."""
    separator, gap = Spelling.of(data).remaining_separator, literal(LIST_GAP)
    values, items = (_split_list(f"{f}_history_text", separator) for f in (field, "item"))
    events = f"list_filter(list_zip({values}, {items}), lambda pair: pair[2] != {gap})"
    present = f"[pair[1] FOR pair IN {events}[-{data.max_history}:] IF pair[1] != {gap}]"
    return f"SELECT unnest({present}) FROM split_events WHERE split = 0"


def _split_list(column: str, separator: str) -> str:
    joiner = literal(LIST_JOINER)
    parts = f"string_split(replace({column}, {literal(separator)}, {joiner}), {joiner})"
    return f"list_filter(list_transform({parts}, lambda v: trim(v)), lambda v: v != '')"


def _number(column: str) -> str:
    return f"nullif(try_cast({column} AS DOUBLE), 'NaN')"


def _edges(db: Connection, field: str, data: DataSettings) -> list[float]:
    buckets = data.features.numeric_buckets
    shares = [i / buckets for i in range(buckets)]
    numbers = f"(SELECT {_number(field)} AS x FROM split_events WHERE split = 0) WHERE isfinite(x)"
    (quantiles,) = first_row(db, f"SELECT quantile_disc(x, {shares}::DOUBLE[]) FROM {numbers}")
    # An edge at the minimum would make a bucket that training never fills.
    edges = set(sorted(set(quantiles or ()))[1:])
    if quantiles and len(edges) < buckets - 1:
        # A column that is mostly 0 has all its quantiles there. This still tells 0 from the rest.
        edges.update(first_row(db, f"SELECT min(x) FROM {numbers} AND x > {quantiles[0]:.17e}"))
    return sorted(edges - {None})


def _code_vectors(
    cells: list[str],
    in_training: np.ndarray,
    feature: Feature,
    data: DataSettings,
    folder: Path,
    parent: EventStore | None,
) -> FieldInfo:
    """Row 0 of the lists stands for a missing vector."""
    field, texts, in_training = feature.field, cells[1:], in_training[1:]
    if not in_training.any():
        raise UserError(f"No training row has a value in {feature.column!r}. Check {feature.key}.")
    if parent:
        basis, rows = parent[f"{field}_basis"], _vectors_as_in(parent, texts, feature, data)
    else:
        raw = vectors.cached_vectors(texts, feature, data)
        basis = vectors.fitted_basis(raw[in_training], data.features.vector_dim)
        rows = vectors.projected(raw, basis, feature)
    np.save(folder / f"{field}_basis.npy", basis)
    np.save(folder / f"{field}_lists.npy", np.pad(rows, ((1, 0), (0, 0))))
    if feature.kind == "text":  # So that scoring needs the encoder for new texts alone.
        with (folder / f"{field}.parquet").open("wb") as file:
            pq.write_table(pa.table({"value": cells, "code": np.arange(len(cells))}), file)
    return FieldInfo(FIRST_CODE + int(in_training.sum()), longest_in_training=rows.shape[1])


def _vectors_as_in(
    store: EventStore, texts: list[str], feature: Feature, data: DataSettings
) -> np.ndarray:
    stored = [int(text[1:]) if text.startswith(STORED_VECTOR) else 0 for text in texts]
    others = ["" if row else text for row, text in zip(stored, texts, strict=True)]
    known = TextIndex(store.tables[feature.field]["value"]) if feature.kind == "text" else None
    rows = vectors.coded(store, others, known, feature, data)
    return rows + store.field_lists(feature.field)[stored]


def _save(db: Connection, query: str, folder: Path, field: str) -> None:
    db.execute(f"COPY ({query}) TO {literal(folder / f'{field}.parquet')}")
