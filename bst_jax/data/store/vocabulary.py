"""This module fits the vocabularies and the bucket edges of a store, on its training rows alone.

DuckDB counts the values, parses the numbers and lists the distinct cells. The classes of
`coding.py` then give the codes, as they do in serving. A *cell* is the whole text that a row has in
a column, which may be a list of several values.

A *code* is a row of an embedding table. Each id and each categorical value of the log also has a
*number*, whether or not it has a code. A *ready-made history* is a list of earlier items that comes
with a row of the log.

An *update* continues from an earlier model, and has that model's store as its `parent`. All of the
parent's codes and edges are kept, and new values get the codes after them.
"""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from bst_jax.core.batch import FIRST_CODE, UNKNOWN
from bst_jax.core.chunks import row_chunks
from bst_jax.core.errors import UserError
from bst_jax.data.features import Feature
from bst_jax.data.reading.spelling import LIST_GAP, LIST_JOINER, Spelling
from bst_jax.data.reading.sql import Connection, first_row, literal
from bst_jax.data.store import vectors
from bst_jax.data.store.coding import MAX_LIST_LENGTH, Buckets, Lists, TextIndex, Vocabulary
from bst_jax.data.store.earlier import STORED_VECTOR
from bst_jax.data.store.events import EventStore, write_table
from bst_jax.data.store.schema import FieldInfo
from bst_jax.settings import DataSettings

# Up to this many cells are numbered by an enum and not by a join, since a query with hundreds of
# joins is slow to plan.
_MAX_ENUM_CELLS = 10_000
_LISTS_PER_CHUNK = 100_000


class FittedField(NamedTuple):
    """A `FittedField` says how to write the array of one field."""

    info: FieldInfo
    sql: str  # selects a value from each row of `split_events`
    join: str = ""  # the join that this needs, if any
    encode: Callable[[np.ndarray], np.ndarray] = np.asarray  # from those values to the array


class _Cells(NamedTuple):
    """These are the distinct cells of a field, in sorted order. The empty one comes first."""

    texts: list[str]
    in_training: np.ndarray  # True for each that a training row has
    index_sql: str  # selects the index of a row's cell
    join: str  # the join that this needs, if any


def index_ids(
    db: Connection,
    field: str,
    data: DataSettings,
    folder: Path,
    ready_made: bool,
    parent: EventStore | None = None,
) -> FittedField:
    """Numbers all the log's users or items, and gives codes to those that training saw enough of.

    It makes the DuckDB table `<field>_ids`, and saves the ids and their codes. An id with fewer
    than `data.min_count` training rows gets the code UNKNOWN, unless the parent had a code for it.

    Args:
        db: The database that holds the view `split_events`.
        field: "user" or "item".
        data: The config's settings for the data.
        folder: The store's folder.
        ready_made: Whether the ids in the ready-made histories count too.
        parent: The store whose codes are kept.
    """
    occurrences = f"SELECT {field}_id AS value, split FROM split_events"
    if ready_made:
        occurrences += f" UNION ALL SELECT *, 0 FROM ({_history_values_sql(field, data)})"
    counts = f"SELECT value, count_if(split = 0)::BIGINT AS seen FROM ({occurrences}) GROUP BY ALL"
    first_new_code = _load_inherited_codes(db, field, parent)
    is_rare = f"seen < {data.min_count}"
    rank_among_new = f"row_number() OVER (PARTITION BY {is_rare}, code IS NULL ORDER BY value)"
    new_code = (
        f"CASE WHEN {is_rare} THEN {UNKNOWN} ELSE {first_new_code} - 1 + {rank_among_new} END"
    )
    # The items that training saw come first, so that test rows cannot shift their numbers.
    order = "seen = 0, value" if field == "item" else "value"
    db.execute(f"""CREATE TABLE {field}_ids AS
        SELECT value, (row_number() OVER (ORDER BY {order}) - 1)::INT AS index, seen,
            coalesce(code, {new_code})::INT AS code
        FROM ({counts}) LEFT JOIN {field}_inherited USING (value)""")

    if parent:  # The ids that this log lacks keep their codes too.
        absent = f"FROM {field}_inherited ANTI JOIN {field}_ids USING (value) ORDER BY code"
        _save_table(db, absent, folder, f"{field}_absent")
    _save_table(db, f"SELECT value, code FROM {field}_ids ORDER BY index", folder, field)
    codes = db.execute(f"SELECT code FROM {field}_ids ORDER BY index").fetchnumpy()["code"]
    np.save(folder / f"{field}_codes.npy", np.asarray(codes))

    (in_training,) = first_row(db, f"SELECT count(*) FROM {field}_ids WHERE seen > 0")
    table_rows = max(int(codes.max()) + 1, first_new_code)
    return FittedField(
        info=FieldInfo(table_rows, distinct=len(codes), in_training=in_training),
        sql=f"{field}_ids.index",
        join=f"JOIN {field}_ids ON {field}_id = {field}_ids.value",
    )


def fit_feature(
    db: Connection,
    feature: Feature,
    data: DataSettings,
    folder: Path,
    ready_made: bool,
    parent: EventStore | None,
) -> FittedField:
    """Fits the coding of one feature, and saves its vocabulary and its lists if it has any.

    The store's array holds codes for a numeric feature, and numbers for a categorical one. For a
    list or a vector, it holds the index of each event's cell, which is a row of
    `<field>_lists.npy`. The arguments are as in `index_ids`.
    """
    if feature.kind == "numeric":
        return _fit_buckets(db, feature, data, parent)
    cells = _distinct_cells(db, feature.field)
    if feature.is_vector:
        info = _save_vectors(cells, feature, data, folder, parent)
        return FittedField(info, cells.index_sql, cells.join)

    coded = Vocabulary(_fit_codes(db, feature, data, ready_made, parent))
    vocabulary = coded.including(_distinct_values(db, cells, feature, data))
    codes = vocabulary.feature_codes()
    write_table(folder, feature.field, vocabulary.table())
    np.save(folder / f"{feature.field}_codes.npy", codes)

    table_rows = int(codes.max()) + 1
    numbering = vocabulary.numbering()
    if feature.kind == "categorical":
        number_by_cell = numbering.codes(cells.texts)
        return FittedField(FieldInfo(table_rows), cells.index_sql, cells.join, number_by_cell.take)
    min_width = parent.field_lists(feature.field).shape[1] if parent else 1
    longest = _save_lists(db, cells, feature, numbering, data, folder, min_width)
    info = FieldInfo(table_rows, longest_in_training=longest)
    return FittedField(info, cells.index_sql, cells.join)


def _fit_buckets(
    db: Connection, feature: Feature, data: DataSettings, parent: EventStore | None
) -> FittedField:
    field = feature.field
    edges = parent.schema.fields[field].edges if parent else _bucket_edges(db, field, data)
    return FittedField(
        info=FieldInfo(rows=FIRST_CODE + len(edges) + 1, edges=edges),
        sql=f"coalesce({_number_sql(field)}, 'NaN')",
        encode=Buckets(feature, edges).number_codes,
    )


def _bucket_edges(db: Connection, field: str, data: DataSettings) -> list[float]:
    """Returns edges that put about equally many training rows into each bucket."""
    bucket_count = data.features.numeric_buckets
    shares = [bucket / bucket_count for bucket in range(bucket_count)]
    numbers = f"SELECT {_number_sql(field)} AS x FROM split_events WHERE split = 0"
    finite = f"FROM ({numbers}) WHERE isfinite(x)"
    (quantiles,) = first_row(db, f"SELECT quantile_disc(x, {shares}::DOUBLE[]) {finite}")
    if not quantiles:
        return []
    # An edge at the minimum would make a bucket that training never fills.
    minimum = quantiles[0]
    edges = set(quantiles) - {minimum}
    if len(edges) < bucket_count - 1:
        # A column that is mostly 0 has all its quantiles there. This still tells 0 from the rest.
        (second_smallest,) = first_row(db, f"SELECT min(x) {finite} AND x > {minimum:.17e}")
        if second_smallest is not None:
            edges.add(second_smallest)
    return sorted(edges)


def _distinct_cells(db: Connection, field: str) -> _Cells:
    """Makes the table `<field>_cells`, and returns what it holds."""
    cell = f"coalesce({field}, '')"
    # The empty cell is always listed. It is added as a held-out row, so it is not "in training".
    db.execute(f"""CREATE TABLE {field}_cells AS
        SELECT text, bool_or(split = 0) AS in_training,
            (row_number() OVER (ORDER BY text) - 1)::INT AS index
        FROM (SELECT {cell} AS text, split FROM split_events UNION ALL SELECT '', 1)
        GROUP BY text""")
    table = db.sql(f"FROM {field}_cells ORDER BY index").to_arrow_table()
    if len(table) <= _MAX_ENUM_CELLS:
        texts = f"SELECT text FROM {field}_cells ORDER BY index"
        db.execute(f"CREATE TYPE {field}_kind AS ENUM ({texts})")
        index_sql = f"enum_code({cell}::{field}_kind)::INT"
        join = ""
    else:
        index_sql = f"{field}_cells.index"
        join = f"JOIN {field}_cells ON {cell} = {field}_cells.text"
    return _Cells(table["text"].to_pylist(), table["in_training"].to_numpy(), index_sql, join)


def _distinct_values(
    db: Connection, cells: _Cells, feature: Feature, data: DataSettings
) -> list[str]:
    """Returns the values in a feature's cells, of all splits."""
    if feature.kind == "categorical":
        return cells.texts
    query = f"SELECT DISTINCT unnest({_list_values_sql('text', data)}) FROM {feature.field}_cells"
    return [value for (value,) in db.execute(query).fetchall()]


def _fit_codes(
    db: Connection,
    feature: Feature,
    data: DataSettings,
    ready_made: bool,
    parent: EventStore | None,
) -> pa.Table:
    """Returns the values that have a code, together with those codes and in their order.

    They are the parent's values, and any that training saw at least `data.min_count` times.
    """
    field = feature.field
    value = f"unnest({_list_values_sql(field, data)})" if feature.kind == "multi" else field
    occurrences = f"SELECT {value} AS value FROM split_events WHERE split = 0"
    if ready_made:
        occurrences += f" UNION ALL {_history_values_sql(field, data)}"
    first_new_code = _load_inherited_codes(db, field, parent)
    new_values = f"""
        SELECT value, (row_number() OVER (ORDER BY value) + {first_new_code} - 1)::INT AS code
        FROM ({occurrences}) ANTI JOIN {field}_inherited USING (value)
        WHERE value != {literal(LIST_GAP)}
        GROUP BY value HAVING count(*) >= {data.min_count}"""
    all_values = f"FROM (FROM {field}_inherited UNION ALL {new_values}) ORDER BY code"
    return db.sql(all_values).to_arrow_table()


def _load_inherited_codes(db: Connection, field: str, parent: EventStore | None) -> int:
    """Makes the table `<field>_inherited` of the parent's codes. Returns the first free code."""
    db.execute(f"CREATE TABLE {field}_inherited (value VARCHAR, code INT)")
    if not parent:
        return FIRST_CODE
    for table in (parent.coded_values(field), parent.absent_ids(field)):
        if table is not None:
            db.register("earlier", table)
            # An absent id may have come back while the parent's model was serving.
            new_rows = f"FROM earlier ANTI JOIN {field}_inherited USING (value)"
            db.execute(f"INSERT INTO {field}_inherited {new_rows}")
    return parent.first_free_code(field)


def _save_lists(
    db: Connection,
    cells: _Cells,
    feature: Feature,
    numbering: Vocabulary,
    data: DataSettings,
    folder: Path,
    min_width: int,
) -> int:
    """Saves each cell as a padded row of numbers. Returns the length of the longest in training."""
    query = f"SELECT max(len({_list_values_sql('text', data)})) FROM {feature.field}_cells"
    (longest,) = first_row(db, query)
    width = min(max(longest, min_width), MAX_LIST_LENGTH)
    lists = Lists(feature, numbering, Spelling.from_settings(data).parsed_separator, width)
    chunks = row_chunks(len(cells.texts), _LISTS_PER_CHUNK)
    numbers = np.concatenate([lists.codes(cells.texts[chunk]) for chunk in chunks])
    np.save(folder / f"{feature.field}_lists.npy", numbers)
    lengths = np.count_nonzero(numbers, axis=1)
    return int(lengths[cells.in_training].max(initial=1))


def _save_vectors(
    cells: _Cells, feature: Feature, data: DataSettings, folder: Path, parent: EventStore | None
) -> FieldInfo:
    """Saves each cell as a projected vector, and the projection. The empty cell gets zeros."""
    field = feature.field
    texts = cells.texts[1:]
    in_training = cells.in_training[1:]
    if not in_training.any():
        raise UserError(f"No training row has a value in {feature.column!r}. Check {feature.key}.")
    if parent:
        basis = parent.field_basis(field)
        projected = _project_as_in(parent, texts, feature, data)
    else:
        raw = vectors.cached_vectors(texts, feature, data)
        basis = vectors.fitted_basis(raw[in_training], data.features.vector_dim)
        projected = vectors.projected(raw, basis, feature)
    np.save(folder / f"{field}_basis.npy", basis)
    np.save(folder / f"{field}_lists.npy", np.pad(projected, ((1, 0), (0, 0))))
    if feature.kind == "text":  # With the texts at hand, scoring encodes only new ones.
        table = pa.table({"value": cells.texts, "code": np.arange(len(cells.texts))})
        write_table(folder, field, table)
    return FieldInfo(FIRST_CODE + int(in_training.sum()), longest_in_training=projected.shape[1])


def _project_as_in(
    parent: EventStore, texts: list[str], feature: Feature, data: DataSettings
) -> np.ndarray:
    """Returns the cells' vectors in the parent's projection.

    A cell that holds STORED_VECTOR and a number stands for that row of the parent's vectors.
    """
    stored_rows = [int(text[1:]) if text.startswith(STORED_VECTOR) else 0 for text in texts]
    new_texts = ["" if row else text for row, text in zip(stored_rows, texts, strict=True)]
    known = TextIndex(parent.field_texts(feature.field)) if feature.kind == "text" else None
    # For each cell, one of these two terms is the missing vector, which is all zeros.
    new_vectors = vectors.encode_cells(parent, new_texts, known, feature, data)
    return new_vectors + parent.field_lists(feature.field)[stored_rows]


def _history_values_sql(field: str, data: DataSettings) -> str:
    """Returns SQL for a field's values in the training rows' ready-made histories.

    Only the last `data.max_history` events count, and missing items are skipped first.
    """
    gap = literal(LIST_GAP)
    values = _list_values_sql(f"{field}_history_text", data)
    items = _list_values_sql("item_history_text", data)
    events = f"list_filter(list_zip({values}, {items}), lambda pair: pair[2] != {gap})"
    latest_values = f"[pair[1] FOR pair IN {events}[-{data.max_history}:] IF pair[1] != {gap}]"
    return f"SELECT unnest({latest_values}) FROM split_events WHERE split = 0"


def _list_values_sql(column: str, data: DataSettings) -> str:
    """Returns SQL that splits a column's cell into a list, as `coding.split_lists` does."""
    separator = literal(Spelling.from_settings(data).parsed_separator)
    joiner = literal(LIST_JOINER)
    parts = f"string_split(replace({column}, {separator}, {joiner}), {joiner})"
    return f"list_filter(list_transform({parts}, lambda v: trim(v)), lambda v: v != '')"


def _number_sql(column: str) -> str:
    return f"nullif(try_cast({column} AS DOUBLE), 'NaN')"


def _save_table(db: Connection, query: str, folder: Path, name: str) -> None:
    db.execute(f"COPY ({query}) TO {literal(folder / f'{name}.parquet')}")
