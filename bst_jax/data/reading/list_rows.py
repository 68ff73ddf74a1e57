"""Turning a row that lists several items into a row for each, with its own label and features."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from bst_jax.core.errors import UserError
from bst_jax.data.features import built_in_features, declared_features
from bst_jax.data.reading import labels
from bst_jax.data.reading.conventions import Conventions
from bst_jax.data.reading.item_lists import MARK, find_lists
from bst_jax.data.reading.list_columns import ListColumn, ListSample
from bst_jax.data.reading.spelling import LIST_JOINER
from bst_jax.data.reading.sql import Connection, first_row
from bst_jax.data.reading.tables import Column, Table
from bst_jax.settings import DataSettings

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
    if name and (required or table.find(name, key)):
        return table.with_column(data.columns.item, table.require(name, key))
    return table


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
) -> Unlisted:
    """Splits the table's lists. A history is given to a trained model, and may hold single events.

    The label columns then hold a label, and `data.columns.position` the item's place in its list.
    """
    if not conventions.item_separator:
        return Unlisted(table, conventions)
    items = _item_column(table, data, conventions.item_separator)
    sample = ListSample(db, table, data, items)
    clicked = []
    label_lists = []
    for column in labels.label_columns(table, data):
        if found := sample.as_clicked(column):
            clicked.append(found)
        elif found := sample.as_parallel(column):
            label_lists.append(found)
        elif sample.is_blank(column) and column.name in conventions.clicked_lists:
            clicked.append(ListColumn(column, items.separator))
        elif not is_history or conventions.lists_have_labels:
            _refuse_one_label_for_a_list(db, table, data, items, column)
    if not (is_history or clicked or conventions.marked_items or data.clicks_path):
        _refuse_unnamed_labels(table, data, sample)
    taken = [items.column, *(found.column for found in (*clicked, *label_lists))]
    features = map(sample.as_parallel, (c for c in _per_item(table, data) if c not in taken))
    lists = _Lists(items, clicked, [*label_lists, *filter(None, features)])

    table = _with_parsed_lists(table, lists)
    notes = _check_lists(db, table, data, lists)
    conventions = replace(
        conventions,
        clicked_lists=_names(conventions.clicked_lists, clicked),
        label_lists=_names(conventions.label_lists, label_lists),
    )
    parallel = [found.column for found in lists.parallel]
    at_one_time = table.column(data.columns.timestamp, "data.columns.timestamp") not in parallel
    position = data.columns.position and table.column(
        data.columns.position, "data.columns.position"
    )
    table = _unnested(table, lists, is_history)
    if conventions.marked_items and not table.find("label", "data.columns.label"):
        table = table.with_column(items.column.name, f"regexp_replace(listed, '{MARK}', '')")
        table = table.with_column("label", f"nullif(regexp_extract(listed, '{MARK}', 1), '')")
    has_lists = not (is_history and sample.is_blank(items.column))
    if data.columns.position and has_lists and at_one_time and position not in parallel:
        alone = position.text if position else "NULL"
        # In training a single item is a list of one, unless its row is a click.
        if not is_history:
            is_click = _may_be_click_sql(table, data, conventions)
            alone = f"coalesce({alone}, if({is_click}, NULL, '1'))"
        table = table.with_column(data.columns.position, f"if(size > 1, place::VARCHAR, {alone})")
    return Unlisted(table, conventions, notes, at_one_time)


def _may_be_click_sql(table: Table, data: DataSettings, conventions: Conventions) -> str:
    label = labels.label_column(table, data)
    if conventions.lists_have_labels or not label:
        return "false"
    return f"{labels.label_sql(label, data.label)} = 1"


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


def _with_parsed_lists(table: Table, lists: _Lists) -> Table:
    """The table with the lists `items`, `clicked_N` and `parallel_N`, and its rows' numbers."""
    named = {"items": lists.items}
    named |= {f"clicked_{n}": found for n, found in enumerate(lists.clicked)}
    named |= {f"parallel_{n}": found for n, found in enumerate(lists.parallel)}
    cells = ", ".join(f"{found.column.text} AS {name}_cell" for name, found in named.items())
    parsed = ", ".join(
        f"{found.values_sql(table, f'{name}_cell')} AS {name}" for name, found in named.items()
    )
    relation = f"""(SELECT *, {parsed}
        FROM (SELECT *, row_number() OVER () AS list_number, {cells} FROM {table.relation}))"""
    return replace(table, relation=relation)


def _check_lists(
    db: Connection, table: Table, data: DataSettings, lists: _Lists
) -> tuple[str, ...]:
    """Refuses a parallel list of another length, and gives notes on what is split."""
    uneven = [
        f"min((list_number, len(items), {length})) FILTER (len(items) != {length})"
        for length in (f"len(parallel_{n})" for n in range(len(lists.parallel)))
    ]
    unshown = [
        f"count_if(len(items) > 1 AND NOT list_has_all(items, clicked_{n}))"
        for n in range(len(lists.clicked))
    ]
    measures = ", ".join(["count_if(len(items) > 1)", *uneven, *unshown])
    split, *figures = first_row(db, f"SELECT {measures} FROM {table.relation}")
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
    return tuple(notes)


def _unnested(table: Table, lists: _Lists, is_history: bool) -> Table:
    """The table with a row for each item, which is `listed` at its `place` in a list of `size`."""
    values = "".join(
        f", unnest(parallel_{n}[:size]) AS value_{n}" for n in range(len(lists.parallel))
    )
    relation = f"""(FROM (
        SELECT *, unnest(coalesce(items, [NULL])) AS listed,
            unnest(generate_series(1, size)) AS place {values}
        FROM (SELECT *, coalesce(len(items), 1) AS size FROM {table.relation}))
        WHERE listed IS DISTINCT FROM chr(30))"""
    table = replace(table, relation=relation).with_column(lists.items.column.name, "listed")
    for n, found in enumerate(lists.parallel):
        table = table.with_column(found.column.name, f"nullif(value_{n}, chr(30))")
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
    has_words = any(str(value).isalpha() for value in data.label.positive_values)
    has_requests = data.columns.shown_items or table.find(
        data.columns.request, "data.columns.request"
    )
    if has_words and not has_requests:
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
            "cannot tell which item of a list was clicked. Set data.columns.label to a column that "
            "lists the ids of the clicked items, or a label for each item. If every listed item "
            "is a positive, set data.columns.label=''."
        )


def _refuse_unnamed_labels(table: Table, data: DataSettings, sample: ListSample) -> None:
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
