"""Splitting the lists of items among the events that a trained model is given."""

from dataclasses import replace

from bst_jax.data.reading import list_rows
from bst_jax.data.reading.conventions import Conventions
from bst_jax.data.reading.spelling import plain_name
from bst_jax.data.reading.sql import Connection
from bst_jax.data.reading.tables import Table
from bst_jax.serving.coder import Coder
from bst_jax.serving.given_impressions import main_label_name
from bst_jax.settings import LabelRule


def with_one_item_a_row(
    db: Connection, table: Table, coder: Coder, conventions: Conventions, beside_behaviour: bool
) -> Table:
    """The table as the run's log was split. It needs only the main label, and may lack that."""
    data = coder.data
    table = list_rows.with_shown_items(table, data, required=False)
    name = main_label_name(table, coder)
    plain = table.find("label", "data.columns.label")
    if conventions.lists_have_labels and plain and not table.find(name, "data.columns.label"):
        table = table.with_column(name, plain)
    columns = replace(data.columns, labels=data.columns.labels[:1])
    if not table.find(name, "data.columns.label"):
        columns = replace(columns, label="", labels=())
        data = replace(data, label=LabelRule())
    is_feature = any(plain_name(f.column) == plain_name(columns.position) for f in coder.features)
    if not (coder.store.schema.has_requests or is_feature):
        columns = replace(columns, position="")  # A basket's items must not look like impressions.
    data = replace(data, columns=columns)
    return list_rows.one_item_a_row(
        db, table, data, conventions, is_history=True, beside_behaviour=beside_behaviour
    ).table
