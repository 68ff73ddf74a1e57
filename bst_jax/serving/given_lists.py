"""Splits the rows of a given table that list several items, such as a basket or a whole request.

A *given* table is one that a caller passes in, as opposed to the log that the run trained on.
"""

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
    """Returns the table with a row for each listed item, split as the run's log was.

    Unlike in training, the table needs only the main label, and may lack even that.

    Args:
        db: The database in which the table is open.
        table: The given table.
        coder: The coder of this call.
        conventions: How the run's log wrote its lists.
        beside_behaviour: Whether some of the rows may be behaviour, which has no label.
    """
    data = coder.data
    table = list_rows.with_shown_items(table, data, required=False)

    # Even if the run's log listed its labels, a single event may come with a plain `label`.
    label_name = main_label_name(table, coder)
    plain_label = table.find("label", "data.columns.label")
    may_use_plain_label = conventions.lists_have_labels
    if may_use_plain_label and plain_label and not table.find(label_name, "data.columns.label"):
        table = table.with_column(label_name, plain_label)

    columns = replace(data.columns, labels=data.columns.labels[:1])
    if not table.find(label_name, "data.columns.label"):
        columns = replace(columns, label="", labels=())
        data = replace(data, label=LabelRule())

    # Splitting gives each item its place in the list as a display position. That would make a
    # basket's items look like impressions, so it is turned off unless the run uses positions.
    feature_names = {plain_name(feature.column) for feature in coder.features}
    if not (coder.store.schema.has_requests or plain_name(columns.position) in feature_names):
        columns = replace(columns, position="")

    data = replace(data, columns=columns)
    split = list_rows.split_item_lists(
        db, table, data, conventions, is_history=True, beside_behaviour=beside_behaviour
    )
    return split.table
