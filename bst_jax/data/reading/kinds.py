"""The kinds of the features for which the config states none, told from their values."""

import re
from collections.abc import Mapping
from dataclasses import replace

from bst_jax.core.errors import UserError
from bst_jax.data.features import Feature, declared_crosses, fields_without_kind
from bst_jax.data.reading.spelling import Spelling
from bst_jax.data.reading.sql import Connection, first_row
from bst_jax.data.reading.tables import MISSING_NUMBERS
from bst_jax.settings import DataSettings

_SAMPLE_ROWS, _SAMPLE_VALUES = 100_000, 2000
_NUMBER = r"[-+]?(?:(?:0|[1-9]\d*)(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?"  # 01.10 is a code.
_CURRENCY = r"(?:[A-Z]{0,2}[$€£¥₹₩₽₺]|USD|EUR|GBP|CHF|JPY|CNY|INR|kr\.?|zł|元|円)"
_DIGITS = r"(?:\d{1,3}(?:[,.' ]\d{3})+|\d+)"
_AMOUNT = (  # with a currency, a decimal comma or a mark between thousands
    rf"-?(?:{_CURRENCY} ?-?{_DIGITS}(?:[.,]\d+)?|{_DIGITS}(?:[.,]\d+)? ?{_CURRENCY}"
    rf"|{_DIGITS},\d\d?|\d{{1,3}}(?:[,']\d{{3}})+(?:\.\d+)?)"
)
_WORD = r"\D*(?:[^\W\d]|$)"  # no digit, or a letter before the first
_NUMBERS_SHARE, _STRAY_SHARE, _FEW_VALUES = 0.95, 0.05, 50


def with_kinds(
    db: Connection, homes: dict[Feature, str], data: DataSettings, known: Mapping[str, str]
) -> dict[Feature, str]:
    """The log's features and their tables. Lists are rewritten there as `list_sql` has them."""
    crossed = {part for cross in declared_crosses(data, True) for part in cross.parts}
    open_fields, found = {"category", *fields_without_kind(data)}, {}
    for feature, home in homes.items():
        field, spelling = feature.field, Spelling.of(data).of_column(feature.column)
        if field in open_fields:
            table = "raw_events" if home == "events" else home
            if field in known:
                kind = known[field]
            elif field == "category":
                kind = "multi" if _holds_categories(db, table, spelling) else "categorical"
            else:
                kind = _kind_of(db, table, feature, spelling, field in crossed)
            if kind == "multi":
                db.execute(f"""CREATE OR REPLACE TABLE {table} AS
                    SELECT * REPLACE ({spelling.list_sql(field)} AS {field}) FROM {table}""")
            feature = replace(feature, kind=kind)
        found[feature] = home
    return found


def _holds_categories(db: Connection, table: str, spelling: Spelling) -> bool:
    """A separator that was set for other columns, such as a space, may be part of plain names.

    It joins lists only if their values recur: there are then fewer of them than of the lists.
    """
    db.execute(f"""CREATE TABLE categories AS
        SELECT category, {spelling.list_sql("category")} AS listed
        FROM (SELECT DISTINCT category FROM {table})""")
    written, joined, texts, values = first_row(
        db,
        """SELECT bool_or(contains(category, chr(31)) OR
                (listed IS DISTINCT FROM category AND ascii(category) IN (30, 40, 91, 123))),
            bool_or(listed IS DISTINCT FROM category), count(category),
            len(list_distinct(flatten(list(string_split(listed, chr(31)))))) FROM categories""",
    )
    return written or (joined and (spelling.separator == Spelling.separator or values < texts))


def _kind_of(
    db: Connection, table: str, feature: Feature, spelling: Spelling, crossed: bool
) -> str:
    rows = db.execute(f"""SELECT x, count(*)
        FROM (SELECT {feature.field} AS x FROM {table} WHERE x IS NOT NULL LIMIT {_SAMPLE_ROWS})
        GROUP BY x ORDER BY hash(x) LIMIT {_SAMPLE_VALUES}""").fetchall()
    counts = {text: count for text, count in rows if text.lower() not in MISSING_NUMBERS}
    texts, usual = list(counts), _without_stray_words(counts)
    if _are_decimals(usual):
        return "numeric"
    amounts = [text for text in usual if re.fullmatch(_AMOUNT, text)]
    numbers = len(amounts) + sum(bool(re.fullmatch(_NUMBER, text)) for text in usual)
    if amounts and numbers >= _NUMBERS_SHARE * len(usual) and spelling.separator not in amounts[0]:
        raise UserError(
            f"The column {feature.column!r} has values such as {amounts[0][:40]!r}, which may be "
            "amounts. Write them like 1234.5 to have them read as numbers, or keep them as they "
            f"are with {feature.column}:categorical in {feature.key}."
        )
    if crossed or not texts:  # A cross needs one value.
        return "categorical"
    if _are_vectors(texts[:_FEW_VALUES]):
        return "vector"
    return "multi" if _are_lists(texts, spelling.separator) else "categorical"


def _without_stray_words(counts: dict[str, int]) -> list[str]:
    """Words are strays, such as a row of units, if they fill one cell or a small share of them."""
    words = {text for text in counts if re.match(_WORD, text) and not re.fullmatch(_AMOUNT, text)}
    rare = sum(counts[word] for word in words) <= max(_STRAY_SHARE * sum(counts.values()), 1)
    return [text for text in counts if not (rare and text in words)]


def _are_decimals(texts: list[str]) -> bool:
    """A stray word among them is then refused by name, as in any numeric feature."""
    numbers = [float(text) for text in texts if re.fullmatch(_NUMBER, text)]
    versions = len({*numbers}) < len(numbers) <= _FEW_VALUES  # 1.1 and 1.10
    fractions = any(number % 1 > 0 for number in numbers)
    return fractions and not versions and len(numbers) >= _NUMBERS_SHARE * len(texts)


def _are_vectors(texts: list[str]) -> bool:
    rows = [re.split(r"[\x1f\s,;|]+", text.strip("[](){} \n")) for text in texts]
    parts = [part for row in rows for part in row]
    amounts = all(re.fullmatch(r"-?\d{1,3}([,. ]\d{3})+([.,]\d+)?", text) for text in texts)
    return (
        {len(row) for row in rows} == {max(len(rows[0]), 2)}
        and all(re.fullmatch(_NUMBER, part) for part in parts)
        and any(float(part) % 1 > 0 for part in parts)
        and not amounts
        and not any(text[0] + text[-1] in ("(]", "[)") for text in texts)  # ranges
    )


def _are_lists(texts: list[str], separator: str) -> bool:
    if any("\x1f" in text for text in texts):
        return True
    if all(text[0] + text[-1] in ("[]", "{}") and '":' not in text for text in texts):
        return any(re.search(r"[,\s]", text) for text in texts)
    parts = [part.strip() for text in texts for part in text.split(separator)]
    # Another separator, such as a space, may have been set for other columns.
    return len({*parts}) < (len(parts) / 1.5 if separator == Spelling.separator else len(texts))
