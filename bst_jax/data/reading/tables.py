"""A table whose columns are found by name and read as text."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from bst_jax.errors import UserError

LIST_JOINER = "\x1f"  # Between the values of a typed list, once it is text.
MAX_COLUMNS = 5000
MAX_FIELD_BYTES = 1_000_000
MAX_LINE_BYTES = 4_000_000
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
        text = self.find(name, key)
        if text is None:
            names = ", ".join(repr(c.name[:40]) for c in self.columns[:30])
            raise UserError(f"{self.label} has no column {name!r}. Set {key} to one of: {names}.")
        return text


def plain_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "", name).casefold()


def trimmed(text: str) -> str:
    return f"nullif(trim({text}), '')"


def whole_number(text: str) -> str:
    """Data frames turn whole numbers with gaps into floats, which would make `7.0` of the id 7."""
    return f"regexp_replace({text}, '\\.0$', '')"


def stack(parts: list[Table]) -> Table:
    """One table of the parts' rows, in order, with columns matched by name."""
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
    for part in parts:
        by_name = {plain_name(c.name): c for c in part.columns} | {c.name: c for c in part.columns}
        cells = []
        for i, name in enumerate(all_names):
            found = by_name.get(name) or by_name.get(plain_name(name))
            if not found and part.kind != "json":  # JSON may leave out a key that has no value.
                gaps[name] = part.label
            _, text, original = found or Column(name, "NULL", "NULL")
            cells.append(f"{text} AS t{i}, {original} AS o{i}")
        selects.append(f"SELECT {', '.join(cells)} FROM {part.relation}")
    columns = tuple(Column(name, f"t{i}", f"o{i}") for i, name in enumerate(all_names))
    label = f"{parts[0].label} (and {len(parts) - 1} more)"
    return Table(label, f"({' UNION ALL '.join(selects)})", columns, parts[0].kind, gaps)
