"""Item cells that hold lists, such as a basket, or a page of impressions with their labels."""

import re
from dataclasses import replace

from bst_jax.data.reading.spelling import LIST_JOINER, plain_name
from bst_jax.data.reading.sql import Connection
from bst_jax.data.reading.tables import Column, Table
from bst_jax.errors import UserError
from bst_jax.settings import DataSettings

_SAMPLE_ROWS, _SAMPLE_BYTES = 20_000, 5000
_SEPARATORS = ",;|^\t\n "
_MARK = "[-:]([01])$"  # as in N12-1
_FEW = 5


def find_lists(db: Connection, events: Table, data: DataSettings) -> tuple[str, bool]:
    """What separates a cell's items, or '' if it is one id; and whether each ends in its label."""
    name = data.columns.item
    if plain_name(name) in (plain_name(str(value)) for value in data.literal_values):
        return "", False
    rows = db.execute(f"""SELECT DISTINCT x FROM (SELECT {events.require(name, "data.columns.item")}
        AS x FROM {events.relation} LIMIT {_SAMPLE_ROWS}) WHERE strlen(x) < {_SAMPLE_BYTES}""")
    cells = sorted(cell for (cell,) in rows.fetchall())
    unlabelled = data.columns.all_labels == ("label",) and not events.find("label", "label")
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
        if (marked := _are_marked(lists)) or _are_lists(lists, separator, events.label, name):
            return separator, unlabelled and marked
    return "", False


def _are_marked(lists: list[list[str]]) -> bool:
    marks = {(found := re.search(_MARK, x)) and found[1] for own in lists for x in own}
    return marks == {"0", "1"}


def _are_lists(lists: list[list[str]], separator: str, label: str, column: str) -> bool:
    """An item can stand anywhere in a list, but each part of a name or a key has its own place."""
    firsts = {own[0] for own in lists if own}
    later = {x for own in lists for x in own[1:]}
    shared, lengths = len(firsts & later), {len(own) for own in lists}
    like_ids = all(re.fullmatch(r"\S*\d\S*", x) for x in firsts | later)
    if all(re.fullmatch(r"\d{3}", x) for x in later) and (
        any(x[0] == "0" for x in later) or all(len(own[0]) < 3 for own in lists if own[1:])
    ):
        return False  # 12,345
    # In a large catalogue few items recur, but neither do the first parts, as those of keys would.
    sparse = like_ids and max(lengths) > 2 and 2 * len(firsts) > len(lists)
    if separator == " " and not like_ids:  # The words of names change places too.
        found, doubtful = False, shared >= 0.9 * len(firsts | later)
    elif len(lengths) == 1:
        recur = shared >= 0.25 * max(len(firsts), len(later))
        found = recur and lengths != {2} and all(len({*own}) == len(own) for own in lists)
        doubtful = recur or (sparse and separator != " ")
    else:
        share = shared / min(len(firsts), len(later)) if shared >= _FEW else 0
        found = share > 0.5 or (sparse and len(lengths) > 2 and separator != " ")
        doubtful = share > 0.2 and 2 * sum(len(own) > 1 for own in lists) > len(lists)
    if doubtful and not found:
        example = next(separator.join(own) for own in lists if own[1:])[:60]
        raise UserError(
            f"{label}, column {column!r}, has cells such as {example!r}, which may hold lists of "
            "items, or ids of several parts. Write lists in brackets, as in [a, b], or one item a "
            f"row. If each cell is one id, list {column} in data.literal_values."
        )
    return found


def one_item_a_row(events: Table, data: DataSettings, separator: str, marked: bool) -> Table:
    """The marks become the label column, unless the table has one."""
    name = data.columns.item
    cell = events.column(name, "data.columns.item")
    if not cell:
        return events
    items = replace(events.spelling.of_column(name), separator=separator).list_sql("cell")
    relation = f"""(SELECT *, unnest(coalesce(string_split({items}, chr(31)), [NULL])) AS listed
        FROM (SELECT *, {cell.text} AS cell FROM {events.relation}))"""
    own = [Column(cell.name, "listed")]
    if marked and not events.find("label", "data.columns.label"):
        own = [
            Column(cell.name, f"regexp_replace(listed, '{_MARK}', '')"),
            Column("label", f"nullif(regexp_extract(listed, '{_MARK}', 1), '')"),
        ]
    others = (column for column in events.columns if column != cell)
    return replace(events, relation=relation, columns=(*others, *own))
