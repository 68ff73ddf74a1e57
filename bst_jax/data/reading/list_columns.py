"""Finding the columns that go with a list of items: its clicks, its labels and its features.

    item_id     clicked     label     price
    a|b|c       b           0|1|0     12|7|30

`clicked` lists some of the items. `label` and `price` are *parallel*: they have a value for each.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from bst_jax.data.reading.spelling import LIST_GAP, LIST_JOINER
from bst_jax.data.reading.sql import Connection, literal
from bst_jax.data.reading.tables import Column, Table
from bst_jax.settings import DataSettings

_SAMPLE_ROWS = 500
# A column is parallel if over this share of its lists fit. Its other rows are then refused.
_PARALLEL_SHARE = 0.5
_MOST_GRADES = 4  # beside 0 and 1, in a list of labels
_YES_OR_NO = {"0", "1", "true", "false"}


@dataclass(frozen=True)
class ListColumn:
    """A column with the separator of its lists."""

    column: Column
    separator: str

    def values_sql(self, table: Table, cell: str) -> str:
        """SQL for the list in a cell. A missing value keeps its place, as LIST_GAP."""
        spelling = replace(table.spelling.of_column(self.column.name), separator=self.separator)
        if self.separator.strip():
            twice = literal(2 * self.separator)
            with_gap = literal(self.separator + LIST_GAP + self.separator)
            filled = f"replace(replace({cell}, {twice}, {with_gap}), {twice}, {with_gap})"
            values = f"[{spelling.list_sql('cell', keep_gaps=True)} FOR cell IN [{filled}]][1]"
        else:
            values = spelling.list_sql(cell, keep_gaps=True)
        return f"string_split({values}, chr(31))"


class ListSample:
    """The first rows of a table that have several items, and what other columns hold in them."""

    def __init__(self, db: Connection, table: Table, data: DataSettings, items: ListColumn) -> None:
        self._db = db
        self._table = table
        self._separators = (items.separator, data.features.list_separator, ",", ";")
        cells = ", ".join(f"{c.text} AS cell_{n}" for n, c in enumerate(table.columns))
        listed = items.values_sql(table, self._cell(items.column))
        db.execute(f"""CREATE OR REPLACE TEMP TABLE list_sample AS
            FROM (SELECT *, {listed} AS items FROM (SELECT {cells} FROM {table.relation}))
            WHERE len(items) > 1 LIMIT {_SAMPLE_ROWS}""")

    def is_blank(self, column: Column) -> bool:
        """Whether the column has no value in these rows, which is so too if there are none."""
        return not self._texts(column)

    def as_clicked(self, column: Column) -> ListColumn | None:
        """The column, if most of its distinct values are items of their own rows."""
        for candidate in self._candidates(column, lone_values=True):
            rows = self._lists(candidate)
            listed = Counter(value for _, values in rows for value in values)
            shown = Counter(value for items, values in rows for value in values if value in items)
            clicked = [value for value in listed if 2 * shown[value] > listed[value]]
            if 2 * len(clicked) > len(listed) and not listed.keys() <= _YES_OR_NO:
                return candidate
        return None

    def as_parallel(self, column: Column) -> ListColumn | None:
        """The column, if its lists are as long as the items'."""
        for candidate in self._candidates(column, lone_values=False):
            rows = self._lists(candidate)
            matching = sum(len(items) == len(values) for items, values in rows)
            if matching > _PARALLEL_SHARE * len(rows):
                return candidate
        return None

    def holds_labels(self, column: Column) -> bool:
        """Whether the column lists clicked items, or both a yes and a no among parallel values."""
        if self.as_clicked(column):
            return True
        if not (parallel := self.as_parallel(column)):
            return False
        found = {value for _, values in self._lists(parallel) for value in values} - {LIST_GAP}
        return (
            len(found) > 1
            and bool(found & {"0", "false"})
            and len(found - _YES_OR_NO) <= _MOST_GRADES
        )

    def _candidates(self, column: Column, lone_values: bool) -> list[ListColumn]:
        """The column with each separator that it may have. `lone_values` may lack any."""
        texts = self._texts(column)
        found = [mark for mark in self._separators if any(mark in text for text in texts)]
        needs_none = any(LIST_JOINER in text or text[0] in "[{(" for text in texts)
        if needs_none or (lone_values and texts):
            found.append(self._separators[0])
        return [ListColumn(column, separator) for separator in dict.fromkeys(found)]

    def _texts(self, column: Column) -> list[str]:
        cell = self._cell(column)
        rows = self._db.execute(f"SELECT {cell} FROM list_sample WHERE {cell} IS NOT NULL")
        return [text for (text,) in rows.fetchall()]

    def _lists(self, other: ListColumn) -> Sequence[tuple[list[str], list[str]]]:
        """The items and the other column's values, of each row that has both."""
        values = other.values_sql(self._table, self._cell(other.column))
        query = f"SELECT items, {values} AS listed FROM list_sample WHERE listed IS NOT NULL"
        return self._db.execute(query).fetchall()

    def _cell(self, column: Column) -> str:
        return f"cell_{self._table.columns.index(column)}"
