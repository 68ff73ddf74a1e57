"""This module decides whether a log tells the order in which each request's items were shown.

A run compares its model with that order, so a wrong one would make a misleading baseline. A column
of positions tells it. Without one, the order of the rows does, unless the log shows that they have
been sorted since. The checks read the view `events`.
"""

import re

from bst_jax.data.reading import labels
from bst_jax.data.reading.requests import position_column
from bst_jax.data.reading.spelling import plain_name
from bst_jax.data.reading.sql import Connection, first_row
from bst_jax.data.reading.tables import Table
from bst_jax.settings import DataSettings

_POSITION_LIKE_NAME = r".*(position|pos|rank|slot|ordinal)(in.*|index|idx|no|nr|number)?"
_ADVICE = "Set data.columns.position to the column of the positions, or to '' if there is none"
_SAMPLE_ROWS = 20_000
_CANDIDATE_ROWS = 2000
_MAX_CANDIDATES = 50
_MIN_REQUESTS = 10

# A doubt arises if over this share of the sampled requests are sorted.
_SORTED_SHARE = 0.95
# Without a column of positions, this smaller share of requests that are sorted by label is enough.
# Position bias alone would not put the clicks first so often.
_LABEL_SORTED_SHARE = 0.85
# A doubt also arises if over this share of them repeat or lack positions.
_REPEATING_SHARE = 0.02


def doubt_about_order(
    db: Connection, file_table: Table, data: DataSettings, extras: dict[str, str], from_lists: bool
) -> str:
    """Returns why the log does not tell the order shown, with advice, or '' if it does.

    Args:
        db: The database with the view `events`.
        file_table: The events as they were opened, before any list was split.
        data: The settings.
        extras: SQL for the log's optional columns, which include `request`.
        from_lists: Whether the requests came as lists in a cell, which give the order themselves.
    """
    _sample_requests(db, has_positions="shown" in extras)
    column = position_column(file_table, data, required=False)
    if "shown" in extras and repeats_positions(db):
        name = repr(column.name) if column else "the lists"
        return (
            f"the positions in {name} are repeated or missing within a request, as when each page "
            "counts from 1. Set data.columns.position to a column that counts on over the pages"
        )
    if not (column or from_lists):
        name = _likely_position_column(db, file_table, data, extras["request"])
        if name:
            return f"no key names the positions, which {name!r} seems to hold. {_ADVICE}"

    has_position_column = bool(column) and not from_lists
    label_share = _SORTED_SHARE if has_position_column else _LABEL_SORTED_SHARE
    has_both_labels = "list_min(labels) < list_max(labels)"
    id_numbers = "[try_cast(regexp_extract(id, '[0-9]+') AS HUGEINT) FOR id IN items]"
    for sort in ("list_sort", "list_reverse_sort"):
        if _holds_for_share(db, f"labels = {sort}(labels)", has_both_labels, label_share):
            return f"each request's items are sorted by their label. {_ADVICE}"
        if has_position_column:
            continue
        for ids in ("items", id_numbers):  # Ids may be sorted as text, or as numbers.
            are_comparable = f"size > 2 AND list_unique({ids}) = size"
            if _holds_for_share(db, f"{ids} = {sort}({ids})", are_comparable, _SORTED_SHARE):
                return f"each request's items are sorted by their id. {_ADVICE}"
    return ""


def repeats_positions(db: Connection) -> bool:
    """Says whether many requests repeat a position, or lack one for at least half of their rows.

    It reads the sample that `doubt_about_order` has left.
    """
    is_faulty = "distinct_positions < known_positions OR 2 * known_positions <= size"
    return _holds_for_share(db, is_faulty, "true", _REPEATING_SHARE)


def notes_on_unreadable_positions(db: Connection) -> list[str]:
    """Returns a note on the rows whose display position is not a number, if there are any."""
    count, example = first_row(
        db,
        """SELECT count(*), min(shown_text) FROM events
        WHERE shown_text IS NOT NULL AND try_cast(shown_text AS DOUBLE) IS NULL""",
    )
    if not count:
        return []
    return [
        f"{count:,} row(s) have a position that is not a number, such as {example[:40]!r}. They "
        "come last in the order shown, and are scored as if at the top."
    ]


def _sample_requests(db: Connection, has_positions: bool) -> None:
    """Makes the table `order_sample`, with a row for each of the first requests of several rows.

    It has the request's `size`, its numbers of `known_positions` and `distinct_positions`, and the
    lists of its `labels` and `items` in the order shown.
    """
    file_order = "row_index"
    shown_order = "try_cast(shown_text AS DOUBLE)" if has_positions else file_order
    db.execute(f"""
        CREATE TABLE order_sample AS
        SELECT
            count(*) AS size,
            count({shown_order}) AS known_positions,
            count(DISTINCT {shown_order}) AS distinct_positions,
            list(label ORDER BY {shown_order}, {file_order}) AS labels,
            list(item_id ORDER BY {shown_order}, {file_order}) AS items
        FROM (FROM events LIMIT {_SAMPLE_ROWS})
        GROUP BY user_id, time, request_text
        HAVING size > 1""")


def _holds_for_share(db: Connection, condition: str, among: str, share: float) -> bool:
    """Says whether `condition` holds for over `share` of the sampled requests that meet `among`."""
    holding, requests = first_row(
        db, f"SELECT count_if({condition}), count(*) FROM order_sample WHERE {among}"
    )
    return requests >= _MIN_REQUESTS and holding > share * requests


def _likely_position_column(db: Connection, table: Table, data: DataSettings, request: str) -> str:
    """Returns the name of a column that seems to number each request's rows, or else ''.

    Either its values count up from 0 or 1 within over 80% of the requests, or it is named like a
    position and its values differ within most requests. `request` is SQL for the request id.
    """
    user = table.require(data.columns.user, "data.columns.user")
    roles = ("user", "item", "timestamp", "request")
    used = [table.column(data.columns[role], "data.columns") for role in roles]
    used += labels.label_columns(table, data)
    candidates = [column for column in table.columns if column not in used][:_MAX_CANDIDATES]
    if not candidates:
        return ""

    # One reading of the file serves all the candidates.
    numbers = ", ".join(
        f"try_cast({column.text} AS DOUBLE) AS number_{index}"
        for index, column in enumerate(candidates)
    )
    db.execute(f"""
        CREATE TABLE position_candidates AS
        SELECT {user} AS user_id, {request} AS request_id, {numbers}
        FROM {table.relation} LIMIT {_CANDIDATE_ROWS}""")
    for index, column in enumerate(candidates):
        counting_share, varying_share = first_row(
            db,
            f"""WITH by_request AS (
                SELECT
                    min(number_{index}) AS lowest,
                    max(number_{index}) AS highest,
                    count(DISTINCT number_{index}) AS distinct_numbers,
                    count(*) AS size
                FROM position_candidates
                GROUP BY user_id, request_id
                HAVING size > 2)
            SELECT
                coalesce(avg((lowest IN (0, 1) AND highest - lowest + 1 = distinct_numbers
                    AND distinct_numbers > 2)::INT), 0),
                coalesce(avg((distinct_numbers = size)::INT), 0)
            FROM by_request""",
        )
        has_position_name = re.fullmatch(_POSITION_LIKE_NAME, plain_name(column.name))
        if counting_share > 0.8 or (has_position_name and varying_share > 0.5):
            return column.name
    return ""
