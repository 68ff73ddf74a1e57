"""This module checks a table whose rows list several items, before `list_rows` splits them.

It refuses lists for which it is unclear which item was clicked, or whose column of clicks would be
overlooked. It also refuses a *parallel* list, which should have a value for each item, if its
length differs from that of the items' list.
"""

import re
from typing import NamedTuple

from bst_jax.core.errors import UserError
from bst_jax.data.reading import labels
from bst_jax.data.reading.list_columns import ListColumn, ListColumns, ListSample
from bst_jax.data.reading.spelling import LIST_JOINER
from bst_jax.data.reading.sql import Connection, first_row
from bst_jax.data.reading.tables import Column, Table
from bst_jax.settings import DataSettings

# A label with one of these words, such as `purchase`, applies to all the items of its row.
_BASKET_WORDS = r"(?i)purchas|buy|bought|order|checkout|cart|basket|paid|sale|transaction"
_LABEL_ADVICE = (
    "Set data.columns.label to a column that lists the ids of the clicked items, or a label for "
    "each item. If every listed item is a positive, set data.columns.label=''."
)


class ListReport(NamedTuple):
    """A `ListReport` has notes for the user, and the number of rows that list no item."""

    notes: tuple[str, ...]
    empty_lists: int


def refuse_one_label_for_a_list(
    db: Connection, table: Table, data: DataSettings, items: ListColumn, label: Column
) -> None:
    """Refuses a list of several items with a single label, which cannot say which was clicked.

    One label is fine for a basket, as `purchase` is, and for a list without any click.
    """
    positive_values = data.label.positive_values
    is_basket = positive_values and all(
        re.search(_BASKET_WORDS, str(value)) for value in positive_values
    )
    has_requests = data.columns.shown_items or table.find(
        data.columns.request, "data.columns.request"
    )
    if is_basket and not has_requests:
        return
    example = first_row(
        db,
        f"""SELECT item_cell, label_cell
        FROM (SELECT {items.column.text} AS item_cell, {label.text} AS label_cell
            FROM {table.relation})
        WHERE label_cell IS NOT NULL
            AND {labels.label_sql("label_cell", data.label)} IS DISTINCT FROM 0
            AND len({items.values_sql(table, "item_cell")}) > 1
        LIMIT 1""",
    )
    if example:
        item_text = example[0].replace(LIST_JOINER, ", ")[:60]
        label_text = example[1].replace(LIST_JOINER, ", ")[:60]
        raise UserError(
            f"{table.label} has the list {item_text!r} with {label_text!r} in {label.name!r}, and "
            f"one label cannot tell which item of a list was clicked. {_LABEL_ADVICE}"
        )


def refuse_unnamed_labels(table: Table, data: DataSettings, sample: ListSample) -> None:
    """Refuses lists without labels if a column that the config omits seems to hold their clicks."""
    if not data.columns.label or labels.label_columns(table, data):
        return
    unused_columns = labels.unused_columns(table, data)
    problem = f"{table.label} has lists of items in {data.columns.item!r} and no column 'label',"
    for column in unused_columns:
        if sample.holds_labels(column):
            raise UserError(
                f"{problem} but the lists in {column.name!r} seem to tell which were clicked. Set "
                f"data.columns.label={column.name} to predict that, or data.columns.label='' to "
                "count every listed item as a positive."
            )
    for column in unused_columns:
        if re.search("(?i)click", column.name):
            raise UserError(
                f"{problem} and {column.name!r} cannot tell which item of a list was clicked. "
                f"{_LABEL_ADVICE}"
            )


def check_parsed_lists(
    db: Connection, table: Table, data: DataSettings, lists: ListColumns
) -> ListReport:
    """Refuses a parallel list of the wrong length, and reports on the other lists.

    The table's relation is `parsed_lists`, which `list_rows` describes.
    """
    # For each parallel column, this gives its first uneven row, with the two lengths.
    uneven_measures = [
        f"""min((list_number, len(items), len(parallel_{index})))
            FILTER (len(items) != len(parallel_{index}))"""
        for index in range(len(lists.parallel))
    ]
    # For each column of clicks, this counts the rows with a click on an item that is not listed.
    unlisted_measures = [
        f"count_if(len(items) > 1 AND NOT list_has_all(items, clicked_{index}))"
        for index in range(len(lists.clicked))
    ]
    measures = ["count_if(len(items) > 1)", "count_if(items IS NULL)"]
    measures += uneven_measures + unlisted_measures
    long_lists, empty_lists, *by_column = first_row(
        db, f"SELECT {', '.join(measures)} FROM {table.relation}"
    )
    uneven_rows = by_column[: len(uneven_measures)]
    unlisted_counts = by_column[len(uneven_measures) :]

    name = data.columns.shown_items or data.columns.item
    for parallel, uneven_row in zip(lists.parallel, uneven_rows, strict=True):
        if uneven_row:
            row_number, item_count, value_count = uneven_row
            raise UserError(
                f"{table.label}, row {row_number:,}, has {item_count} item(s) in {name!r}, but "
                f"{value_count} value(s) in {parallel.column.name!r}. Give each item a value "
                "there, with NA for a missing one."
            )

    notes = []
    # Unless the user or another column confirms that the cells are lists, the split was a guess.
    if long_lists and not (data.columns.shown_items or lists.clicked or lists.parallel):
        notes.append(
            f"Split {long_lists:,} cell(s) of {name!r} into an event for each item. If each cell "
            "is one id, list that column in data.literal_values."
        )
    for clicked, rows in zip(lists.clicked, unlisted_counts, strict=True):
        if rows:
            notes.append(
                f"In {rows:,} row(s), {clicked.column.name!r} has an item that {name!r} does not "
                "list. Those clicks label nothing."
            )
    return ListReport(tuple(notes), empty_lists)
