"""Rows that are complete, but no events: placeholders for ids, refunds and removals."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from bst_jax.data.reading.spelling import plain_name
from bst_jax.data.reading.sql import Connection, first_row, literal
from bst_jax.data.reading.tables import Column, Table
from bst_jax.settings import DataSettings


def _either(words: str) -> str:
    return f"(?:{'|'.join(words.split())})"


def _phrase(core: str, around: str) -> str:
    """One of the `core` words among the words `around`, joined in any way."""
    return rf"(?:{_either(around)}[ _.:/-]*)*{_either(core)}(?:[ _.:/-]*{_either(around)})*"


# Python and DuckDB read these patterns alike.
_NO_VALUE = _either(
    r"""unknown(?:[_\x20-]?(?:item|product|user|customer|id))? undefined unspecified unset none null
    n/a not[_\x20-]?(?:set|provided|available|applicable|specified|found)"""
)
_ALSO_NAMES = "missing other blank empty nil unk na tbd"  # such as a film's, but for their case
PLACEHOLDER = "|".join(
    [
        rf"(?i:{_NO_VALUE}|_*[(<\[_]_*(?:{_NO_VALUE}|{_either(_ALSO_NAMES)})[)>\]_]_*)",
        _either(f"{_ALSO_NAMES} {_ALSO_NAMES.upper()}"),
        r"-+|–|—|\?+|\[object Object\]|#(?:REF!|VALUE!|NAME\?)|0{8}(?:-0{4}){3}-0{12}",
    ]
)
_NOBODY = rf"{PLACEHOLDER}|(?i:[(<\[]?(?:guest|anonymous|anon)(?:[ _-]?user)?[)>\]]?)"
_UNDOING = _phrase(
    r"""remov(?:e|ed|al) delet(?:e|ed|ion) refund(?:ed|s)? return(?:ed|s)? cancel(?:l?ed|l?ation)?
    chargeback void(?:ed)? revers(?:ed|al) credit[_\x20-]?(?:note|memo) dislike[ds]? skip(?:ped)?
    un(?:like|fav|favou?rite|follow|subscribe|save|bookmark|cart)(?:e?d)? hide hate downvoted?
    thumbs?[_\x20-]?down not[_\x20-]?interested""",
    """from to the by is cart basket bag wish list watch fav(?:ou?rite)?s? item product order line
    purchase sales? partial(?:ly)? full(?:y)? customer user request(?:ed)? issued complete(?:d)?
    event shopping payment transaction track song video created processed approved received""",
)
# These stems undo an event among any other words, save those that follow.
_UNDOING += "|.*(?:remov(?:e|al)|delet(?:e|ion)|refund|returned|cancel|chargeback).*"
_SPARING = _either(
    r"""(?:no[tn]?|un|free)[\x20_-]*(?:yet.)?(?:remov|delet|refund|return|cancel) refundable
    cancell?able remover policy view visit page reject denied declin fail"""
)
_NEGATIVE = r"[^\d]{0,4}[-−][^\d]{0,4}[\d.,]*[1-9].*|\(\D{0,4}[\d.,]*[1-9].*\)|[\d.,]*[1-9][\d.,]*-"
# These are of columns' names, as lower-case words.
_QUALIFIERS = """line item product order ordered unit net gross total sales? sold purchased? paid
    payment transaction invoice in usd eur gbp"""
_AMOUNTS = _phrase(
    "quantity qty units count amount amt revenue sales spend (?:sub)?total price",
    f"{_QUALIFIERS} value",
)
_AMOUNTS += "|(?:order|purchase|sales?|transaction|line)value"
_AMOUNT_WORDS = "quantity qty units amount amt revenue items?.count num.items"
_ACTIONS = _phrase(
    "action event behaviou?r interaction activity feedback reaction operation type",
    "user name type kind transaction order line",
)
_ACTIONS += "|" + _phrase("status state", "order line item financial payment transaction")
_ACTION_WORDS = "action event behaviou?r interaction activity status state"
# With one of these words, a column describes something other than the row's event.
_OTHER_AMOUNTS = r"""discount coupon promo\w* voucher rebate savings? tax fee shipping stock
    inventory available hand remaining left balance profit margin growth diff\w* delta vs log z
    zscore norm\w* scaled std adjust\w* rounding refund\w* return\w*"""
_OTHER_ACTIONS = r"""user account subscription member\w* customer product listing previous prev last
    next id title label description url page time timestamp date"""
_FLAGS = "(?:is|was)?(?:return|refund|cancel|cancell|void)(?:ed|ation)?(?:flag)?"
_SAMPLE_ROWS = 10_000
_A_PLACEHOLDER, _A_NEGATIVE = "a placeholder for the", "a negative"
_A_REMOVAL = "a removal or a return in"


class Exclusion(NamedTuple):
    column: str
    pattern: str  # of the whole value
    but: list[str]  # values that stay
    reason: str
    doubtful: bool = False  # if it fits much of a log, where the column may mean something else
    unless: str = ""  # a pattern of the values that stay

    def sql(self, column: Column) -> str:
        """Spelling a value costs more than matching it, so it is first tried as the file has it."""
        written = literal(rf"\s*(?:{self.pattern})(?:\.0+)?\s*")
        cell, text = f"({column.original or column.text})::VARCHAR", column.text
        but = f"[{', '.join(map(literal, self.but))}]::VARCHAR[]"
        return f"""CASE WHEN regexp_full_match({cell}, {written})
            THEN {text} IS NOT NULL AND NOT list_contains({but}, {text})
                AND NOT regexp_full_match({text}, {literal(self.unless)})
            WHEN {cell} != '' THEN false END"""

    def fits(self, texts: Iterable[str | None]) -> bool:
        found = (t for t in {*texts} - {*self.but} if t and re.fullmatch(self.pattern, t))
        return any(not re.fullmatch(self.unless, text) for text in found)


def way_to_keep(reason: str) -> str:
    """A sentence for rows that were dropped for this reason, if it is an exclusion's."""
    if reason.startswith(_A_PLACEHOLDER):
        return " To keep them, list the placeholder in data.literal_values."
    if reason.startswith((_A_REMOVAL, _A_NEGATIVE)):
        return " To keep them, list that column in data.literal_values."
    return ""


def placeholders(db: Connection, events: Table, data: DataSettings) -> Iterator[Exclusion]:
    for role, pattern in (("user", _NOBODY), ("item", PLACEHOLDER)):
        name, but = data.columns[role], [*map(str, data.literal_values)]
        ids = f"""SELECT {events.require(name, f"data.columns.{role}")} AS id
            FROM {events.relation} LIMIT {_SAMPLE_ROWS}"""
        signed = first_row(db, f"FROM ({ids}) WHERE id LIKE '-_%' AND id != '-1' LIMIT 1")
        pattern += "" if signed else "|-1"
        yield Exclusion(name, pattern, but, f"{_A_PLACEHOLDER} {role}")


def non_positives(events: Table, data: DataSettings) -> Iterator[Exclusion]:
    """For a log in which every row would count as a positive."""
    but = [*map(str, data.literal_values)]
    ids = [data.columns[role] for role in ("user", "item", "category", "timestamp")]
    names = [plain_name(column.name) for column in events.columns]
    for column in events.columns:
        name, plain = column.name, plain_name(column.name)
        if plain in map(plain_name, (*ids, *but)) or name in events.gaps or names.count(plain) > 1:
            continue
        words = " ".join(re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)).lower()
        stated, undone = plain == plain_name(data.columns.action), f"{_A_REMOVAL} {name!r}"
        if stated or _is_named(words, _ACTIONS, _ACTION_WORDS, _OTHER_ACTIONS):
            yield Exclusion(
                name, f"(?i:{_UNDOING})", but, undone, not stated, f"(?i:.*{_SPARING}.*)"
            )
        elif re.fullmatch(_FLAGS, words.replace(" ", "")):
            yield Exclusion(name, "(?i:1|true|t|yes|y)", [], undone, True)
        elif _is_named(words, _AMOUNTS, _AMOUNT_WORDS, _OTHER_AMOUNTS):
            unpriced = ["-1", "-999", "-9999"] if "price" in words else []
            yield Exclusion(name, _NEGATIVE, unpriced, f"{_A_NEGATIVE} {name!r}", True)


def _is_named(words: str, whole: str, wanted: str, unwanted: str) -> bool:
    """By the `whole` name, whose words may be run together, or by a word of it."""
    has, strays = (re.search(rf"\b{_either(own)}\b", words) for own in (wanted, unwanted))
    return bool(re.fullmatch(whole, words.replace(" ", "")) or (has and not strays))
