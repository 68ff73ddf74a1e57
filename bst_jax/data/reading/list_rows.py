"""This module turns a row that lists several items into a row for each item.

    item_id   clicked   price              item_id   clicked   price   position
    a|b|c     b         12|7|30    ->      a         0         12      1
                                           b         1         7       2
                                           c         0         30      3

`item_lists` decides whether the item cells are lists, `list_columns` finds the columns that go with
them, and `list_checks` refuses the doubtful cases. A list may be a *request*, the items that were
shown together, or a *basket*, whose items have no labels of their own, as in a purchase. A column
is *parallel* if it has a value for each item, as `price` does.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from bst_jax.data.features import built_in_features, declared_features
from bst_jax.data.reading import labels, list_checks
from bst_jax.data.reading.conventions import Conventions
from bst_jax.data.reading.item_lists import LABEL_SUFFIX, find_list_format
from bst_jax.data.reading.list_columns import ListColumn, ListColumns, ListSample
from bst_jax.data.reading.spelling import LIST_GAP
from bst_jax.data.reading.sql import Connection, literal
from bst_jax.data.reading.tables import Column, Table
from bst_jax.settings import DataSettings

# After the split, this SQL names the file's row that an item came from. It serves as a request id.
LIST_ID_SQL = "'row ' || list_number"


@dataclass(frozen=True)
class ItemRows:
    """`ItemRows` are a table with one item in each row, and what was learned while splitting it.

    Attributes:
        table: The table.
        conventions: The log's conventions, with the label columns that held lists.
        notes: Sentences for the user.
        has_lists_at_one_time: Whether the table had lists, and their items share the row's time.
            It is false where each item has its own time, as in a row with a user's whole history.
    """

    table: Table
    conventions: Conventions
    notes: tuple[str, ...] = ()
    has_lists_at_one_time: bool = False


def with_shown_items(table: Table, data: DataSettings, required: bool = True) -> Table:
    """Returns the table with the cells of `data.columns.shown_items` in its item column.

    Unless that column is `required`, a table without it is returned as it is.
    """
    name = data.columns.shown_items
    key = "data.columns.shown_items"
    if not name or not (required or table.find(name, key)):
        return table
    items = table.require(name, key)
    # Where clicks are rows of their own, they may have their item in the item column.
    single_item = table.find(data.columns.item, "data.columns.item")
    if single_item and data.label.positive_values:
        items = f"coalesce({items}, {single_item})"
    return table.with_column(data.columns.item, items)


def find_item_lists(
    db: Connection, table: Table, data: DataSettings, earlier: Conventions
) -> Conventions:
    """Returns the conventions with the separator of the table's item lists, if it has any.

    If the `earlier` log had lists, its separator holds, since this log may be too short to show it.
    """
    if earlier.item_separator:
        return earlier

    def fits_labels(separator: str) -> bool:
        columns = labels.label_columns(table, data)
        if not columns:
            return False
        sample = ListSample(db, table, data, _item_column(table, data, separator))
        return sample.holds_labels(columns[0])

    list_format = find_list_format(db, table, data, fits_labels)
    return replace(
        earlier, item_separator=list_format.separator, marked_items=list_format.marked_items
    )


def split_item_lists(
    db: Connection,
    table: Table,
    data: DataSettings,
    conventions: Conventions,
    is_history: bool = False,
    beside_behaviour: bool = False,
) -> ItemRows:
    """Splits a table's lists of items, if the conventions say that it has any.

    Afterwards each label column holds one label. If `data.columns.position` is set, that column
    holds the item's position in its list, from 1. No positions are added if the file lists them
    itself, if each item has its own time, or if a history has only single events.

    Args:
        db: The database.
        table: The table.
        data: The settings.
        conventions: The result of `find_item_lists`, or a run's stored conventions.
        is_history: Whether a trained model is given the table. It may then hold single events with
            plain labels among its lists.
        beside_behaviour: Whether a single item without a label is behaviour, an event that only
            enters histories, rather than a list of one.
    """
    if not conventions.item_separator:
        return ItemRows(table, conventions)
    sample = ListSample(db, table, data, _item_column(table, data, conventions.item_separator))
    lists = _find_list_columns(db, table, data, conventions, sample, is_history)
    conventions = replace(
        conventions,
        clicked_lists=_with_names(conventions.clicked_lists, lists.clicked),
        label_lists=_with_names(conventions.label_lists, lists.labels),
    )
    table = _parse_lists(db, table, lists)
    notes, empty_lists = list_checks.check_parsed_lists(db, table, data, lists)

    # These two read the columns as they are before the split.
    time_column = table.column(data.columns.timestamp, "data.columns.timestamp")
    at_one_time = all(parallel.column != time_column for parallel in lists.parallel)
    is_list_of_one = _is_list_of_one_sql(table, data, conventions, beside_behaviour)

    table = _unnest(table, lists)
    table = _with_item_labels(table, lists, conventions, is_history)
    has_only_single_events = is_history and sample.is_blank(lists.items.column)
    has_lists = not has_only_single_events or _shown_items_sql(table, data)
    if has_lists and at_one_time:
        table = _with_positions(table, data, lists, is_list_of_one)

    lists_were_shown = data.columns.shown_items or conventions.lists_have_labels
    if empty_lists and lists_were_shown and not is_history:
        # A search without results is not a damaged row, so it must not count as a dropped one.
        table = replace(table, relation=f"(FROM {table.relation} WHERE items IS NOT NULL)")
        notes += (f"Left out {empty_lists:,} row(s) that show no item.",)
    return ItemRows(table, conventions, notes, at_one_time)


def _item_column(table: Table, data: DataSettings, separator: str) -> ListColumn:
    """Returns the item column, read as lists with this separator."""
    return ListColumn(table.require_column(data.columns.item, "data.columns.item"), separator)


def _with_names(names: Sequence[str], lists: list[ListColumn]) -> tuple[str, ...]:
    """Returns the `names`, followed by those of the columns that are not yet among them."""
    new_names = [list_column.column.name for list_column in lists]
    return tuple(dict.fromkeys([*names, *new_names]))


def _find_list_columns(
    db: Connection,
    table: Table,
    data: DataSettings,
    conventions: Conventions,
    sample: ListSample,
    is_history: bool,
) -> ListColumns:
    """Decides which columns go with the lists of items, and refuses labels that cannot."""
    items = sample.items
    clicked = []
    label_lists = []
    for column in labels.label_columns(table, data):
        as_clicked = sample.as_clicked(column)
        as_parallel = sample.as_parallel(column)
        is_known_as_clicked = column.name in conventions.clicked_lists
        # Both readings can fit. Beside the items `1|2`, the cell `2|1` may be two grades, or may
        # say that both were clicked. It means clicks only if the column is known to list them.
        if as_clicked and (is_known_as_clicked or not as_parallel):
            clicked.append(as_clicked)
        elif as_parallel:
            label_lists.append(as_parallel)
        elif is_known_as_clicked and sample.is_blank(column):
            clicked.append(ListColumn(column, items.separator))
        elif not is_history or conventions.lists_have_labels:
            list_checks.refuse_one_label_for_a_list(db, table, data, items, column)
    if not (is_history or clicked or conventions.marked_items or data.clicks_path):
        list_checks.refuse_unnamed_labels(table, data, sample)

    used_columns = [list_column.column for list_column in (items, *clicked, *label_lists)]
    features = []
    for column in _per_item_columns(table, data):
        if column in used_columns:
            continue
        if as_parallel := sample.as_parallel(column):
            features.append(as_parallel)
    return ListColumns(items, clicked, label_lists, features)


def _per_item_columns(table: Table, data: DataSettings) -> list[Column]:
    """Returns the columns that may have a value for each item.

    A user's feature cannot, and a feature that is declared as a list belongs to the whole row.
    """
    names = [
        feature.column
        for feature in built_in_features(data) + declared_features(data)
        if feature.scope != "user" and not feature.holds_lists
    ]
    names += [data.columns[role] for role in ("timestamp", "request", "position", "weight")]
    columns = [table.column(name, "data.columns") for name in names if name]
    return list(dict.fromkeys(column for column in columns if column))


def _parse_lists(db: Connection, table: Table, lists: ListColumns) -> Table:
    """Makes the DuckDB table `parsed_lists`, and returns the table with that as its relation.

    It has the files' rows, numbered from 1 in `list_number`. It adds the lists `items`, `clicked_N`
    and `parallel_N`, and the text that each was parsed from, as in `items_cell`.
    """
    by_name = {"items": lists.items}
    by_name |= {f"clicked_{index}": clicked for index, clicked in enumerate(lists.clicked)}
    by_name |= {f"parallel_{index}": parallel for index, parallel in enumerate(lists.parallel)}
    cells = []
    parsed = []
    for name, list_column in by_name.items():
        cell = f"{name}_cell"
        cells.append(f"{list_column.column.text} AS {cell}")
        parsed.append(f"{list_column.values_sql(table, cell)} AS {name}")
    # The result is stored, since parsing takes most of the time, and several queries read it.
    db.execute(f"""
        CREATE TABLE parsed_lists AS
        SELECT *, {", ".join(parsed)}
        FROM (
            SELECT *, row_number() OVER () AS list_number, {", ".join(cells)}
            FROM {table.relation})""")
    return replace(table, relation="parsed_lists")


def _unnest(table: Table, lists: ListColumns) -> Table:
    """Returns the table with a row for each item, and with that item's value in parallel columns.

    Its relation gains `listed_item`, `list_position` and `list_size`. A row without items stays as
    one row with a missing item, and a missing item within a list is left out. Parsing has put
    LIST_GAP in for each missing value, as in `a||c`, so that parallel lists stay aligned.
    """
    unnested = [
        "unnest(coalesce(items, [NULL])) AS listed_item",
        "unnest(generate_series(1, list_size)) AS list_position",
    ]
    for index in range(len(lists.parallel)):
        unnested.append(f"unnest(parallel_{index}[:list_size]) AS value_{index}")
    with_sizes = f"(SELECT *, coalesce(len(items), 1) AS list_size FROM {table.relation})"
    item_rows = f"(SELECT *, {', '.join(unnested)} FROM {with_sizes})"
    gap = literal(LIST_GAP)
    table = replace(table, relation=f"(FROM {item_rows} WHERE listed_item IS DISTINCT FROM {gap})")

    table = table.with_column(lists.items.column.name, "listed_item")
    for index, parallel in enumerate(lists.parallel):
        table = table.with_column(parallel.column.name, f"nullif(value_{index}, {gap})")
    return table


def _with_item_labels(
    table: Table, lists: ListColumns, conventions: Conventions, is_history: bool
) -> Table:
    """Gives each row of an unnested table the labels of its own item."""
    for index, clicked in enumerate(lists.clicked):
        label = f"if(list_contains(clicked_{index}, listed_item), '1', '0')"
        if is_history:  # A single event may come with a plain label, or as behaviour without any.
            cell = f"clicked_{index}_cell"
            is_plain = f"list_size = 1 AND coalesce({cell}, '0') IN ('0', '1', 'false', 'true')"
            label = f"if({is_plain}, {cell}, {label})"
        table = table.with_column(clicked.column.name, label)

    for label_list in lists.labels:  # A request without a click may have no list of labels at all.
        name = label_list.column.name
        label = table.require(name, "data.columns.label")
        has_no_list = f"{label_list.column.text} IS NULL AND list_size > 1"
        table = table.with_column(name, f"if({has_no_list}, '0', {label})")

    # Marked items end in their label: `N12-1` is the item `N12` with the label 1.
    if conventions.marked_items and not table.find("label", "data.columns.label"):
        item = f"regexp_replace(listed_item, '{LABEL_SUFFIX}', '')"
        label = f"nullif(regexp_extract(listed_item, '{LABEL_SUFFIX}', 1), '')"
        table = table.with_column(lists.items.column.name, item)
        table = table.with_column("label", label)
    return table


def _shown_items_sql(table: Table, data: DataSettings) -> str | None:
    """Returns SQL for the column `data.columns.shown_items`, if it is set and the table has it."""
    name = data.columns.shown_items
    return table.find(name, "data.columns.shown_items") if name else None


def _is_list_of_one_sql(
    table: Table, data: DataSettings, conventions: Conventions, beside_behaviour: bool
) -> str:
    """Returns SQL for whether a row with a single item is a list, and not a click or behaviour."""
    label = labels.label_text_sql(table, data)
    if label and not conventions.lists_have_labels:
        return f"{labels.label_sql(label, data.label)} = 0"  # The positive rows are clicks.
    if shown_items := _shown_items_sql(table, data):
        return f"{shown_items} IS NOT NULL"
    if beside_behaviour:
        return f"{label or 'NULL'} IS NOT NULL"
    return "true"


def _with_positions(
    table: Table, data: DataSettings, lists: ListColumns, is_list_of_one: str
) -> Table:
    """Puts each item's position in its list into the position column, unless that is parallel.

    A single item keeps any position that its row states. Otherwise it gets 1 if the SQL
    `is_list_of_one` holds, and no position if not.
    """
    name = data.columns.position
    if not name:
        return table
    stated = table.column(name, "data.columns.position")
    if stated and any(parallel.column.name == stated.name for parallel in lists.parallel):
        return table
    stated_position = stated.text if stated else "NULL"
    single_position = f"coalesce({stated_position}, if({is_list_of_one}, '1', NULL))"
    return table.with_column(name, f"if(list_size > 1, list_position::VARCHAR, {single_position})")
