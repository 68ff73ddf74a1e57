"""This module gives each value one spelling, so that it gets one code however it arrives.

`True` and `TRUE` are `true`, `2.0` is `2`, a no-break space is a space, accents are composed (NFC),
and the usual words for a missing value are missing. All else stays as it is: `007` is not `7`, and
`1.10` is not `1.1`. A list, however it is written, becomes one text with LIST_JOINER between its
values.

Each rule exists twice, and the two must agree: as SQL for files and data frames, and in Python for
the arguments of a single call. In SQL, `chr(31)` is LIST_JOINER and `chr(30)` is LIST_GAP.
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

# These are what pandas takes for missing, and what it and database dumps write.
USUAL_MISSING = (
    *("NA", "N/A", "n/a", "<NA>", "NaN", "nan", "-NaN", "-nan", "NaT", "NULL", "null", "None"),
    *("#N/A", "#N/A N/A", "#NA", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN", "\\N"),
)
LIST_JOINER = "\x1f"  # It stands between the values of a list, once that is text.
LIST_GAP = "\x1e"  # It stands for a missing value within a list.
# These are the characters that DuckDB's `trim` removes.
SPACES = " \xa0\u1680\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))
# This matches a whole number that is written as a float, such as `2.0`. Its group is the `2`.
WHOLE_FLOAT = r"^(-?(?:0|[1-9][0-9]*))\.0+$"
# This matches a number with a decimal point, such as `2.50` or `.5e3`.
DECIMAL = r"-?(0|[1-9][0-9]{0,99})?\.[0-9]{1,99}([eE][-+]?0?[0-9]{1,2})?"
_DATE = r"\d{4}-\d\d-\d\d"
# This matches `[...]`, a `{...}` that is no JSON object, and a tuple.
_BRACKETED_LIST = r"(?s)^(\[.*\]|\{[^:]*\}|\(.*,.*\)|\(\))$"
_BOOLEANS = ("true", "false")
_EMPTY_VECTORS = ("[]", "[ ]", "{}", "()")


@dataclass(frozen=True)
class Spelling:
    """A `Spelling` holds the rules by which a log's values are normalised.

    Attributes:
        missing: The values that count as missing.
        separator: What stands between the values of a list that is written without brackets.
        missing_by_column: Pairs of a column's plain name and a value that is missing only there.
        composes: Whether accents are composed. A run keeps the rule that it was trained under.
    """

    missing: frozenset[str] = frozenset(USUAL_MISSING)
    separator: str = "|"
    missing_by_column: tuple[tuple[str, str], ...] = ()
    composes: bool = True

    @classmethod
    def from_settings(cls, data: DataSettings) -> "Spelling":
        """Returns the spelling that the settings ask for."""
        is_as_written = data.spelling == "as_written"
        composes = data.spelling == "composed"

        # An entry of data.missing_values is `value` for all columns, or `column=value` for one.
        entries = []
        for entry in data.missing_values:
            column, _, value = str(entry).rpartition("=")
            entries.append((plain_name(column), _canonical(value, composes)))
        for declaration in (*data.features.user, *data.features.item, *data.features.context):
            column, *kind_and_width = str(declaration).split(":")
            if "vector" in kind_and_width:
                entries += [(plain_name(column), value) for value in _EMPTY_VECTORS]

        missing = {value for column, value in entries if not column}
        if not is_as_written:
            missing.update(USUAL_MISSING)
        missing -= {str(value) for value in data.literal_values}
        spelling_class = AsWritten if is_as_written else cls
        return spelling_class(
            missing=frozenset(missing),
            separator=data.features.list_separator,
            missing_by_column=tuple((column, value) for column, value in entries if column),
            composes=composes,
        )

    def for_column(self, name: str) -> "Spelling":
        """Returns the spelling for one column, in which that column's missing values apply too."""
        values = {value for column, value in self.missing_by_column if column == plain_name(name)}
        return replace(self, missing=self.missing | values) if values else self

    @property
    def parsed_separator(self) -> str:
        """Returns what stands between a list's values after `list_sql` or `list_text`."""
        return LIST_JOINER

    def value_sql(self, text: str) -> str:
        """Returns SQL for the spelled value of the SQL `text`, or NULL if that is missing.

        `text` must be trimmed. It should be a column's name, since it is repeated many times.
        """
        non_ascii = f"replace({text}, chr(160), ' ')"
        if self.composes:
            non_ascii = f"nfc_normalize({non_ascii})"
        whole_number = f"regexp_replace({text}, '{WHOLE_FLOAT}', '\\1')"
        boolean = f"lower({text})"
        return f"""CASE
            WHEN strlen({text}) > length({text}) THEN {self._unless_missing_sql(non_ascii)}
            WHEN {self._is_spelled_sql(text)} THEN {text}
            WHEN contains({text}, '.0') THEN {self._unless_missing_sql(whole_number)}
            WHEN {text} ILIKE 'true' OR {text} ILIKE 'false'
                THEN {self._unless_missing_sql(boolean)}
            ELSE {self._unless_missing_sql(text)} END"""

    def _is_spelled_sql(self, text: str) -> str:
        """Returns SQL for a quick test that most ASCII cells pass, and that shows them spelled.

        Such a cell has no dot, and starts neither like a boolean nor like a missing value.
        """
        special_words = [*"tTfF", *(word for word in self.missing if "." not in word)]
        initials = sorted({ord(word[:1] or "\0") for word in special_words})
        has_plain_start = f"ascii({text}) NOT IN ({', '.join(map(str, initials))})"
        if not any(word[:1].isdigit() for word in special_words):
            # Any first digit is then plain, and a comparison shows one faster than `ascii` does.
            has_plain_start = f"({text} >= '0' AND {text} < ':' OR {has_plain_start})"
        return f"NOT contains({text}, '.') AND {has_plain_start}"

    def _unless_missing_sql(self, value: str) -> str:
        """Returns SQL for the SQL `value`, or NULL if it is one of the missing values."""
        words = ", ".join(map(literal, sorted(self.missing)))
        return f"CASE WHEN NOT list_contains([{words}]::VARCHAR[], {value}) THEN {value} END"

    def value(self, given: Any) -> str | None:
        """Returns the spelled text of a Python value, or None if it is missing."""
        text = as_text(given)
        if text:
            text = _canonical(text, self.composes)
        return None if text in self.missing else text

    def values(self, texts: Sequence[str | None]) -> list[str | None]:
        """Returns the `value` of each of these results of `as_text`, but faster."""
        missing = self.missing
        all_characters = "".join(texts) if all(texts) else ""  # type: ignore[arg-type]
        if all_characters.isascii() and all_characters.isdigit() and missing.isdisjoint(texts):
            return list(texts)
        # Most ids are spelled already: they are letters and digits, and do not end like `True`.
        return [
            text
            if text
            and text.isascii()
            and text.isalnum()
            and text[-1] not in "eE"
            and text not in missing
            else self.value(text)
            for text in texts
        ]

    def list_sql(self, text: str, keep_gaps: bool = False) -> str:
        """Returns SQL that parses a list into its spelled values, with LIST_JOINER between them.

        `a|b`, `[a, b]`, `["a", "b"]` and a typed list all give the same text. An empty list gives
        NULL. With `keep_gaps`, a missing value becomes LIST_GAP, and otherwise it is left out.
        """
        separator = literal(self.separator)
        joined = f"""CASE
            WHEN regexp_matches(t, '{_BRACKETED_LIST}') THEN {_bracketed_list_sql("t")}
            WHEN contains(t, chr(31)) THEN t
            ELSE replace(t, {separator}, chr(31)) END"""
        parts = f"[trim(part) FOR part IN string_split({joined}, chr(31))]"
        gap = "chr(30)" if keep_gaps else "NULL"
        spelled_value = f"coalesce(nullif({self.value_sql('v')}, chr(30)), {gap})"
        values = f"[{spelled_value} FOR v IN {parts} IF v != '']"
        # The one-element list names the cell `t`, so that `text` is computed only once.
        parsed = f"[nullif(array_to_string({values}, chr(31)), '') FOR t IN [{text}]][1]"
        # Most cells are single values. The codes are those of LIST_GAP, `(`, `[` and `{`.
        may_be_list = f"""contains({text}, {separator}) OR contains({text}, chr(31))
            OR ascii({text}) IN (30, 40, 91, 123)"""
        return f"CASE WHEN {may_be_list} THEN {parsed} ELSE {text} END"

    def list_text(self, given: Any, keep_gaps: bool = False) -> str | None:
        """Returns what `list_sql` gives for a cell with this Python value."""
        text = self.value(given)
        if not text:
            return None
        if re.match(_BRACKETED_LIST, text):  # This is rare, and only DuckDB parses it the same way.
            with duckdb.connect() as db:
                query = f"SELECT {self.list_sql('x', keep_gaps)} FROM (SELECT {literal(text)} AS x)"
                return first_row(db, query)[0]
        parts = text.split(LIST_JOINER if LIST_JOINER in text else self.separator)
        values = [self.value(part) or LIST_GAP for part in parts if part.strip(SPACES)]
        if not keep_gaps:
            values = [value for value in values if value != LIST_GAP]
        return LIST_JOINER.join(values) or None


class AsWritten(Spelling):
    """`AsWritten` is the spelling of a store whose vocabularies hold the cells as they stood.

    There `2.0` is not `2`, and a list keeps the separator that its file had.
    """

    @property
    def parsed_separator(self) -> str:
        return self.separator

    def value_sql(self, text: str) -> str:
        return self._unless_missing_sql(text) if self.missing else text

    def value(self, given: Any) -> str | None:
        text = as_text(given)
        return None if text in self.missing else text

    def list_sql(self, text: str, keep_gaps: bool = False) -> str:
        return f"replace({text}, chr(30), '')"

    def list_text(self, given: Any, keep_gaps: bool = False) -> str | None:
        text = as_text(given) or ""
        return text.replace(LIST_GAP, "") or None


@lru_cache(20_000)
def plain_name(name: str) -> str:
    """Returns the form in which column names are compared, such as `userid` for `User ID`."""
    return re.sub(r"[\s_-]+", "", normalize("NFC", name)).casefold()


def is_literal(column: str, data: DataSettings) -> bool:
    """Says whether `data.literal_values` lists this column, so that nothing is inferred of it."""
    return plain_name(column) in (plain_name(str(value)) for value in data.literal_values)


def is_list(given: Any) -> bool:
    """Says whether a Python value holds several values, as a list or an array does but no text."""
    is_iterable = hasattr(given, "__iter__") and getattr(given, "ndim", 1) > 0
    return is_iterable and not isinstance(given, str | bytes)


def as_text(given: Any) -> str | None:
    """Returns a Python value as the text that a typed column would give, before it is spelled."""
    if isinstance(given, str | int) and not isinstance(given, bool):
        return str(given).strip(SPACES) or None
    if hasattr(given, "as_py"):  # It is an Arrow scalar.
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
    """Returns `as_text` of each value, with a shortcut for the integers that most ids are."""
    return [str(value) if type(value) is int else as_text(value) for value in given]


def data_frame_spelling(text: str) -> str:
    """Returns what a text becomes on its way through a data frame, as `2.50` becomes `2.5`.

    A value that a vocabulary lacks is looked up again in this form. A date loses its `00:00:00`,
    and a text loses the apostrophe that kept it from being a formula in one of our CSV files.
    """
    if text.isascii() and text.isdigit():
        return text
    text = re.sub(rf"^({_DATE})[ T]00:00:00$|^'(?=[-+=@])", r"\1", _canonical(text))
    if re.fullmatch(DECIMAL, text):
        return str(float(text)).removesuffix(".0")
    return text


def other_spellings(value: str) -> tuple[str, ...]:
    """Returns the other texts that are read as this value, apart from more spaces or zeros.

    For `7` that is `7.0`. An export cannot run the rules of this module, so it lists such texts.
    """
    if value in _BOOLEANS:
        letter_cases = zip(value, value.upper(), strict=True)
        forms = ["".join(letters) for letters in product(*letter_cases)]
    elif re.fullmatch(_DATE, value):
        forms = [f"{value} 00:00:00", f"{value}T00:00:00"]
    else:
        forms = [value, normalize("NFC", value), normalize("NFD", value)]
        if value.startswith(("-", "+", "=", "@")):  # A spreadsheet would take it for a formula.
            forms += [f"'{form}" for form in forms]
        if re.match(WHOLE_FLOAT, f"{value}.0"):
            forms.append(f"{value}.0")
    return tuple(form for form in dict.fromkeys(forms) if form != value)


def _canonical(text: str, composes: bool = True) -> str:
    """Spells a trimmed text as `Spelling.value_sql` does, but leaves missing values as they are."""
    if not text.isascii():
        if composes:
            text = normalize("NFC", text)
        return text.replace("\xa0", " ")
    if ".0" in text:
        return re.sub(WHOLE_FLOAT, r"\1", text)
    return text.lower() if text.lower() in _BOOLEANS else text


def _bracketed_list_sql(text: str) -> str:
    """Returns SQL that joins by LIST_JOINER the values of a list in brackets.

    The list may be written by JSON, Python, NumPy or PostgreSQL.
    """
    # This removes the brackets, and turns NumPy's `np.int64(7)` into `7`.
    inner = f"regexp_replace(trim({text}[2:-2]), 'np\\.\\w+\\(([^()]*)\\)', '\\1', 'g')"
    # NumPy leaves out the commas, as in `[1. 2.]` and `['a' 'b']`.
    with_commas = f"""CASE WHEN regexp_full_match({inner}, '[-+.e0-9\\s]*')
        THEN rtrim(regexp_replace({inner} || ' ', '(\\d)\\.?\\s+', '\\1,', 'g'), ', ')
        ELSE regexp_replace({inner}, '([''"])\\s+([''"])', '\\1,\\2', 'g') END"""
    # The first of three readings that succeeds is taken: JSON, a DuckDB list, or a plain split.
    values = f"""coalesce(
        try_cast(try_cast({text} AS JSON) AS VARCHAR[]),
        try_cast('[' || {with_commas} || ']' AS VARCHAR[]),
        string_split({inner}, ','))"""
    return f"array_to_string([coalesce(x, chr(30)) FOR x IN {values}], chr(31))"
