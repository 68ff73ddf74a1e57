"""This module finds the columns that go with a list of items: its clicks, labels and features.

    item_id     clicked     label     price
    a|b|c       b           0|1|0     12|7|30

`clicked` lists some of the row's items. `label` and `price` are *parallel*: they have a value for
each item. `list_rows` asks a `ListSample` which of the two a column is, if either.
"""

from collections import Counter
from dataclasses import dataclass, replace
from typing import NamedTuple

from bst_jax.data.reading.spelling import LIST_GAP, LIST_JOINER
from bst_jax.data.reading.sql import Connection, literal
from bst_jax.data.reading.tables import Column, Table
from bst_jax.settings import DataSettings

_SAMPLE_ROWS = 500
# A column is parallel if over this share of its lists fit. Its other rows are then refused.
_PARALLEL_SHARE = 0.5
_MAX_GRADES = 4  # A list of labels may have this many values besides a yes and a no.
_YES_OR_NO = {"0", "1", "true", "false"}


@dataclass(frozen=True)
class ListColumn:
    """A `ListColumn` is a column that holds lists, with the separator between their values."""

    column: Column
    separator: str

    def values_sql(self, table: Table, cell: str) -> str:
        """Returns SQL that parses the SQL `cell` into a DuckDB list of texts.

        A missing value becomes LIST_GAP, so that the later values keep their indexes.
        """
        spelling = replace(table.spelling.for_column(self.column.name), separator=self.separator)
        if self.separator.strip():
            # `a||c` has a missing value. Replacements do not overlap, so `a|||d` needs two passes.
            empty_value = literal(2 * self.separator)
            gap = literal(self.separator + LIST_GAP + self.separator)
            filled = f"replace(replace({cell}, {empty_value}, {gap}), {empty_value}, {gap})"
            # The one-element list gives `filled` a name, so that it is computed only once.
            joined = f"[{spelling.list_sql('cell', keep_gaps=True)} FOR cell IN [{filled}]][1]"
        else:  # Two spaces in a row do not mark a missing value.
            joined = spelling.list_sql(cell, keep_gaps=True)
        return f"string_split({joined}, chr(31))"


@dataclass(frozen=True)
class ListColumns:
    """`ListColumns` are all the columns of a table that hold lists.

    Attributes:
        items: The lists of items.
        clicked: The label columns that list the clicked items.
        labels: The label columns that are parallel to the items.
        features: The other parallel columns, such as a price or a time for each item.
    """

    items: ListColumn
    clicked: list[ListColumn]
    labels: list[ListColumn]
    features: list[ListColumn]

    @property
    def parallel(self) -> list[ListColumn]:
        """Returns all the columns that have a value for each item."""
        return [*self.labels, *self.features]


class _SampledRow(NamedTuple):
    """A `_SampledRow` has a row's items, and the values of one other column in that row."""

    items: list[str]
    values: list[str]


class ListSample:
    """A `ListSample` holds the first rows of a table that list several items.

    The rows are in the DuckDB table `list_sample`, with the parsed list `items`, and with each
    column's text as `cell_N`. A new sample replaces that table, so only the latest can be used.
    """

    def __init__(self, db: Connection, table: Table, data: DataSettings, items: ListColumn) -> None:
        self.items = items
        self._db = db
        self._table = table
        self._separators = (items.separator, data.features.list_separator, ",", ";")
        self._rows_by_column: dict[ListColumn, list[_SampledRow]] = {}
        self._texts_by_column: dict[Column, list[str]] = {}
        cells = ", ".join(
            f"{column.text} AS cell_{index}" for index, column in enumerate(table.columns)
        )
        db.execute(f"""
            CREATE OR REPLACE TEMP TABLE list_sample AS WITH
            cells AS (SELECT {cells} FROM {table.relation}),
            with_items AS (
                SELECT *, {items.values_sql(table, self._cell(items.column))} AS items FROM cells)
            FROM with_items WHERE len(items) > 1 LIMIT {_SAMPLE_ROWS}""")

    def is_blank(self, column: Column) -> bool:
        """Says whether the column is blank in all the sampled rows. It is if there are no rows."""
        return not self._texts(column)

    def as_clicked(self, column: Column) -> ListColumn | None:
        """Returns the column with its separator, if it lists the clicked items.

        A value counts as an item if, in most rows where it occurs, the row's list has it too. Most
        of the distinct values must count so, and a column of only 0 and 1 never qualifies.
        """
        for candidate in self._candidates(column, allow_single_values=True):
            occurrences: Counter[str] = Counter()
            occurrences_as_item: Counter[str] = Counter()
            for row in self._rows(candidate):
                occurrences.update(row.values)
                occurrences_as_item.update(value for value in row.values if value in row.items)
            item_values = [
                value
                for value, count in occurrences.items()
                if occurrences_as_item[value] > count / 2
            ]
            are_plain_labels = occurrences.keys() <= _YES_OR_NO
            if len(item_values) > len(occurrences) / 2 and not are_plain_labels:
                return candidate
        return None

    def as_parallel(self, column: Column) -> ListColumn | None:
        """Returns the column with its separator, if most of its lists are as long as the items'."""
        for candidate in self._candidates(column, allow_single_values=False):
            rows = self._rows(candidate)
            matching_rows = sum(len(row.items) == len(row.values) for row in rows)
            if matching_rows > _PARALLEL_SHARE * len(rows):
                return candidate
        return None

    def holds_labels(self, column: Column) -> bool:
        """Says whether the column lists clicked items, or a label or a grade for each item."""
        if self.as_clicked(column):
            return True
        parallel = self.as_parallel(column)
        if not parallel:
            return False
        values = {value for row in self._rows(parallel) for value in row.values} - {LIST_GAP}
        has_negative = bool(values & {"0", "false"})
        return has_negative and len(values) > 1 and len(values - _YES_OR_NO) <= _MAX_GRADES

    def _candidates(self, column: Column, allow_single_values: bool) -> list[ListColumn]:
        """Returns the column with each separator that its lists may have.

        With `allow_single_values`, it is a candidate even if no cell has any separator.
        """
        texts = self._texts(column)
        separators = [
            separator for separator in self._separators if any(separator in text for text in texts)
        ]
        # Typed lists and lists in brackets are parsed under any separator.
        has_explicit_lists = any(LIST_JOINER in text or text[0] in "[{(" for text in texts)
        if has_explicit_lists or (allow_single_values and texts):
            separators.append(self.items.separator)
        return [ListColumn(column, separator) for separator in dict.fromkeys(separators)]

    def _texts(self, column: Column) -> list[str]:
        """Returns the column's cells that are not blank."""
        if column not in self._texts_by_column:
            cell = self._cell(column)
            rows = self._db.execute(f"SELECT {cell} FROM list_sample WHERE {cell} IS NOT NULL")
            self._texts_by_column[column] = [text for (text,) in rows.fetchall()]
        return self._texts_by_column[column]

    def _rows(self, lists: ListColumn) -> list[_SampledRow]:
        """Returns the rows in which this column has a list."""
        if lists not in self._rows_by_column:
            values = lists.values_sql(self._table, self._cell(lists.column))
            query = f"SELECT items, {values} AS parsed FROM list_sample WHERE parsed IS NOT NULL"
            rows = self._db.execute(query).fetchall()
            self._rows_by_column[lists] = [_SampledRow(*row) for row in rows]
        return self._rows_by_column[lists]

    def _cell(self, column: Column) -> str:
        """Returns the name that the column has in `list_sample`."""
        return f"cell_{self._table.columns.index(column)}"
