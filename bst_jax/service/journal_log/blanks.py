"""Fills the blanks that the model fills by itself, in the table that `rows.py` describes.

`observe` asks less of a row than training does. It looks up a missing feature of a user or an item,
and it has a default for a weight.
"""

import numpy as np
import pyarrow as pa

from bst_jax.core.batch import FIRST_CODE
from bst_jax.data.features import Feature
from bst_jax.service.journal_log.rows import Rows

_IS_OBSERVED_EVENT = "file = 'events' AND given IS NOT NULL"


def fill_blanks(rows: Rows) -> None:
    """Gives the journal's events every column that the run's main log needs."""
    coder = rows.coder
    store = coder.store
    names = coder.data.columns
    for name in (store.schema.label_column, *store.outcomes, store.schema.position_column):
        if name:
            rows.require_column(name)
    for feature in coder.features:
        if store.schema.homes[feature.field] != "events":
            continue
        rows.require_column(feature.column)
        if feature.scope != "context" and feature.kind == "categorical":
            _look_up(rows, feature)
    if store.weights is not None:
        _fill(rows, rows.require_column(names.weight), store.weights[store.sample("train")].mean())
    if split := rows.column(names.split):
        _fill(rows, split, "train")


def drop_unlabelled(rows: Rows) -> int:
    """Drops the events that a labelled run has observed without any label, and counts them.

    Only a model that reads no labels takes those. It does not learn from them, and training would
    take them for faulty rows.
    """
    store = rows.coder.store
    if not store.labelled or store.outcomes:
        return 0
    label = rows.require_column(store.schema.label_column)
    query = f"DELETE FROM rows WHERE {_IS_OBSERVED_EVENT} AND {label} IS NULL"
    return rows.db.execute(query).fetchall()[0][0]


def _fill(rows: Rows, column: str, value: object) -> None:
    query = f"UPDATE rows SET {column} = ? WHERE {_IS_OBSERVED_EVENT} AND {column} IS NULL"
    rows.db.execute(query, [str(value)])


def _look_up(rows: Rows, feature: Feature) -> None:
    """Fills a categorical feature's blanks with the value that the run has for the user or item."""
    store = rows.coder.store
    column = rows.require_column(feature.column)
    owner = rows.require_column(rows.coder.data.columns[feature.scope])
    is_blank = f"{_IS_OBSERVED_EVENT} AND {column} IS NULL"
    blanks = rows.db.sql(f"SELECT DISTINCT {owner} FROM rows WHERE {is_blank}").to_arrow_table()

    store_rows, _ = rows.coder.look_up(feature, blanks[owner].to_pylist())
    indexes = store.field_values(feature.field).take(store_rows).astype(np.int64) - FIRST_CODE
    has_no_value = (store_rows < 0) | (indexes < 0)
    values = store.field_texts(feature.field).take(pa.array(indexes, mask=has_no_value))
    rows.db.register("known", blanks.append_column("value", values))
    rows.db.execute(f"""UPDATE rows SET {column} = known.value FROM known
        WHERE {is_blank} AND rows.{owner} = known.{owner}""")
