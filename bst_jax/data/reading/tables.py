"""This module defines the `Table`, which is how the rest of the package sees any opened file.

A `Table` holds no rows. It holds SQL that reads them, and for each of the user's column names an
SQL expression that gives the column as text. Later stages wrap these expressions, and DuckDB runs
them all at once when the table is loaded.
"""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from bst_jax.core.errors import UserError
from bst_jax.data.reading.spelling import Spelling, plain_name

MAX_COLUMNS = 5000
MAX_FIELD_BYTES = 1_000_000
MAX_LINE_BYTES = 4_000_000
HEADER_SEARCH_LINES = 50
# Where only a number or a label can stand, these words are missing values in any case of letters.
MISSING_NUMBERS = ("na", "n/a", "nan", "null", "none", "\\n", "-")
MISSING_NUMBERS_SQL = "('" + "', '".join(MISSING_NUMBERS) + "')"


class Column(NamedTuple):
    """A `Column` pairs the user's name for a column with the SQL that reads it.

    Attributes:
        name: The name in the file's header. It never enters SQL.
        text: SQL for the value as trimmed text, which is NULL where the cell is blank.
        original: SQL for the value as the file has it. It is empty for a column that no file has.
    """

    name: str
    text: str
    original: str = ""


@dataclass(frozen=True)
class Table:
    """A `Table` is one or more opened files, whose columns are found by name and read as text.

    The methods that look up a column take the config `key` that named it, for their errors.

    Attributes:
        label: What messages call the table, which is usually its path.
        relation: SQL that can follow `FROM`. The columns' SQL refers to it.
        columns: The columns, in the files' order.
        kind: The format of the first file: "text", "json" or "parquet".
        incomplete_columns: For each column that only some of the files have, a file that lacks it.
        parts: The labels of the files, if there are several.
        spelling: The rules by which its values are normalised.
    """

    label: str
    relation: str
    columns: tuple[Column, ...]
    kind: str = "text"
    incomplete_columns: dict[str, str] = field(default_factory=dict)
    parts: tuple[str, ...] = ()
    spelling: Spelling = field(default_factory=Spelling)

    @property
    def part_sql(self) -> str:
        """Returns SQL for the index of the file that a row comes from."""
        return "part" if self.parts else "0"

    def part_label(self, part: int) -> str:
        """Returns what messages call the file with this index."""
        return self.parts[part] if self.parts else self.label

    def column(self, name: str, key: str) -> Column | None:
        """Returns the column with this name, or None. If need be, case and spacing are ignored."""
        matches = [column for column in self.columns if column.name == name]
        if not matches:
            wanted = plain_name(name)
            matches = [column for column in self.columns if plain_name(column.name) == wanted]
        if not matches:
            return None
        if len(matches) > 1:
            names = " and ".join(repr(column.name) for column in matches)
            raise UserError(
                f"{self.label}: the columns {names} all "
                f"match {name!r}. Give the exact name in {key}, or rename one of them."
            )
        (match,) = matches
        if match.name in self.incomplete_columns:
            raise UserError(
                f"{self.incomplete_columns[match.name]} has no column {name!r}, unlike other files "
                f"of the table. Give a glob that leaves it out, or change {key}."
            )
        return match

    def require_column(self, name: str, key: str) -> Column:
        """Returns the column with this name, and raises a `UserError` if there is none."""
        if column := self.column(name, key):
            return column
        raise self._missing_column_error(name, key)

    def find(self, name: str, key: str) -> str | None:
        """Returns SQL for the text of the column with this name, or None if there is none."""
        column = self.column(name, key)
        return column.text if column else None

    def require(self, name: str, key: str) -> str:
        """Returns SQL for the text of the column with this name, which has to exist."""
        return self.require_column(name, key).text

    def list_sql(self, name: str, key: str, keep_gaps: bool = False) -> str:
        """Returns SQL that parses the column as a list. See `Spelling.list_sql`."""
        return self.spelling.for_column(name).list_sql(self.require(name, key), keep_gaps)

    def with_spelling(self, spelling: Spelling) -> "Table":
        """Returns a copy whose columns are normalised by these rules."""
        # The spelling's SQL repeats its input, so each input is computed once under a short name.
        cells = []
        columns = []
        for index, column in enumerate(self.columns):
            alias = f"raw{index}"
            cells.append(f"{column.text} AS {alias}")
            columns.append(column._replace(text=spelling.for_column(column.name).value_sql(alias)))
        relation = f"(SELECT *, {', '.join(cells)} FROM {self.relation})"
        return replace(self, relation=relation, columns=tuple(columns), spelling=spelling)

    def with_blank(self, name: str) -> "Table":
        """Returns the table with a blank column of this name, unless it has such a column."""
        if not name or self.column(name, "data.columns"):
            return self
        return replace(self, columns=(*self.columns, Column(name, "NULL::VARCHAR")))

    def with_column(self, name: str, text: str) -> "Table":
        """Returns a copy in which the SQL `text` is this column. It replaces or adds the column."""
        old = self.column(name, "data.columns")
        if not old:
            return replace(self, columns=(*self.columns, Column(name, text, text)))
        new = Column(old.name, text, text)
        columns = tuple(new if column == old else column for column in self.columns)
        return replace(self, columns=columns)

    def _missing_column_error(self, name: str, key: str) -> UserError:
        """Returns the error for a missing column. Names like numbers hint at a missing header."""
        names = ", ".join(repr(column.name[:40]) for column in self.columns[:30])
        header_advice = (
            f"Name its {len(self.columns)} columns in order in data.column_names, or in "
            "data.users_column_names or data.items_column_names for those tables."
        )
        numeric_names = sum(column.name[:1].isdigit() for column in self.columns)
        if self.columns and numeric_names >= len(self.columns) / 2:
            return UserError(
                f"{self.label} has no column {name!r}, and seems to have no header: it starts with "
                f"{names}. {header_advice}"
            )
        doubt = f" Or has it no header? {header_advice}" if numeric_names else ""
        return UserError(
            f"{self.label} has no column {name!r}. Set {key} to one of: {names}.{doubt}"
        )


class HeaderFit(NamedTuple):
    """A `HeaderFit` says how well a row serves as the header. The greater of two is the better."""

    expected_names: int  # how many of the expected column names the row has
    length: int  # how many names it has in all


def header_fit(names: Sequence[str], expected: Sequence[str]) -> HeaderFit:
    """Rates a row of `names` as the header of a table that should have the `expected` columns."""
    shared = {plain_name(name) for name in names} & {plain_name(name) for name in expected}
    return HeaderFit(len(shared), len(names))


def trimmed(text: str) -> str:
    """Returns SQL for the SQL `text` without its outer spaces, or NULL if nothing is left."""
    trim = f"nullif(trim({text}), '')"
    if not text.isidentifier():
        return trim  # The shortcut below repeats `text`, which pays only for a column's name.
    # Most cells are ASCII with no space at either end. Seeing that costs less than trimming.
    is_ascii = f"strlen({text}) = length({text})"
    is_trimmed = f"{is_ascii} AND {text} >= '!' AND NOT suffix({text}, ' ')"
    return f"CASE WHEN {is_trimmed} THEN {text} ELSE {trim} END"


def whole_number(text: str) -> str:
    """Returns SQL that removes a final `.0` from the text of a float.

    Data frames turn whole numbers with missing values into floats, which makes `7.0` of the id 7.
    """
    return f"regexp_replace({text}, '\\.0$', '')"


def stack(parts: list[Table]) -> Table:
    """Returns one table with the rows of all the parts, in order. Columns are matched by name."""
    if len(parts) == 1:
        return parts[0]
    names = _all_column_names(parts)
    incomplete_columns = {}
    selects = []
    for part_index, part in enumerate(parts):
        by_name = {plain_name(column.name): column for column in part.columns}
        by_name |= {column.name: column for column in part.columns}
        cells = []
        for index, name in enumerate(names):
            column = by_name.get(name) or by_name.get(plain_name(name))
            if not column:
                column = Column(name, "NULL", "NULL")
                if part.kind != "json":  # JSON may leave out a key that has no value.
                    incomplete_columns[name] = part.label
            cells.append(f"{column.text} AS t{index}, {column.original} AS o{index}")
        selects.append(f"SELECT {part_index} AS part, {', '.join(cells)} FROM {part.relation}")

    labels = tuple(part.label for part in parts)
    return Table(
        label=f"{os.path.commonpath(labels)} ({len(parts)} parts)",
        relation=f"({' UNION ALL '.join(selects)})",
        columns=tuple(Column(name, f"t{index}", f"o{index}") for index, name in enumerate(names)),
        kind=parts[0].kind,
        incomplete_columns=incomplete_columns,
        parts=labels,
    )


def _all_column_names(parts: list[Table]) -> list[str]:
    """Returns the names of all the parts' columns. `User ID` and `user_id` count as one.

    A single file may have both of these. They then stay apart, so for each plain name the file
    with the most such columns gives the names.
    """
    groups: dict[str, list[str]] = {}
    for part in parts:
        part_groups = defaultdict(list)
        for column in part.columns:
            part_groups[plain_name(column.name)].append(column.name)
        for plain, names in part_groups.items():
            if len(names) > len(groups.get(plain, ())):
                groups[plain] = names
    return [name for names in groups.values() for name in names]
