"""This module infers the kind of each feature for which the config states none, from its values.

    numeric       numbers, of which some have a fraction: `12.5`, `3`
    vector        lists of such numbers, all of one length: `[0.1, 0.7, -0.2]`
    multi         lists of other values: `red|blue`, `["a", "b"]`
    categorical   anything else, including whole numbers, which are often ids

Amounts such as `$1,299` are refused, since they could be meant as numbers or as categories.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from bst_jax.core.errors import UserError
from bst_jax.data.features import Feature, declared_crosses, fields_without_kind
from bst_jax.data.reading.spelling import LIST_JOINER, Spelling
from bst_jax.data.reading.sql import Connection, first_row
from bst_jax.data.reading.tables import MISSING_NUMBERS
from bst_jax.settings import DataSettings

_SAMPLE_ROWS = 100_000
_SAMPLE_VALUES = 2000
_SAMPLE_VECTORS = 50
_MIN_NUMBER_SHARE = 0.95  # of a numeric feature's distinct values
_MAX_STRAY_SHARE = 0.05  # of a numeric feature's cells, which may be words
_MAX_VERSIONS = 50  # distinct values in a column of version numbers

_NUMBER = r"[-+]?(?:(?:0|[1-9]\d*)(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?"  # not 01.10, an id
_CURRENCY = r"(?:[A-Z]{0,2}[$€£¥₹₩₽₺]|USD|EUR|GBP|CHF|JPY|CNY|INR|kr\.?|zł|元|円)"
_DIGITS = r"(?:\d{1,3}(?:[,.' ]\d{3})+|\d+)"
# An amount is a number with a currency, a decimal comma, or a mark between thousands.
_AMOUNT = (
    rf"-?(?:{_CURRENCY} ?-?{_DIGITS}(?:[.,]\d+)?|{_DIGITS}(?:[.,]\d+)? ?{_CURRENCY}"
    rf"|{_DIGITS},\d\d?|\d{{1,3}}(?:[,']\d{{3}})+(?:\.\d+)?)"
)
_GROUPED_NUMBER = r"-?\d{1,3}([,. ]\d{3})+([.,]\d+)?"  # such as 1,234.5
# A word has no digit, or has a letter before its first digit.
_WORD_START = r"\D*(?:[^\W\d]|$)"


def infer_kinds(
    db: Connection,
    feature_tables: dict[Feature, str],
    data: DataSettings,
    known_kinds: Mapping[str, str],
) -> dict[Feature, str]:
    """Returns `feature_tables` with a kind for each feature.

    A column that turns out to hold lists is rewritten in its DuckDB table, as `Spelling.list_sql`
    parses it.

    Args:
        db: The database, in which the log is loaded.
        feature_tables: Each feature, with the table that holds it: "events", "users" or "items".
        data: The settings.
        known_kinds: The kinds that an earlier run has settled, by field. A field is a feature's
            name in SQL, such as `feature_2`.
    """
    crossed_fields = {field for cross in declared_crosses(data, True) for field in cross.parts}
    undecided_fields = {"category", *fields_without_kind(data)}
    log_spelling = Spelling.from_settings(data)
    inferred = {}
    parsed_lists = defaultdict(list)
    for feature, role in feature_tables.items():
        field = feature.field
        if field not in undecided_fields:
            inferred[feature] = role
            continue
        table = "raw_events" if role == "events" else role
        spelling = log_spelling.for_column(feature.column)
        if field in known_kinds:
            kind = known_kinds[field]
        elif field == "category":
            kind = "multi" if _has_category_lists(db, table, spelling) else "categorical"
        else:
            kind = _infer_kind(db, table, feature, spelling, is_crossed=field in crossed_fields)
        if kind == "multi":
            parsed_lists[table].append(f"{spelling.list_sql(field)} AS {field}")
        inferred[replace(feature, kind=kind)] = role

    for table, replacements in parsed_lists.items():
        db.execute(f"""
            CREATE OR REPLACE TABLE {table} AS
            SELECT * REPLACE ({", ".join(replacements)}) FROM {table}""")
    return inferred


def _has_category_lists(db: Connection, table: str, spelling: Spelling) -> bool:
    """Says whether the table's column `category` holds lists of categories.

    Typed or bracketed lists and the default separator are taken at their word. A separator that was
    set for other columns, such as a space, may be part of plain names. It joins lists only if their
    values recur, so that there are fewer distinct values than distinct cells.
    """
    db.execute(f"""
        CREATE TABLE categories AS
        SELECT category, {spelling.list_sql("category")} AS parsed
        FROM (SELECT DISTINCT category FROM {table})""")
    # chr(31) joins a typed list's values. ASCII 30 marks a missing value in such a list, and 40, 91
    # and 123 are `(`, `[` and `{`.
    has_explicit_lists, has_any_lists, distinct_cells, distinct_values = first_row(
        db,
        """SELECT
            bool_or(contains(category, chr(31))
                OR (parsed IS DISTINCT FROM category AND ascii(category) IN (30, 40, 91, 123))),
            bool_or(parsed IS DISTINCT FROM category),
            count(category),
            len(list_distinct(flatten(list(string_split(parsed, chr(31))))))
        FROM categories""",
    )
    if has_explicit_lists:
        return True
    if not has_any_lists:
        return False
    return spelling.separator == Spelling.separator or distinct_values < distinct_cells


def _infer_kind(
    db: Connection, table: str, feature: Feature, spelling: Spelling, is_crossed: bool
) -> str:
    """Returns the kind of a declared feature, from a sample of its distinct values."""
    rows = db.execute(f"""
        WITH sampled_cells AS (
            SELECT {feature.field} AS cell FROM {table}
            WHERE cell IS NOT NULL LIMIT {_SAMPLE_ROWS})
        SELECT cell, count(*) FROM sampled_cells
        GROUP BY cell ORDER BY hash(cell) LIMIT {_SAMPLE_VALUES}""").fetchall()
    counts = {text: count for text, count in rows if text.lower() not in MISSING_NUMBERS}
    usual_texts = _without_stray_words(counts)
    if _are_decimals(usual_texts):
        return "numeric"
    _refuse_amounts(feature, usual_texts, spelling.separator)

    texts = list(counts)
    if is_crossed or not texts:  # A cross needs a single value.
        return "categorical"
    if _are_vectors(texts[:_SAMPLE_VECTORS]):
        return "vector"
    return "multi" if _are_lists(texts, spelling.separator) else "categorical"


def _without_stray_words(counts: dict[str, int]) -> list[str]:
    """Returns the texts, but without the words if those are rare, as from a row of units.

    They are rare if they fill one cell, or a small share of all. `counts` has each text's cells.
    """
    words = {
        text for text in counts if re.match(_WORD_START, text) and not re.fullmatch(_AMOUNT, text)
    }
    word_cells = sum(counts[word] for word in words)
    if word_cells > max(_MAX_STRAY_SHARE * sum(counts.values()), 1):
        return list(counts)
    return [text for text in counts if text not in words]


def _are_decimals(texts: list[str]) -> bool:
    """Says whether nearly all these distinct texts are numbers, and some have a fraction.

    A stray word among them is then refused by name, as in any numeric feature.
    """
    numbers = [float(text) for text in texts if re.fullmatch(_NUMBER, text)]
    has_fractions = any(number % 1 > 0 for number in numbers)
    # Few values, of which two are the same number, are versions such as 1.1 and 1.10.
    are_versions = len(set(numbers)) < len(numbers) <= _MAX_VERSIONS
    return has_fractions and not are_versions and len(numbers) >= _MIN_NUMBER_SHARE * len(texts)


def _refuse_amounts(feature: Feature, texts: list[str], separator: str) -> None:
    """Refuses texts that are nearly all numbers, if some are written like `$5` or `1,5`."""
    amounts = [text for text in texts if re.fullmatch(_AMOUNT, text)]
    numbers = [text for text in texts if re.fullmatch(_NUMBER, text)]
    if not amounts or separator in amounts[0]:  # Under the separator `,`, 1,5 is a list.
        return
    if len(amounts) + len(numbers) >= _MIN_NUMBER_SHARE * len(texts):
        raise UserError(
            f"The column {feature.column!r} has values such as {amounts[0][:40]!r}, which may be "
            "amounts. Write them like 1234.5 to have them read as numbers, or keep them as they "
            f"are with {feature.column}:categorical in {feature.key}."
        )


def _are_vectors(texts: list[str]) -> bool:
    """Says whether the texts are equally long lists of two or more numbers, some with fractions."""
    vectors = [re.split(r"[\x1f\s,;|]+", text.strip("[](){} \n")) for text in texts]
    length = len(vectors[0])
    if length < 2 or any(len(vector) != length for vector in vectors):
        return False
    values = [value for vector in vectors for value in vector]
    if not all(re.fullmatch(_NUMBER, value) for value in values):
        return False
    has_fractions = any(float(value) % 1 > 0 for value in values)
    are_grouped_numbers = all(re.fullmatch(_GROUPED_NUMBER, text) for text in texts)
    has_ranges = any(text[0] + text[-1] in ("(]", "[)") for text in texts)  # such as (0.5, 1.5]
    return has_fractions and not are_grouped_numbers and not has_ranges


def _are_lists(texts: list[str], separator: str) -> bool:
    """Says whether these distinct texts are lists: typed, in brackets, or of values that recur."""
    if any(LIST_JOINER in text for text in texts):
        return True
    # A text with `":` is a JSON object.
    if all(text[0] + text[-1] in ("[]", "{}") and '":' not in text for text in texts):
        return any(re.search(r"[,\s]", text) for text in texts)
    values = [value.strip() for text in texts for value in text.split(separator)]
    distinct_values = len(set(values))
    if separator == Spelling.separator:
        return distinct_values < len(values) / 1.5
    # Another separator, such as a space, may have been set for other columns, so more is asked: the
    # texts must outnumber their distinct values.
    return distinct_values < len(texts)
