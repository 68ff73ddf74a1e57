"""The one spelling of a value, in SQL for files and frames and in Python for arguments.

`True` and `TRUE` are `true`, `2.0` is `2`, a no-break space is a space, and the usual words for a
missing value are missing. All else stays as it is: `007` is not `7`, and `1.10` is not `1.1`.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import duckdb
import numpy as np

from bst_jax.data.reading.sql import first_row, literal
from bst_jax.settings import DataSettings

# What pandas takes for missing, and what it and database dumps write.
USUAL_MISSING = (
    *("NA", "N/A", "n/a", "<NA>", "NaN", "nan", "-NaN", "-nan", "NaT", "NULL", "null", "None"),
    *("#N/A", "#N/A N/A", "#NA", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN", "\\N"),
)
LIST_JOINER = "\x1f"  # between the values of a list, once it is text
LIST_GAP = "\x1e"  # a missing value in a list
# The characters that DuckDB's `trim` removes.
_SPACES = " \xa0\u1680\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))
_WHOLE = r"^(-?(?:0|[1-9][0-9]*))\.0+$"
_DECIMAL = re.compile(r"-?(0|[1-9][0-9]*)?\.[0-9]+([eE][-+]?[0-9]+)?")
_BRACKETED = r"(?s)^(\[.*\]|\{[^:]*\}|\(.*,.*\)|\(\))$"
_BOOLEANS = ("true", "false")


@dataclass(frozen=True)
class Spelling:
    missing: frozenset[str] = frozenset(USUAL_MISSING)
    separator: str = "|"
    missing_by_column: tuple[tuple[str, str], ...] = ()

    @classmethod
    def of(cls, data: DataSettings) -> "Spelling":
        if data.reader_version == 1:
            return AsWritten(frozenset(), data.features.list_separator)
        stated = [str(value).rpartition("=") for value in data.missing_values]
        missing = {*USUAL_MISSING, *(_canonical(value) for name, _, value in stated if not name)}
        return cls(
            frozenset(missing - set(map(str, data.literal_values))),
            data.features.list_separator,
            tuple((plain_name(name), _canonical(value)) for name, _, value in stated if name),
        )

    def of_column(self, name: str) -> "Spelling":
        own = {value for column, value in self.missing_by_column if column == plain_name(name)}
        return replace(self, missing=self.missing | own)

    @property
    def remaining_separator(self) -> str:
        """What can still stand between a list's values after `list_sql` and `list_text`."""
        return LIST_JOINER

    def value_sql(self, text: str) -> str:
        """`text` is trimmed, and is a plain name, since it is repeated."""
        words = ", ".join(map(literal, sorted(self.missing)))
        whole = f"regexp_replace({text}, '{_WHOLE}', '\\1')"

        def unless_missing(value: str) -> str:
            return f"CASE WHEN NOT list_contains([{words}]::VARCHAR[], {value}) THEN {value} END"

        return f"""CASE WHEN contains({text}, chr(160)) THEN replace({text}, chr(160), ' ')
            WHEN contains({text}, '.0') THEN {unless_missing(whole)}
            WHEN {text} ILIKE 'true' OR {text} ILIKE 'false' THEN {unless_missing(f"lower({text})")}
            ELSE {unless_missing(text)} END"""

    def value(self, given: Any) -> str | None:
        text = as_text(given)
        text = text and _canonical(text)
        return None if text in self.missing else text

    def values(self, texts: Sequence[str | None]) -> list[str | None]:
        """`value` of each result of `as_text`. Most ids are spelled already."""
        missing = self.missing
        return [
            t if t and t.isalnum() and t[-1] not in "eE" and t not in missing else self.value(t)
            for t in texts
        ]

    def list_sql(self, text: str, keep_gaps: bool = False) -> str:
        """A list, however it is written, as its spelled values with LIST_JOINER between them."""
        separator, gap = literal(self.separator), "chr(30)" if keep_gaps else "NULL"
        parts = f"""string_split(CASE
            WHEN regexp_matches(t, '{_BRACKETED}') THEN {_unbracketed("t")}
            WHEN contains(t, chr(31)) THEN t ELSE replace(t, {separator}, chr(31)) END, chr(31))"""
        spelled = f"coalesce(nullif({self.value_sql('v')}, chr(30)), {gap})"
        values = f"[{spelled} FOR v IN [trim(part) FOR part IN {parts}] IF v != '']"
        return f"""CASE WHEN contains({text}, {separator}) OR contains({text}, chr(31))
            OR ascii({text}) IN (30, 40, 91, 123)
            THEN [nullif(array_to_string({values}, chr(31)), '') FOR t IN [{text}]][1]
            ELSE {text} END"""

    def list_text(self, given: Any, keep_gaps: bool = False) -> str | None:
        """What `list_sql` gives for a column with this one value."""
        text = self.value(given)
        if text and re.match(_BRACKETED, text):
            with duckdb.connect() as db:
                query = f"SELECT {self.list_sql('x', keep_gaps)} FROM (SELECT {literal(text)} AS x)"
                return first_row(db, query)[0]
        parts = (text or "").split(LIST_JOINER if LIST_JOINER in (text or "") else self.separator)
        values = (self.value(part) or LIST_GAP for part in parts if part.strip(_SPACES))
        return LIST_JOINER.join(v for v in values if keep_gaps or v != LIST_GAP) or None


class AsWritten(Spelling):
    """How runs of format version 1 read their values, and go on reading them."""

    @property
    def remaining_separator(self) -> str:
        return self.separator

    def value_sql(self, text: str) -> str:
        return text

    def value(self, given: Any) -> str | None:
        return as_text(given)

    def list_sql(self, text: str, keep_gaps: bool = False) -> str:
        return f"replace({text}, chr(30), '')"

    def list_text(self, given: Any, keep_gaps: bool = False) -> str | None:
        return (as_text(given) or "").replace(LIST_GAP, "") or None


@lru_cache(20_000)
def plain_name(name: str) -> str:
    """Column names are matched in this form."""
    return re.sub(r"[\s_-]+", "", name).casefold()


def is_list(given: Any) -> bool:
    iterable = hasattr(given, "__iter__") and getattr(given, "ndim", 1) > 0
    return iterable and not isinstance(given, str | bytes)


def as_text(given: Any) -> str | None:
    """A Python value as a typed column gives it, before it is spelled."""
    if isinstance(given, str | int) and not isinstance(given, bool):
        return str(given).strip(_SPACES) or None
    if hasattr(given, "as_py"):
        return as_text(given.as_py())
    if is_list(given):
        return LIST_JOINER.join(as_text(part) or LIST_GAP for part in given) or None
    if isinstance(given, bytes):
        return as_text(given.decode(errors="backslashreplace"))
    if isinstance(given, float | np.floating):
        return None if np.isnan(given) else str(given).removesuffix(".0")
    if isinstance(given, bool | np.bool_):
        return str(given).lower()
    return None if given is None else str(given)


def as_texts(given: Iterable) -> list[str | None]:
    return [str(value) if type(value) is int else as_text(value) for value in given]


def _canonical(text: str) -> str:
    if "\xa0" in text:
        return text.replace("\xa0", " ")
    if ".0" in text:
        return re.sub(_WHOLE, r"\1", text)
    return text.lower() if text.lower() in _BOOLEANS else text


def nearest(text: str) -> str:
    """What a text becomes on its way through a data frame, as `2.50` becomes `2.5`."""
    text = re.sub(r"^(\d{4}-\d\d-\d\d)[ T]00:00:00$", r"\1", _canonical(text))
    return str(float(text)).removesuffix(".0") if _DECIMAL.fullmatch(text) else text


def other_spellings(value: str) -> tuple[str, ...]:
    """How files and Python's `str` commonly write a spelled value."""
    if value in _BOOLEANS:
        return value.title(), value.upper()
    return (f"{value}.0",) if re.match(_WHOLE, f"{value}.0") else ()


def _unbracketed(text: str) -> str:
    """A list as JSON, Python, NumPy or PostgreSQL writes it. NumPy leaves out the commas."""
    inner = f"regexp_replace(trim({text}[2:-2]), 'np\\.\\w+\\(([^()]*)\\)', '\\1', 'g')"
    with_commas = f"""CASE WHEN regexp_full_match({inner}, '[-+.e0-9\\s]*')
        THEN rtrim(regexp_replace({inner} || ' ', '(\\d)\\.?\\s+', '\\1,', 'g'), ', ')
        ELSE regexp_replace({inner}, '([''"])\\s+([''"])', '\\1,\\2', 'g') END"""
    values = f"""coalesce(try_cast(try_cast({text} AS JSON) AS VARCHAR[]),
        try_cast('[' || {with_commas} || ']' AS VARCHAR[]), string_split({inner}, ','))"""
    return f"array_to_string([coalesce(x, chr(30)) FOR x IN {values}], chr(31))"
