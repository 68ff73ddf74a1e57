"""Integer codes for ids and features, fitted on training rows alone."""

from pathlib import Path

import numpy as np

from bst_jax.core.batch import FIRST_CODE, UNKNOWN
from bst_jax.core.errors import UserError
from bst_jax.data.features import Feature
from bst_jax.data.reading.spelling import LIST_GAP, LIST_JOINER, Spelling
from bst_jax.data.reading.sql import Connection, first_row, literal
from bst_jax.data.store import vectors
from bst_jax.data.store.coding import refuse_long_list
from bst_jax.data.store.earlier import STORED_VECTOR
from bst_jax.data.store.events import EventStore
from bst_jax.settings import DataSettings

_FEW_VALUES = 10_000  # These are coded without a join, since hundreds of joins are slow to plan.


def index_ids(
    db: Connection,
    field: str,
    data: DataSettings,
    folder: Path,
    ready_made: bool,
    parent: EventStore | None = None,
) -> dict[str, int]:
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
    rows = max(int(codes.max()) + 1, first)
    return {"rows": rows, "distinct": len(codes), "in_training": in_training}


def fit_feature(
    db: Connection,
    feature: Feature,
    data: DataSettings,
    folder: Path,
    ready_made: bool,
    parent: EventStore | None,
) -> tuple[str, str, dict]:
    """(SQL for the feature's code, the join that it needs, facts for the store).

    A multi-valued feature's code is the number of its list among the distinct lists.
    """
    field, separator = feature.field, Spelling.of(data).remaining_separator
    of_list = (
        f"{field}_lists.index",
        f"JOIN {field}_lists ON coalesce({field}, '') = {field}_lists.text",
    )
    if feature.kind == "numeric":
        edges = parent.facts["fields"][field]["edges"] if parent else _edges(db, field, data)
        return _bucket_sql(field, edges), "", {"rows": FIRST_CODE + len(edges) + 1, "edges": edges}
    if feature.is_vector:
        return *of_list, _code_vectors(db, feature, data, folder, parent)
    value = field
    if feature.kind == "multi":
        value = f"unnest({_split_list(field, separator)})"
    values = f"SELECT {value} AS value FROM split_events WHERE split = 0"
    if ready_made:
        values += f" UNION ALL {_values_in_histories(field, data)}"
    first = _inherit(db, field, parent)
    db.execute(f"""CREATE TABLE {field}_codes AS FROM {field}_inherited UNION ALL
        SELECT value, (row_number() OVER (ORDER BY value) + {first} - 1)::INT AS code
        FROM ({values}) ANTI JOIN {field}_inherited USING (value) WHERE value != {literal(LIST_GAP)}
        GROUP BY value HAVING count(*) >= {data.min_count}""")
    _save(db, f"FROM {field}_codes ORDER BY code", folder, field)
    facts = {"rows": FIRST_CODE + first_row(db, f"SELECT count(*) FROM {field}_codes")[0]}
    if feature.kind == "multi":
        return *of_list, facts | _code_lists(db, feature, separator, folder)
    if FIRST_CODE < facts["rows"] <= _FEW_VALUES:
        db.execute(
            f"CREATE TYPE {field}_kind AS ENUM (SELECT value FROM {field}_codes ORDER BY code)"
        )
        number = f"enum_code(try_cast({field} AS {field}_kind))::INT"
        return f"coalesce({number} + {FIRST_CODE}, {UNKNOWN})", "", facts
    join = f"LEFT JOIN {field}_codes ON {field} = {field}_codes.value"
    return f"coalesce({field}_codes.code, {UNKNOWN})", join, facts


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


def _bucket_sql(column: str, edges: list[float]) -> str:
    number = _number(column)

    def search(low: int, high: int) -> str:
        if low == high:
            return str(FIRST_CODE + low)
        middle = (low + high) // 2
        below, above = search(low, middle), search(middle + 1, high)
        return f"CASE WHEN {column}::DOUBLE < {edges[middle]:.17e} THEN {below} ELSE {above} END"

    return f"CASE WHEN {number} IS NULL THEN {UNKNOWN} ELSE {search(0, len(edges))} END"


def _number(column: str) -> str:
    return f"nullif(try_cast({column} AS DOUBLE), 'NaN')"


def _edges(db: Connection, field: str, data: DataSettings) -> list[float]:
    buckets = data.features.numeric_buckets
    shares = [i / buckets for i in range(buckets)]
    (quantiles,) = first_row(
        db,
        f"""SELECT quantile_disc(x, {shares}::DOUBLE[]) FROM
        (SELECT {_number(field)} AS x FROM split_events WHERE split = 0) WHERE isfinite(x)""",
    )
    # An edge at the minimum would make a bucket that training never fills.
    edges = sorted(set(quantiles or ()))[1:]
    if quantiles and len(edges) < buckets - 1:
        edges = _with_edge_above_minimum(db, field, quantiles[0], edges)
    return edges


def _with_edge_above_minimum(
    db: Connection, field: str, minimum: float, edges: list[float]
) -> list[float]:
    """A column that is mostly 0 has all its quantiles there; this still tells 0 from the rest."""
    (next_value,) = first_row(
        db,
        f"""SELECT min(x) FROM (SELECT {_number(field)} AS x FROM split_events WHERE split = 0)
        WHERE isfinite(x) AND x > {minimum:.17e}""",
    )
    return edges if next_value is None else sorted({*edges, next_value})


def _code_lists(db: Connection, feature: Feature, separator: str, folder: Path) -> dict[str, int]:
    field = feature.field
    db.execute(f"""CREATE TABLE {field}_lists AS
        SELECT text, in_training, (row_number() OVER (ORDER BY text) - 1)::INT AS index,
            {_split_list("text", separator)} AS parts
        FROM (SELECT coalesce({field}, '') AS text, bool_or(split = 0) AS in_training
              FROM split_events GROUP BY ALL)""")
    longest, longest_in_training = first_row(
        db, f"SELECT max(len(parts)), max(len(parts) * in_training::INT) FROM {field}_lists"
    )
    refuse_long_list(feature, longest)
    coded = db.execute(f"""
        SELECT index, place - 1 AS place, coalesce(code, {UNKNOWN}) AS code
        FROM (SELECT index, unnest(parts) AS value, generate_subscripts(parts, 1) AS place
              FROM {field}_lists) LEFT JOIN {field}_codes USING (value)""").fetchnumpy()
    (count,) = first_row(db, f"SELECT count(*) FROM {field}_lists")
    lists = np.zeros((count, max(longest, 1)), np.int32)
    lists[:, 0] = feature.code_of_empty_list
    lists[coded["index"], coded["place"]] = coded["code"]
    np.save(folder / f"{field}_lists.npy", lists)
    return {"longest_in_training": max(longest_in_training, 1)}


def _code_vectors(
    db: Connection, feature: Feature, data: DataSettings, folder: Path, parent: EventStore | None
) -> dict[str, int]:
    """Row 0 of the lists stands for a missing vector."""
    field = feature.field
    db.execute(f"""CREATE TABLE {field}_lists AS
        SELECT text, bool_or(split = 0) AS in_training,
            (row_number() OVER (ORDER BY text) - 1)::INT AS index
        FROM (SELECT coalesce({field}, '') AS text, split FROM split_events UNION ALL SELECT '', 1)
        GROUP BY text""")
    found = db.sql(f"FROM {field}_lists WHERE index > 0 ORDER BY index").to_arrow_table()
    if not (in_training := found["in_training"].to_numpy()).any():
        raise UserError(f"No training row has a value in {feature.column!r}. Check {feature.key}.")
    texts = found["text"].to_pylist()
    if parent:
        basis, rows = parent[f"{field}_basis"], _vectors_as_in(parent, texts, feature, data)
    else:
        raw = vectors.cached_vectors(texts, feature, data)
        basis = vectors.fitted_basis(raw[in_training], data.features.vector_dim)
        rows = vectors.projected(raw, basis, feature)
    np.save(folder / f"{field}_basis.npy", basis)
    np.save(folder / f"{field}_lists.npy", np.pad(rows, ((1, 0), (0, 0))))
    if feature.kind == "text":  # So that scoring needs the encoder for new texts alone.
        _save(
            db,
            f"SELECT text AS value, index AS code FROM {field}_lists ORDER BY index",
            folder,
            field,
        )
    return {"rows": FIRST_CODE + int(in_training.sum()), "longest_in_training": rows.shape[1]}


def _vectors_as_in(
    store: EventStore, texts: list[str], feature: Feature, data: DataSettings
) -> np.ndarray:
    stored = [int(text[1:]) if text.startswith(STORED_VECTOR) else 0 for text in texts]
    others = ["" if row else text for row, text in zip(stored, texts, strict=True)]
    rows = vectors.coded_as_in(store, others, feature, data)
    return rows + store[f"{feature.field}_lists"][stored]


def _save(db: Connection, query: str, folder: Path, field: str) -> None:
    db.execute(f"COPY ({query}) TO {literal(folder / f'{field}.parquet')}")
