"""What each column of a log's files was used for, so that a user sees what was passed over."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from bst_jax.data.reading import order_lines
from bst_jax.data.reading.log import Log
from bst_jax.data.reading.requests import position_column
from bst_jax.data.reading.sources import DERIVED_PART, Source
from bst_jax.data.reading.spelling import plain_name
from bst_jax.data.reading.tables import Table
from bst_jax.settings import DataSettings

UNUSED = "unused"
_EXTRAS = ("request", "weight", "split", "true_probability", "item_history", "category_history")


class ColumnRole(NamedTuple):
    table: str  # events, users, items, behaviour or clicks
    column: str
    role: str


def roles_in(
    name: str, table: Table, source: Source, data: DataSettings, log: Log
) -> list[ColumnRole]:
    """Each column of the table's files, in their order, with its roles or as unused."""
    if name in ("users", "items"):
        uses = [(data.columns[name[:-1]], name[:-1]), *_features(log, name)]
    else:
        uses = [*_keys(table, data, log), *_features(log, "events"), *_marks(table, data, log)]
    roles = defaultdict(list)
    for wanted, role in uses:
        if not (column := wanted and table.column(wanted, "data.columns")):
            continue
        for used in [column.name] if column.original else _parts_of(column.name, table, source):
            roles[used].append(role)
    return [
        ColumnRole(name, column.name, ", ".join(dict.fromkeys(roles[column.name])) or UNUSED)
        for column in table.columns
        if column.original
    ]


def _parts_of(derived: str, table: Table, source: Source) -> list[str]:
    """The files' columns from which a layout makes this one."""
    parts = {*map(plain_name, re.findall(DERIVED_PART, str(source.derived[derived])))}
    return [column.name for column in table.columns if plain_name(column.name) in parts]


def _keys(table: Table, data: DataSettings, log: Log) -> Iterator[tuple[str, str]]:
    columns = data.columns
    conventions = log.conventions
    yield columns.user, "user"
    yield (
        columns.shown_items or columns.item,
        "list of items" if conventions.item_separator else "item",
    )
    yield columns.timestamp, "time"
    for label in map(str, columns.labels or [log.label_column]):
        yield label, "list of clicked items" if label in conventions.clicked_lists else "label"
    for extra in _EXTRAS:
        if extra in log.extras:
            yield columns[extra] or extra, extra.replace("_", " ")
    if "shown" in log.extras and (position := position_column(table, data, required=False)):
        yield position.name, "position"


def _features(log: Log, home: str) -> Iterator[tuple[str, str]]:
    for feature in (feature for feature, found in log.homes.items() if found == home):
        is_declared = feature.field.startswith("feature")
        yield feature.column, f"{feature.scope} feature" if is_declared else feature.field


def _marks(table: Table, data: DataSettings, log: Log) -> Iterator[tuple[str, str]]:
    """The columns that no key names, but that decide which rows are events and whose they are."""
    for exclusion in log.conventions.exclusions:
        if exclusion.column not in (data.columns.user, data.columns.item):
            yield exclusion.column, "checked for refunds and removals"
    if log.conventions.order_lines and (order := order_lines.order_column(table)):
        yield order.name, "order number"
