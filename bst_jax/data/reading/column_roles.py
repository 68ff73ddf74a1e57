"""This module lists what each column of a log's files was used for.

The list is shown to the user, who can then see at once if a column was passed over or misread.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from bst_jax.data.reading import order_lines
from bst_jax.data.reading.log import Log
from bst_jax.data.reading.requests import position_column
from bst_jax.data.reading.sources import COLUMN_PLACEHOLDER, Source
from bst_jax.data.reading.spelling import plain_name
from bst_jax.data.reading.tables import Table
from bst_jax.settings import DataSettings

UNUSED = "unused"
_EXTRAS = ("request", "weight", "split", "true_probability", "item_history", "category_history")


class ColumnRole(NamedTuple):
    """A `ColumnRole` says what one column of a file was used for.

    Attributes:
        table: "events", "users", "items", "behaviour" or "clicks".
        column: The column's name in the file.
        role: Its uses in words, such as "label, action", or UNUSED.
    """

    table: str
    column: str
    role: str


class _Use(NamedTuple):
    """A `_Use` is one role, with the name of the column that would fill it if the table has it."""

    column: str
    role: str


def column_roles(
    table_name: str, table: Table, source: Source, data: DataSettings, log: Log
) -> list[ColumnRole]:
    """Returns the role of each column of a table's files, in their order.

    Args:
        table_name: "events", "users", "items", "behaviour" or "clicks".
        table: The table as it was opened, before any list was split.
        source: Its files.
        data: The settings under which it was read.
        log: The log that was loaded from it.
    """
    if table_name in ("users", "items"):
        scope = table_name.removesuffix("s")
        uses = [_Use(data.columns[scope], scope), *_feature_uses(log, table_name)]
    else:
        uses = [
            *_configured_uses(table, data, log),
            *_feature_uses(log, "events"),
            *_inferred_uses(table, data, log),
        ]

    roles_by_column = defaultdict(list)
    for use in uses:
        column = table.column(use.column, "data.columns") if use.column else None
        if not column:
            continue
        # A column that a data set's layout computes is in no file, so its inputs get its role.
        names = [column.name] if column.original else _input_columns(column.name, table, source)
        for name in names:
            roles_by_column[name].append(use.role)

    roles = []
    for column in table.columns:
        if column.original:
            description = ", ".join(dict.fromkeys(roles_by_column[column.name]))
            roles.append(ColumnRole(table_name, column.name, description or UNUSED))
    return roles


def _input_columns(derived: str, table: Table, source: Source) -> list[str]:
    """Returns the names of the columns from which a layout computes the column `derived`."""
    formulas = str(source.derived[derived])
    inputs = {plain_name(name) for name in re.findall(COLUMN_PLACEHOLDER, formulas)}
    return [column.name for column in table.columns if plain_name(column.name) in inputs]


def _configured_uses(table: Table, data: DataSettings, log: Log) -> Iterator[_Use]:
    """Yields the uses that the keys of `data.columns` give to columns, other than as features."""
    columns = data.columns
    conventions = log.conventions
    yield _Use(columns.user, "user")
    item_role = "list of items" if conventions.item_separator else "item"
    yield _Use(columns.shown_items or columns.item, item_role)
    yield _Use(columns.timestamp, "time")
    for label in map(str, columns.labels or [log.label_column]):
        label_role = "list of clicked items" if label in conventions.clicked_lists else "label"
        yield _Use(label, label_role)
    for extra in _EXTRAS:
        if extra in log.extras:
            yield _Use(columns[extra] or extra, extra.replace("_", " "))
    if "shown" in log.extras:
        position = position_column(table, data, required=False)
        if position:
            yield _Use(position.name, "position")


def _feature_uses(log: Log, table_name: str) -> Iterator[_Use]:
    """Yields a use for each feature that this table holds."""
    for feature, feature_table in log.feature_tables.items():
        if feature_table == table_name:
            is_declared = feature.field.startswith("feature")  # not the category or the action
            yield _Use(feature.column, f"{feature.scope} feature" if is_declared else feature.field)


def _inferred_uses(table: Table, data: DataSettings, log: Log) -> Iterator[_Use]:
    """Yields the uses of columns that were recognised by name: refunds and order numbers."""
    for rule in log.conventions.exclusions:
        if rule.column not in (data.columns.user, data.columns.item):
            yield _Use(rule.column, "checked for refunds and removals")
    order = order_lines.order_column(table)
    if log.conventions.order_lines and order:
        yield _Use(order.name, "order number")
