"""A table whose columns are found by name and read as text."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from bst_jax.core.errors import UserError
from bst_jax.data.reading.spelling import Spelling, plain_name

MAX_COLUMNS = 5000
MAX_FIELD_BYTES = 1_000_000
MAX_LINE_BYTES = 4_000_000
HEADER_SEARCH_LINES = 50
# Where only a number or a label can stand, these are missing in any case of letters.
MISSING_NUMBERS = ("na", "n/a", "nan", "null", "none", "\\n", "-")
MISSING_SQL = "('" + "', '".join(MISSING_NUMBERS) + "')"


class Column(NamedTuple):
    name: str
    text: str  # SQL; NULL where blank
    original: str = ""  # SQL for the value as the file has it; empty for a derived column


@dataclass(frozen=True)
class Table:
    label: str  # names the table in messages
    relation: str
    columns: tuple[Column, ...]
    kind: str = "text"  # or json, or parquet
    gaps: dict[str, str] = field(default_factory=dict)  # column: a file of the table that lacks it
    parts: tuple[str, ...] = ()  # the labels of its files, if it has several; see `part_sql`
    spelling: Spelling = field(default_factory=Spelling)

    @property
    def part_sql(self) -> str:
        return "part" if self.parts else "0"

    def label_of(self, part: int) -> str:
        return self.parts[part] if self.parts else self.label

    def spelled(self, spelling: Spelling) -> "Table":
        cells = ", ".join(f"{column.text} AS raw{i}" for i, column in enumerate(self.columns))
        columns = (
            c._replace(text=spelling.of_column(c.name).value_sql(f"raw{i}"))
            for i, c in enumerate(self.columns)
        )
        relation = f"(SELECT *, {cells} FROM {self.relation})"
        return replace(self, relation=relation, columns=tuple(columns), spelling=spelling)

    def with_blank(self, name: str) -> "Table":
        """With a column of this name, which is blank if the table lacks it."""
        if not name or self.column(name, "data.columns"):
            return self
        return replace(self, columns=(*self.columns, Column(name, "NULL::VARCHAR")))

    def with_column(self, name: str, text: str) -> "Table":
        """With a column of this name and SQL, which takes the place of any that the table has."""
        old = self.column(name, "data.columns")
        new = Column(old.name if old else name, text, text)
        columns = [new if column == old else column for column in self.columns]
        return replace(self, columns=(*columns,) if old else (*columns, new))

    def list_sql(self, name: str, key: str, keep_gaps: bool = False) -> str:
        return self.spelling.of_column(name).list_sql(self.require(name, key), keep_gaps)

    def column(self, name: str, key: str) -> Column | None:
        """Finds a column, ignoring case and spacing. `key` is the config key to name in errors."""
        matches = [c for c in self.columns if c.name == name] or [
            c for c in self.columns if plain_name(c.name) == plain_name(name)
        ]
        if len(matches) > 1:
            raise UserError(
                f"{self.label}: the columns {' and '.join(repr(c.name) for c in matches)} all "
                f"match {name!r}. Give the exact name in {key}, or rename one of them."
            )
        if matches and matches[0].name in self.gaps:
            raise UserError(
                f"{self.gaps[matches[0].name]} has no column {name!r}, unlike other files of "
                f"the table. Give a glob that leaves it out, or change {key}."
            )
        return matches[0] if matches else None

    def find(self, name: str, key: str) -> str | None:
        column = self.column(name, key)
        return column.text if column else None

    def require(self, name: str, key: str) -> str:
        return self.require_column(name, key).text

    def require_column(self, name: str, key: str) -> Column:
        if column := self.column(name, key):
            return column
        names = ", ".join(repr(c.name[:40]) for c in self.columns[:30])
        unheaded = (
            f"Name its {len(self.columns)} columns in order in data.column_names, or in "
            "data.users_column_names or data.items_column_names for those tables."
        )
        numbers = sum(c.name[:1].isdigit() for c in self.columns)
        if 2 * numbers >= len(self.columns) > 0:
            raise UserError(
                f"{self.label} has no column {name!r}, and seems to have no header: it starts with "
                f"{names}. {unheaded}"
            )
        doubt = f" Or has it no header? {unheaded}" if numbers else ""
        raise UserError(
            f"{self.label} has no column {name!r}. Set {key} to one of: {names}.{doubt}"
        )


def header_fit(names: Sequence[str], expected: Sequence[str]) -> tuple[int, int]:
    """How well a row serves as the header: by the expected names in it, and then by its length."""
    found = {plain_name(name) for name in names} & {plain_name(name) for name in expected}
    return len(found), len(names)


def trimmed(text: str) -> str:
    return f"nullif(trim({text}), '')"


def whole_number(text: str) -> str:
    """Data frames turn whole numbers with gaps into floats, which would make `7.0` of the id 7."""
    return f"regexp_replace({text}, '\\.0$', '')"


def stack(parts: list[Table]) -> Table:
    """One table of the parts' rows, in order, with columns matched by name."""
    if len(parts) == 1:
        return parts[0]
    names: dict[str, list[str]] = {}  # by plain name; a file may hold several that share one
    for part in parts:
        own: dict[str, list[str]] = {}
        for column in part.columns:
            own.setdefault(plain_name(column.name), []).append(column.name)
        names |= {
            plain: found for plain, found in own.items() if len(found) > len(names.get(plain, ()))
        }
    all_names = [name for found in names.values() for name in found]
    selects, gaps = [], {}
    for number, part in enumerate(parts):
        by_name = {plain_name(c.name): c for c in part.columns} | {c.name: c for c in part.columns}
        cells = []
        for i, name in enumerate(all_names):
            found = by_name.get(name) or by_name.get(plain_name(name))
            if not found and part.kind != "json":  # JSON may leave out a key that has no value.
                gaps[name] = part.label
            _, text, original = found or Column(name, "NULL", "NULL")
            cells.append(f"{text} AS t{i}, {original} AS o{i}")
        selects.append(f"SELECT {number} AS part, {', '.join(cells)} FROM {part.relation}")
    columns = tuple(Column(name, f"t{i}", f"o{i}") for i, name in enumerate(all_names))
    labels = tuple(part.label for part in parts)
    label = f"{os.path.commonpath(labels)} ({len(parts)} parts)"
    return Table(label, f"({' UNION ALL '.join(selects)})", columns, parts[0].kind, gaps, labels)
