"""This module makes the rules for rows that are complete, but are not events.

There are two sorts. A row may have a placeholder for its user or its item, such as `guest` or
`(not set)`, which would merge many ids into one. And in a log without labels, where every row
counts as a positive, a row may undo an event, as a refund or a removal from the cart does.

The rules are stored with a run, among its `Conventions`. Their patterns are matched by DuckDB, and
by Python when a model is given a few events, so they use only the syntax that the two share.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple, Self

from bst_jax.data.reading.spelling import plain_name
from bst_jax.data.reading.sql import Connection, first_row, literal
from bst_jax.data.reading.tables import Column, Table
from bst_jax.settings import DataSettings


def _any_of(words: str) -> str:
    """Returns a pattern for any one of these patterns, which are separated by white space.

    A space within one of them is therefore written as `\\x20`.
    """
    return f"(?:{'|'.join(words.split())})"


def _phrase(core: str, modifiers: str) -> str:
    """Returns a pattern for one `core` word with any number of `modifiers` on either side.

    The words may be joined in any way, as in `remove_from_cart` or `removefromcart`.
    """
    joiner = "[ _.:/-]*"
    return f"(?:{_any_of(modifiers)}{joiner})*{_any_of(core)}(?:{joiner}{_any_of(modifiers)})*"


# Placeholders for an id.

_NO_VALUE = _any_of(
    r"""unknown(?:[_\x20-]?(?:item|product|user|customer|id))? undefined unspecified unset none null
    n/a not[_\x20-]?(?:set|provided|available|applicable|specified|found)"""
)
# With a capital first letter, these may be real names, such as that of the film `Missing`.
_ALSO_NAMES = "missing other blank empty nil unk na tbd"
PLACEHOLDER = "|".join(
    [
        # `unknown` in any case, and any of the words in brackets or underscores, as in `<Other>`.
        rf"(?i:{_NO_VALUE}|_*[(<\[_]_*(?:{_NO_VALUE}|{_any_of(_ALSO_NAMES)})[)>\]_]_*)",
        # `missing` and `MISSING`.
        _any_of(f"{_ALSO_NAMES} {_ALSO_NAMES.upper()}"),
        # Dashes, question marks, the errors of JavaScript and of spreadsheets, and the nil UUID.
        r"-+|–|—|\?+|\[object Object\]|#(?:REF!|VALUE!|NAME\?)|0{8}(?:-0{4}){3}-0{12}",
    ]
)
_USER_PLACEHOLDER = rf"{PLACEHOLDER}|(?i:[(<\[]?(?:guest|anonymous|anon)(?:[ _-]?user)?[)>\]]?)"

# Values that undo an event.

_UNDOING_ACTION = _phrase(
    r"""remov(?:e|ed|al) delet(?:e|ed|ion) refund(?:ed|s)? return(?:ed|s)? cancel(?:l?ed|l?ation)?
    chargeback void(?:ed)? revers(?:ed|al) credit[_\x20-]?(?:note|memo) dislike[ds]? skip(?:ped)?
    un(?:like|fav|favou?rite|follow|subscribe|save|bookmark|cart)(?:e?d)? hide hate downvoted?
    thumbs?[_\x20-]?down not[_\x20-]?interested""",
    """from to the by is cart basket bag wish list watch fav(?:ou?rite)?s? item product order line
    purchase sales? partial(?:ly)? full(?:y)? customer user request(?:ed)? issued complete(?:d)?
    event shopping payment transaction track song video created processed approved received""",
)
# These stems undo an event among any other words.
_UNDOING_ACTION += "|.*(?:remov(?:e|al)|delet(?:e|ion)|refund|returned|cancel|chargeback).*"
# An action with one of these undoes nothing after all, such as `view_refund_policy`.
_NOT_UNDOING = _any_of(
    r"""(?:no[tn]?|un|free)[\x20_-]*(?:yet.)?(?:remov|delet|refund|return|cancel) refundable
    cancell?able remover policy view visit page reject denied declin fail"""
)
_NEGATIVE_AMOUNT = "|".join(
    [
        r"[^\d]{0,4}[-−][^\d]{0,4}[\d.,]*[1-9].*",  # -5 and $-5.00
        r"\(\D{0,4}[\d.,]*[1-9].*\)",  # (5.00), as accountants write it
        r"[\d.,]*[1-9][\d.,]*-",  # 5.00-
    ]
)
_TRUE_FLAG = "(?i:1|true|t|yes|y)"
_UNKNOWN_PRICES = ("-1", "-999", "-9999")  # These stand for no price, and not for refunds.

# The names of the columns that may hold such values.


class _ColumnNames(NamedTuple):
    """`_ColumnNames` recognise one sort of column by its name.

    Attributes:
        whole_name: A pattern for the whole name, with its words run together.
        keywords: Patterns for words, of which any one in a name is enough.
        unless_words: Patterns for words with which a name is about something other than the row's
            event, as `discount_amount` and `account_status` are. They cancel a keyword.
    """

    whole_name: str
    keywords: str
    unless_words: str

    def match(self, words: str) -> bool:
        """Says whether a name, given as lower-case words with spaces, is of this sort."""
        if re.fullmatch(self.whole_name, words.replace(" ", "")):
            return True
        has_keyword = re.search(rf"\b{_any_of(self.keywords)}\b", words)
        is_about_other = re.search(rf"\b{_any_of(self.unless_words)}\b", words)
        return bool(has_keyword and not is_about_other)


_AMOUNT_COLUMNS = _ColumnNames(
    whole_name=_phrase(
        "quantity qty units count amount amt revenue sales spend (?:sub)?total price",
        """line item product order ordered unit net gross total sales? sold purchased? paid
        payment transaction invoice in usd eur gbp value""",
    )
    + "|(?:order|purchase|sales?|transaction|line)value",
    keywords="quantity qty units amount amt revenue items?.count num.items",
    unless_words=r"""discount coupon promo\w* voucher rebate savings? tax fee shipping stock
        inventory available hand remaining left balance profit margin growth diff\w* delta vs log z
        zscore norm\w* scaled std adjust\w* rounding refund\w* return\w*""",
)
_ACTION_COLUMNS = _ColumnNames(
    whole_name=_phrase(
        "action event behaviou?r interaction activity feedback reaction operation type",
        "user name type kind transaction order line",
    )
    + "|"
    + _phrase("status state", "order line item financial payment transaction"),
    keywords="action event behaviou?r interaction activity status state",
    unless_words=r"""user account subscription member\w* customer product listing previous prev last
        next id title label description url page time timestamp date""",
)
_REFUND_FLAG_NAME = "(?:is|was)?(?:return|refund|cancel|cancell|void)(?:ed|ation)?(?:flag)?"

# Each reason for an exclusion starts with one of these.
_PLACEHOLDER_REASON = "a placeholder for the"
_NEGATIVE_REASON = "a negative"
_REMOVAL_REASON = "a removal or a return in"
_SAMPLE_ROWS = 10_000


class Exclusion(NamedTuple):
    """An `Exclusion` is a rule that leaves out the rows with certain values in one column.

    A run stores its fields as a list, so their order is fixed.

    Attributes:
        column: The column's name.
        pattern: A pattern that an excluded value matches as a whole.
        exempt_values: Values that are never excluded.
        reason: Words for messages, which complete the phrase "rows with ...".
        doubtful: Whether the column's meaning was guessed from its name. If such a rule applies to
            much of a log, the guess may be wrong, and the log is refused.
        unless: A pattern for further values that are never excluded.
    """

    column: str
    pattern: str
    exempt_values: list[str]
    reason: str
    doubtful: bool = False
    unless: str = ""

    def sql(self, column: Column) -> str:
        """Returns SQL for whether the rule excludes a row. It is NULL where the cell is blank."""
        # Normalising a cell (`column.text`) costs more than matching it, so the raw cell is tried
        # first.
        cell = f"({column.original or column.text})::VARCHAR"
        cell_pattern = literal(rf"\s*(?:{self.pattern})(?:\.0+)?\s*")
        exempt_values = f"[{', '.join(map(literal, self.exempt_values))}]::VARCHAR[]"
        return f"""CASE
            WHEN regexp_full_match({cell}, {cell_pattern}) THEN
                {column.text} IS NOT NULL
                AND NOT list_contains({exempt_values}, {column.text})
                AND NOT regexp_full_match({column.text}, {literal(self.unless)})
            WHEN {cell} != '' THEN false END"""

    def excludes_any(self, texts: Iterable[str | None]) -> bool:
        """Says whether the rule excludes any of these values, which are already normalised."""
        matches = filter(re.compile(self.pattern).fullmatch, filter(None, texts))
        candidates = set(matches) - set(self.exempt_values)
        return any(not re.fullmatch(self.unless, text) for text in candidates)

    def exempting(self, values: Iterable[str]) -> Self:
        """Returns a copy that never excludes these values either."""
        return self._replace(exempt_values=[*self.exempt_values, *values])


def advice_for_keeping(reason: str) -> str:
    """Returns a sentence on how to keep rows that an exclusion drops, or '' for another reason."""
    if reason.startswith(_PLACEHOLDER_REASON):
        return " To keep them, list the placeholder in data.literal_values."
    if reason.startswith((_REMOVAL_REASON, _NEGATIVE_REASON)):
        return " To keep them, list that column in data.literal_values."
    return ""


def placeholder_exclusions(db: Connection, events: Table, data: DataSettings) -> list[Exclusion]:
    """Returns the rule for placeholders in the user column, and that for the item column.

    `-1` is a placeholder too, unless the column's first rows have other negative ids.
    """
    user = events.require(data.columns.user, "data.columns.user")
    item = events.require(data.columns.item, "data.columns.item")
    has_negative_ids = first_row(
        db,
        f"""SELECT
            bool_or(user_id LIKE '-_%' AND user_id != '-1'),
            bool_or(item_id LIKE '-_%' AND item_id != '-1')
        FROM (
            SELECT {user} AS user_id, {item} AS item_id
            FROM {events.relation} LIMIT {_SAMPLE_ROWS})""",
    )
    exempt_values = [str(value) for value in data.literal_values]
    patterns = {"user": _USER_PLACEHOLDER, "item": PLACEHOLDER}
    rules = []
    for scope, is_signed in zip(patterns, has_negative_ids, strict=True):
        pattern = patterns[scope] if is_signed else f"{patterns[scope]}|-1"
        reason = f"{_PLACEHOLDER_REASON} {scope}"
        rules.append(Exclusion(data.columns[scope], pattern, exempt_values, reason))
    return rules


def refund_exclusions(events: Table, data: DataSettings) -> list[Exclusion]:
    """Returns a rule for each column whose name suggests that it can mark a refund or a removal.

    This is for a log without labels, in which every row would count as a positive.
    """
    skipped = [data.columns[role] for role in ("user", "item", "category", "timestamp")]
    skipped += [str(value) for value in data.literal_values]
    skipped_names = {plain_name(name) for name in skipped}
    all_names = [plain_name(column.name) for column in events.columns]
    rules = []
    for column in events.columns:
        name = plain_name(column.name)
        is_ambiguous = all_names.count(name) > 1
        if name in skipped_names or is_ambiguous or column.name in events.incomplete_columns:
            continue
        if rule := _refund_exclusion(column.name, data):
            rules.append(rule)
    return rules


def _refund_exclusion(name: str, data: DataSettings) -> Exclusion | None:
    """Returns the rule for a column of actions, of refund flags or of amounts, by its name."""
    # Both `orderStatus` and `ORDER_STATUS` become "order status".
    words = " ".join(re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)).lower()
    is_stated_action = plain_name(name) == plain_name(data.columns.action)
    removal_reason = f"{_REMOVAL_REASON} {name!r}"
    if is_stated_action or _ACTION_COLUMNS.match(words):
        return Exclusion(
            name,
            f"(?i:{_UNDOING_ACTION})",
            [str(value) for value in data.literal_values],
            removal_reason,
            doubtful=not is_stated_action,
            unless=f"(?i:.*{_NOT_UNDOING}.*)",
        )
    if re.fullmatch(_REFUND_FLAG_NAME, words.replace(" ", "")):
        return Exclusion(name, _TRUE_FLAG, [], removal_reason, doubtful=True)
    if _AMOUNT_COLUMNS.match(words):
        exempt_values = list(_UNKNOWN_PRICES) if "price" in words else []
        reason = f"{_NEGATIVE_REASON} {name!r}"
        return Exclusion(name, _NEGATIVE_AMOUNT, exempt_values, reason, doubtful=True)
    return None
