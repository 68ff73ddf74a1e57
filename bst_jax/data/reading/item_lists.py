"""Telling item cells that hold lists, such as a basket or a page of results, from single ids."""

import re
from collections.abc import Callable

from bst_jax.core.errors import UserError
from bst_jax.data.reading.spelling import LIST_JOINER, is_literal
from bst_jax.data.reading.sql import Connection
from bst_jax.data.reading.tables import Table
from bst_jax.settings import DataSettings

_SAMPLE_ROWS, _SAMPLE_BYTES = 20_000, 5000
_SEPARATORS = ",;|^\t\n /"
MARK = "[-:]([01])$"  # as in N12-1
_QUANTITY = r"(?:[:*=×] ?| x ?)[\d.]+$| ?\(\d\d?\)$|^\d+ ?[x×] "  # as in 12:2
_RECORD = r"""\[?\s*\{\s*["'].*:"""
_FEW, _MOST_KEY_PARTS = 5, 4
_WITH_DETAILS = "lists of items with their quantities or other details"


def find_lists(
    db: Connection, events: Table, data: DataSettings, go_with_labels: Callable[[str], bool]
) -> tuple[str, bool]:
    """What separates a cell's items, or '' if it is one id; and whether each ends in its label.

    `go_with_labels` says whether the label column fits the lists that a separator would give.
    """
    name = data.columns.shown_items or data.columns.item
    if is_literal(name, data) and not data.columns.shown_items:
        return "", False
    cell = events.require(data.columns.item, "data.columns.item")
    rows = db.execute(f"""SELECT DISTINCT x FROM (SELECT {cell}
        AS x FROM {events.relation} LIMIT {_SAMPLE_ROWS}) WHERE strlen(x) < {_SAMPLE_BYTES}""")
    cells = sorted(cell for (cell,) in rows.fetchall())
    unlabelled = data.columns.all_labels == ("label",) and not events.find("label", "label")
    records = [cell for cell in cells if re.match(_RECORD, cell)]
    if 2 * len(records) > len(cells):
        raise _unclear(events, name, records[0], _WITH_DETAILS)
    bracketed = [c for c in cells if c[0] + c[-1] in ("[]", "{}") and '":' not in c]
    typed = any(LIST_JOINER in cell for cell in cells)
    if typed or (
        2 * len(bracketed) > len(cells) and any(map(re.compile("[, ]").search, bracketed))
    ):
        lists = [re.findall(r"""[^][{}'",\s]+""", cell) for cell in cells]
        return LIST_JOINER, unlabelled and _are_marked(lists)
    cells = [cell[1:-1] if re.fullmatch(r"\([^()]*,[^()]*\)", cell) else cell for cell in cells]
    for separator in dict.fromkeys((data.features.list_separator, *_SEPARATORS)):
        lists = [[p.strip() for p in cell.split(separator) if p.strip()] for cell in cells]
        if sum(len(own) > 1 for own in lists) < _FEW:
            continue
        if _are_marked(lists):
            return separator, unlabelled
        plainly, perhaps = _are_lists(lists, separator)
        example = next(separator.join(own) for own in lists if own[1:])
        if (plainly or perhaps) and _have_quantities(lists):
            raise _unclear(events, name, example, _WITH_DETAILS)
        is_stated = data.columns.shown_items and separator == data.features.list_separator
        if plainly or is_stated or go_with_labels(separator):
            return separator, False
        if perhaps:
            raise _unclear(events, name, example, "lists of items, or ids of several parts")
    if data.columns.shown_items:
        return _stated_separator(events, data, cells), False
    return "", False


def _stated_separator(events: Table, data: DataSettings, cells: list[str]) -> str:
    separator = data.features.list_separator
    if cells and not any(separator in cell for cell in cells):
        raise UserError(
            f"{events.label}, column {data.columns.shown_items!r}, has cells such as "
            f"{cells[0][:60]!r}, which are no lists with {separator!r} between their items. Set "
            "data.features.list_separator, or name the column in data.columns.item instead."
        )
    return separator


def _unclear(events: Table, column: str, example: str, meaning: str) -> UserError:
    shown = (
        f" If they are the items that a request showed, set data.columns.shown_items={column} and "
        "data.features.list_separator."
    )
    return UserError(
        f"{events.label}, column {column!r}, has cells such as {example[:60]!r}, which may hold "
        f"{meaning}. Write lists of ids alone in brackets, as in [a, b], or one item a row."
        f"{'' if meaning == _WITH_DETAILS else shown} If each cell is one id, list {column} in "
        "data.literal_values."
    )


def _have_quantities(lists: list[list[str]]) -> bool:
    """Ids such as sku:12 have few stems."""
    stems = [re.subn(_QUANTITY, "", part) for own in lists for part in own]
    return 2 * sum(count for _, count in stems) > len(stems) and len({*stems}) >= _FEW


def _are_marked(lists: list[list[str]]) -> bool:
    marks = {(found := re.search(MARK, x)) and found[1] for own in lists for x in own}
    return marks == {"0", "1"}


def _are_lists(lists: list[list[str]], separator: str) -> tuple[bool, bool]:
    """Whether they plainly are, and whether they may be.

    An item can stand anywhere in a list, but each part of a name or a key has its own place.
    """
    several, alone = [own for own in lists if own[1:]], {own[0] for own in lists if len(own) == 1}
    heads, tails = [own[0] for own in several], [x for own in several for x in own[1:]]
    firsts, later, lengths = {*heads}, {*tails}, {len(own) for own in lists}
    like_ids = all(re.fullmatch(r"\S*\d\S*", x) for x in firsts | later)
    if all(re.fullmatch(r"[1-9]\d{0,2}( \d{3})+", " ".join(own)) for own in several) and (
        any(x[0] == "0" for x in later) or all(len(x) < 3 for x in firsts)
    ):
        return False, False  # 12,345
    if separator in " /" and not like_ids:  # The words of names and paths change places too.
        leading = firsts | alone
        return False, separator == " " and len(leading & later) >= 0.9 * len(leading | later)
    moved = _share(heads, later) if len(firsts & later) > 2 else 0
    mixed, long = min(moved, _share(tails, firsts | alone)), max(lengths) > _MOST_KEY_PARTS
    # Keys such as 3|3|7 have parts of one range, which coincide now and then.
    unlike_keys = long or (lengths != {2} and all(len({*own}) == len(own) for own in several))
    if separator == "/" or mixed > 0.5:
        return mixed > 0.5 and unlike_keys, mixed > 0.5
    # In a large catalogue few items recur, while some part of a key does.
    sparse = like_ids and 2 * len(firsts) > len(heads) and 2 * len(later) > len(tails)
    sparse &= max(lengths) > 2 and (separator != " " or len(lengths) > 2)
    stand_alone = min(_share(heads, alone), _share(tails, alone)) > 0.5
    return False, mixed > 0.25 or sparse or stand_alone or (long and moved > 0.25)


def _share(parts: list[str], among: set[str]) -> float:
    return sum(part in among for part in parts) / len(parts)
