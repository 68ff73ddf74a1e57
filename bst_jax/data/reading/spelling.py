"""The one spelling of a value, in SQL for files and frames and in Python for arguments.

`True` and `TRUE` are `true`, `2.0` is `2`, a no-break space is a space, accents are composed (NFC),
and the usual words for a missing value are missing. All else stays as it is: `007` is not `7`, and
`1.10` is not `1.1`.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from typing import Any
from unicodedata import normalize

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
SPACES = " \xa0\u1680\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))
WHOLE = r"^(-?(?:0|[1-9][0-9]*))\.0+$"
DECIMAL = r"-?(0|[1-9][0-9]{0,99})?\.[0-9]{1,99}([eE][-+]?0?[0-9]{1,2})?"
_DATE = r"\d{4}-\d\d-\d\d"
_BRACKETED = r"(?s)^(\[.*\]|\{[^:]*\}|\(.*,.*\)|\(\))$"
_BOOLEANS = ("true", "false")
_EMPTY_VECTORS = ("[]", "[ ]", "{}", "()")


@dataclass(frozen=True)
class Spelling:
    missing: frozenset[str] = frozenset(USUAL_MISSING)
    separator: str = "|"
    missing_by_column: tuple[tuple[str, str], ...] = ()
    composes: bool = True

    @classmethod
    def of(cls, data: DataSettings) -> "Spelling":
        as_written, composes = data.spelling == "as_written", data.spelling == "composed"
        stated = [str(value).rpartition("=") for value in data.missing_values]
        words = [(plain_name(name), _canonical(word, composes)) for name, _, word in stated]
        for declared in (*data.features.user, *data.features.item, *data.features.context):
            column, *kind = str(declared).split(":")
            if "vector" in kind:
                words += [(plain_name(column), word) for word in _EMPTY_VECTORS]
        missing = {word for name, word in words if not name}
        missing.update(() if as_written else USUAL_MISSING)
        return (AsWritten if as_written else cls)(
            frozenset(missing - set(map(str, data.literal_values))),
            data.features.list_separator,
            tuple((name, word) for name, word in words if name),
            composes,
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
        whole = f"regexp_replace({text}, '{WHOLE}', '\\1')"
        spaced = f"replace({text}, chr(160), ' ')"
        beyond_ascii = f"nfc_normalize({spaced})" if self.composes else spaced
        unless_missing = self._unless_missing
        # Most cells are spelled already, which their first character and a lack of dots show.
        words = [*"tTfF", *(word for word in self.missing if "." not in word)]
        initials = sorted({ord(word[:1] or "\0") for word in words})
        plain = f"ascii({text}) NOT IN ({', '.join(map(str, initials))})"
        if not any(word[:1].isdigit() for word in words):  # Comparing is faster than `ascii`.
            plain = f"({text} >= '0' AND {text} < ':' OR {plain})"
        return f"""CASE WHEN strlen({text}) > length({text}) THEN {unless_missing(beyond_ascii)}
            WHEN NOT contains({text}, '.') AND {plain} THEN {text}
            WHEN contains({text}, '.0') THEN {unless_missing(whole)}
            WHEN {text} ILIKE 'true' OR {text} ILIKE 'false' THEN {unless_missing(f"lower({text})")}
            ELSE {unless_missing(text)} END"""

    def _unless_missing(self, value: str) -> str:
        words = ", ".join(map(literal, sorted(self.missing)))
        return f"CASE WHEN NOT list_contains([{words}]::VARCHAR[], {value}) THEN {value} END"

    def value(self, given: Any) -> str | None:
        text = as_text(given)
        text = text and _canonical(text, self.composes)
        return None if text in self.missing else text

    def values(self, texts: Sequence[str | None]) -> list[str | None]:
        """`value` of each result of `as_text`. Most ids are spelled already."""
        missing = self.missing
        return [
            t
            if t and t.isascii() and t.isalnum() and t[-1] not in "eE" and t not in missing
            else self.value(t)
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
        values = (self.value(part) or LIST_GAP for part in parts if part.strip(SPACES))
        return LIST_JOINER.join(v for v in values if keep_gaps or v != LIST_GAP) or None


class AsWritten(Spelling):
    """For a store whose vocabularies hold the cells as they stood, so that `2.0` is not `2`."""

    @property
    def remaining_separator(self) -> str:
        return self.separator

    def value_sql(self, text: str) -> str:
        return self._unless_missing(text) if self.missing else text

    def value(self, given: Any) -> str | None:
        return None if (text := as_text(given)) in self.missing else text

    def list_sql(self, text: str, keep_gaps: bool = False) -> str:
        return f"replace({text}, chr(30), '')"

    def list_text(self, given: Any, keep_gaps: bool = False) -> str | None:
        return (as_text(given) or "").replace(LIST_GAP, "") or None


@lru_cache(20_000)
def plain_name(name: str) -> str:
    """Column names are matched in this form."""
    return re.sub(r"[\s_-]+", "", normalize("NFC", name)).casefold()


def is_literal(column: str, data: DataSettings) -> bool:
    """Whether `data.literal_values` says that the column's cells mean nothing special."""
    return plain_name(column) in (plain_name(str(value)) for value in data.literal_values)


def is_list(given: Any) -> bool:
    iterable = hasattr(given, "__iter__") and getattr(given, "ndim", 1) > 0
    return iterable and not isinstance(given, str | bytes)


def as_text(given: Any) -> str | None:
    """A Python value as a typed column gives it, before it is spelled."""
    if isinstance(given, str | int) and not isinstance(given, bool):
        return str(given).strip(SPACES) or None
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


def _canonical(text: str, composes: bool = True) -> str:
    if not text.isascii():
        return (normalize("NFC", text) if composes else text).replace("\xa0", " ")
    if ".0" in text:
        return re.sub(WHOLE, r"\1", text)
    return text.lower() if text.lower() in _BOOLEANS else text


def nearest(text: str) -> str:
    """What a text becomes on its way through a data frame, as `2.50` becomes `2.5`.

    It also loses the apostrophe that kept it from being a formula in one of our CSV files.
    """
    if text.isascii() and text.isdigit():
        return text
    text = re.sub(rf"^({_DATE})[ T]00:00:00$|^'(?=[-+=@])", r"\1", _canonical(text))
    return str(float(text)).removesuffix(".0") if re.fullmatch(DECIMAL, text) else text


def other_spellings(value: str) -> tuple[str, ...]:
    """The texts that lead to this one, but for more spaces or zeros. Exports list them."""
    if value in _BOOLEANS:
        return tuple(map("".join, product(*zip(value, value.upper(), strict=True))))[1:]
    if re.fullmatch(_DATE, value):
        return f"{value} 00:00:00", f"{value}T00:00:00"
    forms = [value, normalize("NFC", value), normalize("NFD", value)]
    if value.startswith(("-", "+", "=", "@")):
        forms += [f"'{form}" for form in forms]
    if re.match(WHOLE, f"{value}.0"):
        forms.append(f"{value}.0")
    return tuple(dict.fromkeys(forms))[1:]


def _unbracketed(text: str) -> str:
    """A list as JSON, Python, NumPy or PostgreSQL writes it. NumPy leaves out the commas."""
    inner = f"regexp_replace(trim({text}[2:-2]), 'np\\.\\w+\\(([^()]*)\\)', '\\1', 'g')"
    with_commas = f"""CASE WHEN regexp_full_match({inner}, '[-+.e0-9\\s]*')
        THEN rtrim(regexp_replace({inner} || ' ', '(\\d)\\.?\\s+', '\\1,', 'g'), ', ')
        ELSE regexp_replace({inner}, '([''"])\\s+([''"])', '\\1,\\2', 'g') END"""
    values = f"""coalesce(try_cast(try_cast({text} AS JSON) AS VARCHAR[]),
        try_cast('[' || {with_commas} || ']' AS VARCHAR[]), string_split({inner}, ','))"""
    return f"array_to_string([coalesce(x, chr(30)) FOR x IN {values}], chr(31))"
