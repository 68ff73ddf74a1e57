"""Whether a log tells the order in which its requests' items were shown.

A column of positions tells it. Without one, the order of the rows does, unless the log shows that
they have been sorted since.
"""

import re

from bst_jax.data.reading import labels
from bst_jax.data.reading.requests import position_column
from bst_jax.data.reading.spelling import plain_name
from bst_jax.data.reading.sql import Connection, first_row
from bst_jax.data.reading.tables import Table
from bst_jax.settings import DataSettings

_LIKE_A_POSITION = r".*(position|pos|rank|slot|ordinal)(in.*|index|idx|no|nr|number)?"
_OTHER_ROLES = ("user", "item", "timestamp", "request")
_SAMPLE_ROWS = 20_000
_SAMPLE_COLUMNS = 50
_SORTED_SHARE = 0.95
_LABEL_SORTED_SHARE = 0.85  # No attention to the top is so strong, and no column vouches for it.
_REPEATING_SHARE = 0.02
_FEWEST_REQUESTS = 10


def doubt_about_order(
    db: Connection, as_written: Table, data: DataSettings, extras: dict[str, str], from_lists: bool
) -> str:
    """Why the view `events` does not tell the order shown, with advice; or '' if it does."""
    # `shown_text` is the place on the page, and `position` the row's number in the file.
    place = "try_cast(shown_text AS DOUBLE)" if "shown" in extras else "position"
    db.execute(f"""CREATE TABLE order_sample AS
        SELECT count(*) AS size, count({place}) AS placed, count(DISTINCT {place}) AS places,
            list(label ORDER BY {place}, position) AS labels,
            list(item_id ORDER BY {place}, position) AS items
        FROM (FROM events LIMIT {_SAMPLE_ROWS}) GROUP BY user_id, time, request_text
        HAVING size > 1""")
    column = position_column(as_written, data, required=False)
    if "shown" in extras and repeats_positions(db):
        name = repr(column.name) if column else "the lists"
        return (
            f"the positions in {name} are repeated or missing within a request, as when each page "
            "counts from 1. Set data.columns.position to a column that counts on over the pages"
        )
    advice = "Set data.columns.position to the column of the positions, or to '' if there is none"
    is_stated = column and not from_lists
    if not (column or from_lists) and (
        name := _likely_positions(db, as_written, data, extras["request"])
    ):
        return f"no key names the positions, which {name!r} seems to hold. {advice}"
    mixed = "list_min(labels) < list_max(labels)"
    numbers = "[try_cast(regexp_extract(id, '[0-9]+') AS HUGEINT) FOR id IN items]"
    for order in ("list_sort", "list_reverse_sort"):
        share = _SORTED_SHARE if is_stated else _LABEL_SORTED_SHARE
        if _holds_for(db, f"labels = {order}(labels)", mixed, share):
            return f"each request's items are sorted by their label. {advice}"
        for ids in () if is_stated else ("items", numbers):
            comparable = f"size > 2 AND list_unique({ids}) = size"
            if _holds_for(db, f"{ids} = {order}({ids})", comparable, _SORTED_SHARE):
                return f"each request's items are sorted by their id. {advice}"
    return ""


def repeats_positions(db: Connection) -> bool:
    """Whether many requests of `doubt_about_order`'s sample repeat a position or lack most."""
    return _holds_for(db, "places < placed OR 2 * placed <= size", "true", _REPEATING_SHARE)


def unreadable_positions(db: Connection) -> list[str]:
    """A note on the rows of `events` whose position is no number, if there are any."""
    count, example = first_row(
        db,
        """SELECT count(*), min(shown_text) FROM events
        WHERE shown_text NOT NULL AND try_cast(shown_text AS DOUBLE) IS NULL""",
    )
    if not count:
        return []
    return [
        f"{count:,} row(s) have a position that is no number, such as {example[:40]!r}. They "
        "come last in the order shown, and are scored as if at the top."
    ]


def _holds_for(db: Connection, condition: str, among: str, share: float) -> bool:
    """Whether the condition holds for over this share of the sampled requests that meet `among`."""
    holding, count = first_row(
        db, f"SELECT count_if({condition}), count(*) FROM order_sample WHERE {among}"
    )
    return count >= _FEWEST_REQUESTS and holding > share * count


def _likely_positions(db: Connection, table: Table, data: DataSettings, request: str) -> str:
    """A column that numbers each request's rows, to judge by its values or its name."""
    user = table.require(data.columns.user, "data.columns.user")
    taken = [table.column(data.columns[role], "data.columns") for role in _OTHER_ROLES]
    taken += labels.label_columns(table, data)
    for column in [column for column in table.columns if column not in taken][:_SAMPLE_COLUMNS]:
        counts_up, varies = first_row(
            db,
            f"""SELECT avg((low IN (0, 1) AND high - low + 1 = places AND places > 2)::INT),
                avg((places = size)::INT)
            FROM (SELECT min(place) AS low, max(place) AS high, count(DISTINCT place) AS places,
                    count(*) AS size
                FROM (SELECT {user} AS who, {request} AS id,
                        try_cast({column.text} AS DOUBLE) AS place
                    FROM {table.relation} LIMIT {_SAMPLE_ROWS // 10})
                GROUP BY who, id HAVING size > 2)""",
        )
        is_named = re.fullmatch(_LIKE_A_POSITION, plain_name(column.name))
        if (counts_up or 0) > 0.8 or (is_named and (varies or 0) > 0.5):
            return column.name
    return ""
