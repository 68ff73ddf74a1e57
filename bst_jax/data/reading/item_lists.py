"""This module tells whether a log's item cells hold lists, such as a basket or a page of results.

That is not always plain. `12|7|30` may be three items, or one id of three parts, such as a shop, a
product and a size. The main evidence is that an item can stand anywhere in a list, while each part
of an id keeps to its own index. A log that stays unclear is refused, with both ways to settle it.
`list_rows` splits the lists that are found here.
"""

import re
from collections.abc import Callable
from typing import NamedTuple

from bst_jax.core.errors import UserError
from bst_jax.data.reading.spelling import LIST_JOINER, is_literal
from bst_jax.data.reading.sql import Connection
from bst_jax.data.reading.tables import Table
from bst_jax.settings import DataSettings

# A listed item may end in its label, as in `N12-1`. The group is that label.
LABEL_SUFFIX = "[-:]([01])$"
_SEPARATORS = ",;|^\t\n /"
_QUANTITY = r"(?:[:*=×] ?| x ?)[\d.]+$| ?\(\d\d?\)$|^\d+ ?[x×] "  # as in 12:2, 12 (2) and 2 x 12
_RECORD_START = r"""\[?\s*\{\s*["'].*:"""  # as in [{"id": 12, "quantity": 2}]
_SAMPLE_ROWS = 20_000
_MAX_SAMPLED_BYTES = 5000  # A longer cell is left out of the sample.
_MIN_EXAMPLES = 5  # It takes this many lists, or items with quantities, to conclude anything.
_MAX_ID_PARTS = 4

# These say what a cell may hold, in the error for an unclear column.
_ITEMS_WITH_DETAILS = "lists of items with their quantities or other details"
_LISTS_OR_IDS = "lists of items, or ids of several parts"


class ListFormat(NamedTuple):
    """A `ListFormat` says how a log's item cells are written.

    Attributes:
        separator: What stands between a cell's items, or '' if each cell is one id. It is
            LIST_JOINER for typed lists and for lists in brackets.
        marked_items: Whether each item ends in its label.
    """

    separator: str = ""
    marked_items: bool = False


class _Verdict(NamedTuple):
    """A `_Verdict` says whether cells are surely lists, and whether there is any sign of that."""

    surely: bool
    possibly: bool


def find_list_format(
    db: Connection, events: Table, data: DataSettings, fits_labels: Callable[[str], bool]
) -> ListFormat:
    """Infers from the first rows whether the item cells are lists, and how those are written.

    Args:
        db: The database.
        events: The table.
        data: The settings. If `data.columns.shown_items` is set, the cells have to be lists.
        fits_labels: Given a separator, it says whether the label column has a label for each of
            the items that this would give.
    """
    name = data.columns.shown_items or data.columns.item
    if is_literal(name, data) and not data.columns.shown_items:
        return ListFormat()
    cells = _sample_cells(db, events, data)
    # A suffix such as `-1` is read as a label only if the log has no other.
    lacks_label = data.columns.all_labels == ("label",) and not events.find("label", "label")

    records = [cell for cell in cells if re.match(_RECORD_START, cell)]
    if len(records) > len(cells) / 2:
        raise _unclear_cells_error(events, name, records[0], _ITEMS_WITH_DETAILS)
    if _are_explicit_lists(cells):
        lists = [re.findall(r"""[^][{}'",\s]+""", cell) for cell in cells]
        return ListFormat(LIST_JOINER, lacks_label and _have_label_suffixes(lists))

    # `(1, 2)` may be a list or an id, so it is judged like `1, 2`.
    cells = [cell[1:-1] if re.fullmatch(r"\([^()]*,[^()]*\)", cell) else cell for cell in cells]
    for separator in dict.fromkeys((data.features.list_separator, *_SEPARATORS)):
        lists = [_split_cell(cell, separator) for cell in cells]
        long_lists = [parts for parts in lists if len(parts) > 1]
        if len(long_lists) < _MIN_EXAMPLES:
            continue
        if _have_label_suffixes(lists):
            return ListFormat(separator, lacks_label)
        verdict = _are_lists(lists, separator)
        example = separator.join(long_lists[0])
        if (verdict.surely or verdict.possibly) and _have_quantities(lists):
            raise _unclear_cells_error(events, name, example, _ITEMS_WITH_DETAILS)
        is_stated = data.columns.shown_items and separator == data.features.list_separator
        if verdict.surely or is_stated or fits_labels(separator):
            return ListFormat(separator)
        if verdict.possibly:
            raise _unclear_cells_error(events, name, example, _LISTS_OR_IDS)

    if not data.columns.shown_items:
        return ListFormat()
    _require_stated_separator(events, data, cells)
    return ListFormat(data.features.list_separator)


def _sample_cells(db: Connection, events: Table, data: DataSettings) -> list[str]:
    """Returns the distinct item cells of the first rows, sorted."""
    item = events.require(data.columns.item, "data.columns.item")
    rows = db.execute(f"""
        SELECT DISTINCT cell
        FROM (SELECT {item} AS cell FROM {events.relation} LIMIT {_SAMPLE_ROWS})
        WHERE strlen(cell) < {_MAX_SAMPLED_BYTES}""").fetchall()
    return sorted(cell for (cell,) in rows)


def _split_cell(cell: str, separator: str) -> list[str]:
    """Returns a cell's parts, trimmed and without the empty ones."""
    return [part.strip() for part in cell.split(separator) if part.strip()]


def _are_explicit_lists(cells: list[str]) -> bool:
    """Says whether the cells come from a typed list column, or are mostly lists in brackets."""
    if any(LIST_JOINER in cell for cell in cells):
        return True
    # A cell with `":` is a JSON object.
    bracketed = [cell for cell in cells if cell[0] + cell[-1] in ("[]", "{}") and '":' not in cell]
    has_several_items = any("," in cell or " " in cell for cell in bracketed)
    return len(bracketed) > len(cells) / 2 and has_several_items


def _have_label_suffixes(lists: list[list[str]]) -> bool:
    """Says whether every part ends in a label, and both labels occur."""
    labels = set()
    for parts in lists:
        for part in parts:
            suffix = re.search(LABEL_SUFFIX, part)
            if not suffix:
                return False
            labels.add(suffix[1])
    return labels == {"0", "1"}


def _have_quantities(lists: list[list[str]]) -> bool:
    """Says whether most parts are an item with a quantity, as in `12:2`.

    Ids such as `sku:12` look alike, but few distinct texts are left once their numbers are removed.
    """
    stripped = [re.subn(_QUANTITY, "", part) for parts in lists for part in parts]
    quantities = sum(removed for _, removed in stripped)
    return quantities > len(stripped) / 2 and len(set(stripped)) >= _MIN_EXAMPLES


def _are_lists(lists: list[list[str]], separator: str) -> _Verdict:
    """Judges whether cells that were split at `separator` are lists, rather than ids or names.

    In lists, a value that comes first in one cell comes later in others. In ids of several parts,
    it does not.
    """
    long_lists = [parts for parts in lists if len(parts) > 1]
    first_parts = [parts[0] for parts in long_lists]
    later_parts = [part for parts in long_lists for part in parts[1:]]
    first_values = set(first_parts)
    later_values = set(later_parts)
    lone_values = {parts[0] for parts in lists if len(parts) == 1}
    leading_values = first_values | lone_values
    lengths = {len(parts) for parts in lists}

    if _are_grouped_digits(long_lists, first_values, later_values):
        return _Verdict(surely=False, possibly=False)
    look_like_ids = all(re.fullmatch(r"\S*\d\S*", value) for value in first_values | later_values)
    if separator in " /" and not look_like_ids:
        # The words of names and paths can stand anywhere too. So a space is suspected only if
        # nearly every word occurs both first and later.
        shared = len(leading_values & later_values)
        all_move = shared >= 0.9 * len(leading_values | later_values)
        return _Verdict(surely=False, possibly=separator == " " and all_move)

    # These shares say how often a first part also occurs later, and a later part also occurs first.
    first_also_later = 0.0
    if len(first_values & later_values) > 2:
        first_also_later = _share_among(first_parts, later_values)
    mixing = min(first_also_later, _share_among(later_parts, leading_values))
    too_long_for_ids = max(lengths) > _MAX_ID_PARTS
    if mixing > 0.5:
        # Ids such as 3|3|7 mix too, if their parts share a range. But such an id can repeat a part,
        # which a list of items seldom does.
        never_repeat = all(len(set(parts)) == len(parts) for parts in long_lists)
        return _Verdict(surely=too_long_for_ids or (lengths != {2} and never_repeat), possibly=True)
    if separator == "/":
        return _Verdict(surely=False, possibly=False)

    # In a large catalogue few items recur at all, while in ids some part does.
    rarely_recur = (
        look_like_ids
        and len(first_values) > len(first_parts) / 2
        and len(later_values) > len(later_parts) / 2
        and max(lengths) > 2
        and (separator != " " or len(lengths) > 2)
    )
    also_stand_alone = (
        _share_among(first_parts, lone_values) > 0.5
        and _share_among(later_parts, lone_values) > 0.5
    )
    partly_mix = mixing > 0.25 or (too_long_for_ids and first_also_later > 0.25)
    return _Verdict(surely=False, possibly=partly_mix or rarely_recur or also_stand_alone)


def _are_grouped_digits(
    long_lists: list[list[str]], first_values: set[str], later_values: set[str]
) -> bool:
    """Says whether the cells are numbers with a mark between thousands, such as `12,345`."""
    if not all(re.fullmatch(r"[1-9]\d{0,2}( \d{3})+", " ".join(parts)) for parts in long_lists):
        return False
    # Lists of three-digit ids have that shape too, but no leading zeros and no short first parts.
    has_leading_zeros = any(value[0] == "0" for value in later_values)
    return has_leading_zeros or all(len(value) < 3 for value in first_values)


def _share_among(parts: list[str], values: set[str]) -> float:
    """Returns the share of the parts that are among these values."""
    return sum(part in values for part in parts) / len(parts)


def _require_stated_separator(events: Table, data: DataSettings, cells: list[str]) -> None:
    """Refuses a column of shown items in which no cell has the configured separator."""
    separator = data.features.list_separator
    if cells and not any(separator in cell for cell in cells):
        raise UserError(
            f"{events.label}, column {data.columns.shown_items!r}, has cells such as "
            f"{cells[0][:60]!r}, which are not lists with {separator!r} between their items. Set "
            "data.features.list_separator, or name the column in data.columns.item instead."
        )


def _unclear_cells_error(events: Table, column: str, example: str, meaning: str) -> UserError:
    """Returns the error for cells that may hold `meaning`, with the ways to settle it."""
    shown_advice = ""
    if meaning == _LISTS_OR_IDS:
        shown_advice = (
            f" If they are the items that a request showed, set data.columns.shown_items={column} "
            "and data.features.list_separator."
        )
    return UserError(
        f"{events.label}, column {column!r}, has cells such as {example[:60]!r}, which may hold "
        f"{meaning}. Write lists of ids alone in brackets, as in [a, b], or one item a row."
        f"{shown_advice} If each cell is one id, list {column} in data.literal_values."
    )
