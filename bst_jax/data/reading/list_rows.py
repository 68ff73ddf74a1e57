"""Turning a row that lists several items into a row for each, with its own label and features."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from bst_jax.core.errors import UserError
from bst_jax.data.features import built_in_features, declared_features
from bst_jax.data.reading import labels
from bst_jax.data.reading.conventions import Conventions
from bst_jax.data.reading.item_lists import MARK, find_lists
from bst_jax.data.reading.list_columns import ListColumn, ListSample
from bst_jax.data.reading.spelling import LIST_GAP, LIST_JOINER
from bst_jax.data.reading.sql import Connection, first_row, literal
from bst_jax.data.reading.tables import Column, Table
from bst_jax.settings import DataSettings

_BASKET_WORDS = r"(?i)purchas|buy|bought|order|checkout|cart|basket|paid|sale|transaction"
_LABEL_ADVICE = (
    "Set data.columns.label to a column that lists the ids of the clicked items, or a label for "
    "each item. If every listed item is a positive, set data.columns.label=''."
)
ROW_NUMBER_SQL = "'row ' || list_number"  # of the file's row that an item came from


@dataclass(frozen=True)
class Unlisted:
    """A table with one item a row, and what was learned on the way to it."""

    table: Table
    conventions: Conventions
    notes: tuple[str, ...] = ()
    has_lists_at_one_time: bool = False  # False also where each item of a list has its own time


@dataclass(frozen=True)
class _Lists:
    """The columns of a table that hold lists."""

    items: ListColumn
    clicked: list[ListColumn]
    parallel: list[ListColumn]


def with_shown_items(table: Table, data: DataSettings, required: bool = True) -> Table:
    """The table, in which the column `data.columns.shown_items` stands for that of the item."""
    name = data.columns.shown_items
    key = "data.columns.shown_items"
    if not (name and (required or table.find(name, key))):
        return table
    items = table.require(name, key)
    # Where clicks are rows of their own, they may have their item in the item's column.
    single = table.find(data.columns.item, "data.columns.item")
    if single and data.label.positive_values:
        items = f"coalesce({items}, {single})"
    return table.with_column(data.columns.item, items)


def find_item_lists(
    db: Connection, table: Table, data: DataSettings, earlier: Conventions
) -> Conventions:
    """Finds what separates the items of a cell. A short log goes by its `earlier` one."""
    if earlier.item_separator:
        return earlier

    def go_with_labels(separator: str) -> bool:
        columns = labels.label_columns(table, data)
        if not columns:
            return False
        sample = ListSample(db, table, data, _item_column(table, data, separator))
        return sample.holds_labels(columns[0])

    separator, marked = find_lists(db, table, data, go_with_labels)
    return replace(earlier, item_separator=separator, marked_items=marked)


def one_item_a_row(
    db: Connection,
    table: Table,
    data: DataSettings,
    conventions: Conventions,
    is_history: bool = False,
    beside_behaviour: bool = False,
) -> Unlisted:
    """Splits the table's lists. A history is given to a trained model, and may hold single events.

    The label columns then hold a label, and `data.columns.position` the item's place in its list.
    With `beside_behaviour`, a single item without a label is an event of behaviour, and no list.
    """
    if not conventions.item_separator:
        return Unlisted(table, conventions)
    items = _item_column(table, data, conventions.item_separator)
    sample = ListSample(db, table, data, items)
    clicked = []
    label_lists = []
    for column in labels.label_columns(table, data):
        as_clicked = sample.as_clicked(column)
        as_parallel = sample.as_parallel(column)
        # Small ids may look like grades, and a short history's lists may be clicked throughout.
        if as_clicked and (not as_parallel or column.name in conventions.clicked_lists):
            clicked.append(as_clicked)
        elif as_parallel:
            label_lists.append(as_parallel)
        elif sample.is_blank(column) and column.name in conventions.clicked_lists:
            clicked.append(ListColumn(column, items.separator))
        elif not is_history or conventions.lists_have_labels:
            _refuse_one_label_for_a_list(db, table, data, items, column)
    if not (is_history or clicked or conventions.marked_items or data.clicks_path):
        _refuse_unnamed_labels(table, data, sample)
    taken = [items.column, *(found.column for found in (*clicked, *label_lists))]
    features = map(sample.as_parallel, (c for c in _per_item(table, data) if c not in taken))
    lists = _Lists(items, clicked, [*label_lists, *filter(None, features)])

    table = _with_parsed_lists(db, table, lists)
    notes, empty = _check_lists(db, table, data, lists)
    conventions = replace(
        conventions,
        clicked_lists=_names(conventions.clicked_lists, clicked),
        label_lists=_names(conventions.label_lists, label_lists),
    )
    parallel = [found.column for found in lists.parallel]
    at_one_time = table.column(data.columns.timestamp, "data.columns.timestamp") not in parallel
    is_listed = _is_listed_sql(table, data, conventions, beside_behaviour)
    table = _unnested(table, lists, is_history)
    for found in label_lists:  # A request without a click may have no list of labels at all.
        label = table.require(found.column.name, "data.columns.label")
        blank = f"{found.column.text} IS NULL AND size > 1"
        table = table.with_column(found.column.name, f"if({blank}, '0', {label})")
    if conventions.marked_items and not table.find("label", "data.columns.label"):
        table = table.with_column(items.column.name, f"regexp_replace(listed, '{MARK}', '')")
        table = table.with_column("label", f"nullif(regexp_extract(listed, '{MARK}', 1), '')")
    has_lists = not (is_history and sample.is_blank(items.column)) or _shown_sql(table, data)
    if has_lists and at_one_time:
        table = _with_positions(table, data, parallel, is_listed)
    if empty and not is_history and (data.columns.shown_items or conventions.lists_have_labels):
        # A search without results is no damaged row, however many there are.
        table = replace(table, relation=f"(FROM {table.relation} WHERE items IS NOT NULL)")
        notes += (f"Left out {empty:,} row(s) that show no item.",)
    return Unlisted(table, conventions, notes, at_one_time)


def _shown_sql(table: Table, data: DataSettings) -> str | None:
    name = data.columns.shown_items
    return table.find(name, "data.columns.shown_items") if name else None


def _is_listed_sql(
    table: Table, data: DataSettings, conventions: Conventions, beside_behaviour: bool
) -> str:
    """SQL for whether a row with a single item is a list of one, and no click or behaviour."""
    label = labels.label_column(table, data)
    if label and not conventions.lists_have_labels:
        return f"{labels.label_sql(label, data.label)} = 0"
    if shown := _shown_sql(table, data):
        return f"{shown} IS NOT NULL"
    return f"{label or 'NULL'} IS NOT NULL" if beside_behaviour else "true"


def _with_positions(
    table: Table, data: DataSettings, parallel: list[Column], is_listed: str
) -> Table:
    """The table with each item's place in its list, unless a parallel list gives the positions."""
    name = data.columns.position
    stated = table.column(name, "data.columns.position") if name else None
    if not name or (stated and stated.name in (column.name for column in parallel)):
        return table
    alone = f"coalesce({stated.text if stated else 'NULL'}, if({is_listed}, '1', NULL))"
    return table.with_column(name, f"if(size > 1, place::VARCHAR, {alone})")


def _item_column(table: Table, data: DataSettings, separator: str) -> ListColumn:
    return ListColumn(table.require_column(data.columns.item, "data.columns.item"), separator)


def _names(earlier: Sequence[str], found: list[ListColumn]) -> tuple[str, ...]:
    return tuple(dict.fromkeys([*earlier, *(each.column.name for each in found)]))


def _per_item(table: Table, data: DataSettings) -> list[Column]:
    """The columns that may have a value for each item. A list-valued feature is the whole row's."""
    features = built_in_features(data) + declared_features(data)
    names = [f.column for f in features if f.scope != "user" and not f.holds_lists]
    names += [data.columns[role] for role in ("timestamp", "request", "position", "weight")]
    columns = (table.column(name, "data.columns") for name in names if name)
    return [*dict.fromkeys(filter(None, columns))]


def _with_parsed_lists(db: Connection, table: Table, lists: _Lists) -> Table:
    """The table with the lists `items`, `clicked_N` and `parallel_N`, and its rows' numbers."""
    named = {"items": lists.items}
    named |= {f"clicked_{n}": found for n, found in enumerate(lists.clicked)}
    named |= {f"parallel_{n}": found for n, found in enumerate(lists.parallel)}
    cells = ", ".join(f"{found.column.text} AS {name}_cell" for name, found in named.items())
    parsed = ", ".join(
        f"{found.values_sql(table, f'{name}_cell')} AS {name}" for name, found in named.items()
    )
    # Parsing takes most of the time, and several queries read the table.
    db.execute(f"""CREATE TABLE parsed_lists AS SELECT *, {parsed}
        FROM (SELECT *, row_number() OVER () AS list_number, {cells} FROM {table.relation})""")
    return replace(table, relation="parsed_lists")


def _check_lists(
    db: Connection, table: Table, data: DataSettings, lists: _Lists
) -> tuple[tuple[str, ...], int]:
    """Refuses a parallel list of another length. Returns notes, and the number of empty lists."""
    uneven = [
        f"min((list_number, len(items), {length})) FILTER (len(items) != {length})"
        for length in (f"len(parallel_{n})" for n in range(len(lists.parallel)))
    ]
    unshown = [
        f"count_if(len(items) > 1 AND NOT list_has_all(items, clicked_{n}))"
        for n in range(len(lists.clicked))
    ]
    measures = ", ".join(["count_if(len(items) > 1)", "count_if(items IS NULL)", *uneven, *unshown])
    split, empty, *figures = first_row(db, f"SELECT {measures} FROM {table.relation}")
    name = data.columns.shown_items or data.columns.item
    for found, first in zip(lists.parallel, figures, strict=False):
        if first:
            row, items, values = first
            raise UserError(
                f"{table.label}, row {row:,}, has {items} item(s) in {name!r}, but {values} "
                f"value(s) in {found.column.name!r}. Give each item a value there, with NA for a "
                "missing one."
            )
    notes = []
    if split and not (data.columns.shown_items or lists.clicked or lists.parallel):
        notes.append(
            f"Split {split:,} cell(s) of {name!r} into an event for each item. If each cell is "
            "one id, list that column in data.literal_values."
        )
    for found, rows in zip(lists.clicked, figures[len(uneven) :], strict=True):
        if rows:
            notes.append(
                f"In {rows:,} row(s), {found.column.name!r} has an item that {name!r} does not "
                "list. Those clicks label nothing."
            )
    return tuple(notes), empty


def _unnested(table: Table, lists: _Lists, is_history: bool) -> Table:
    """The table with a row for each item, which is `listed` at its `place` in a list of `size`."""
    values = "".join(
        f", unnest(parallel_{n}[:size]) AS value_{n}" for n in range(len(lists.parallel))
    )
    relation = f"""(FROM (
        SELECT *, unnest(coalesce(items, [NULL])) AS listed,
            unnest(generate_series(1, size)) AS place {values}
        FROM (SELECT *, coalesce(len(items), 1) AS size FROM {table.relation}))
        WHERE listed IS DISTINCT FROM {literal(LIST_GAP)})"""
    table = replace(table, relation=relation).with_column(lists.items.column.name, "listed")
    for n, found in enumerate(lists.parallel):
        table = table.with_column(found.column.name, f"nullif(value_{n}, {literal(LIST_GAP)})")
    for n, found in enumerate(lists.clicked):
        label = f"if(list_contains(clicked_{n}, listed), '1', '0')"
        if is_history:  # A single event may come with a plain label, or as behaviour without any.
            cell = f"clicked_{n}_cell"
            plain = f"size = 1 AND coalesce({cell}, '0') IN ('0', '1', 'false', 'true')"
            label = f"if({plain}, {cell}, {label})"
        table = table.with_column(found.column.name, label)
    return table


def _refuse_one_label_for_a_list(
    db: Connection, table: Table, data: DataSettings, items: ListColumn, label: Column
) -> None:
    """One label may only stand for a basket, as `purchase` does, or for a list without a click."""
    values = data.label.positive_values
    is_basket = values and all(re.search(_BASKET_WORDS, str(value)) for value in values)
    has_requests = data.columns.shown_items or table.find(
        data.columns.request, "data.columns.request"
    )
    if is_basket and not has_requests:
        return
    value = labels.label_sql("label_cell", data.label)
    example = first_row(
        db,
        f"""SELECT item_cell, label_cell FROM (
            SELECT {items.column.text} AS item_cell, {label.text} AS label_cell
            FROM {table.relation})
        WHERE label_cell IS NOT NULL AND {value} IS DISTINCT FROM 0
            AND len({items.values_sql(table, "item_cell")}) > 1 LIMIT 1""",
    )
    if example:
        shown, given = (text.replace(LIST_JOINER, ", ")[:60] for text in example)
        raise UserError(
            f"{table.label} has the list {shown!r} with {given!r} in {label.name!r}, and one label "
            f"cannot tell which item of a list was clicked. {_LABEL_ADVICE}"
        )


def _refuse_unnamed_labels(table: Table, data: DataSettings, sample: ListSample) -> None:
    """Refuses lists without labels if a column that no key names seems to hold their clicks."""
    if not data.columns.label or labels.label_columns(table, data):
        return
    for column in labels.unused_columns(table, data):
        if sample.holds_labels(column):
            raise UserError(
                f"{table.label} has lists of items in {data.columns.item!r} and no column 'label', "
                f"but the lists in {column.name!r} seem to tell which were clicked. Set "
                f"data.columns.label={column.name} to predict that, or data.columns.label='' to "
                "count every listed item as a positive."
            )
    for column in labels.unused_columns(table, data):
        if re.search("(?i)click", column.name):
            raise UserError(
                f"{table.label} has lists of items in {data.columns.item!r} and no column 'label', "
                f"and {column.name!r} cannot tell which item of a list was clicked. {_LABEL_ADVICE}"
            )
