"""Refusing a log of impressions whose keys would have it read as something else."""

import re

from bst_jax.core.errors import UserError
from bst_jax.data.reading import labels
from bst_jax.data.reading.click_rows import IMPRESSION_WORDS, SHOW_WORDS
from bst_jax.data.reading.requests import request_sql
from bst_jax.data.reading.spelling import plain_name
from bst_jax.data.reading.sql import Connection, first_row
from bst_jax.data.reading.tables import Column, Table
from bst_jax.settings import ColumnNames, DataSettings

_REQUEST_NAMES = (
    r"(?!research).*(search|srch|impression|query|req|request|serp|slate|ranking|auction)"
    r"(id|uuid|key|token|no|nr|number)|qid|request"
)
# A column with such a name is a request's only if its values show that too.
_ID_NAMES = r".*(id|key|token)|search|query|impression|serp|slate|list|page(view)?|session"
_SAMPLE_ROWS = 20_000


def refuse_unnamed_requests(db: Connection, table: Table, data: DataSettings) -> None:
    """Refuses a log without `request_id` in which another column groups the rows of a list."""
    columns = data.columns
    if columns.request != ColumnNames.request or table.find(
        columns.request, "data.columns.request"
    ):
        return
    taken = {plain_name(name) for name in (columns.user, columns.item, columns.category)}
    for column in table.columns:
        name = plain_name(column.name)
        if name in taken or column.name in table.gaps:
            continue
        if re.fullmatch(_REQUEST_NAMES, name):
            is_request = _groups_rows(db, table, data, column)
        else:
            is_request = bool(re.fullmatch(_ID_NAMES, name)) and _marks_lists(
                db, table, data, column
            )
        if is_request:
            raise UserError(
                f"{table.label} has no column 'request_id', but {column.name!r} seems to group "
                f"the rows that were shown together. Set data.columns.request={column.name} to "
                "train and measure within these requests, or data.columns.request='' to ignore it."
            )


def _groups_rows(db: Connection, table: Table, data: DataSettings, column: Column) -> bool:
    """Whether a user's rows share its values. An `impression_id` may also be each row's own."""
    user = table.require(data.columns.user, "data.columns.user")
    rows, groups = first_row(
        db,
        f"""SELECT count(*), count(DISTINCT hash(who, id))
        FROM (SELECT {user} AS who, {column.text} AS id FROM {table.relation}) WHERE id NOT NULL""",
    )
    return rows >= 1.5 * max(groups, 1)


def _marks_lists(db: Connection, table: Table, data: DataSettings, column: Column) -> bool:
    """Whether nearly each of its values has one user and time, and several items with labels."""
    label = labels.label_column(table, data)
    time = table.find(data.columns.timestamp, "data.columns.timestamp")
    if not (label and time):
        return False
    user = table.require(data.columns.user, "data.columns.user")
    item = table.require(data.columns.item, "data.columns.item")
    rows = f"""SELECT {column.text} AS id, {user} AS who, {item} AS item, {time} AS moment,
        coalesce({label}, '') AS outcome FROM {table.relation} LIMIT {_SAMPLE_ROWS}"""
    (found,) = first_row(
        db,
        f"""SELECT count(*) >= 20 AND bool_or(mixed)
            AND avg((instants = 1 AND items > 1)::INT) > 0.8
        FROM (SELECT count(DISTINCT item) AS items, count(DISTINCT (who, moment)) AS instants,
                count(DISTINCT outcome) > 1 AS mixed
            FROM ({rows}) WHERE id NOT NULL GROUP BY id)""",
    )
    return bool(found)


def refuse_unlabelled_impressions(
    db: Connection, table: Table, data: DataSettings, position: Column | None
) -> None:
    """Refuses a log without labels that has requests, positions, or rows called impressions."""
    action = _column_of_impressions(db, table, data)
    name = data.columns.request
    request = request_sql(table, data)
    if data.columns.shown_items:
        found = f"lists of shown items, in {data.columns.shown_items!r}"
    elif request and first_row(
        db, f"SELECT 1 FROM {table.relation} WHERE {request} NOT NULL LIMIT 1"
    ):
        found = f"requests, in the column {name!r}"
    elif action:
        found = f"rows that are called impressions, in the column {action.name!r}"
    elif position and _numbers_lists(db, table, data, position):
        found = f"lists of rows with their positions, in the column {position.name!r}"
    else:
        return
    unused = ", ".join(repr(column.name[:40]) for column in labels.unused_columns(table, data)[:20])
    raise UserError(
        f"{table.label} has {found}, but no labels, so every shown item would count as a positive. "
        "Say where the clicks are:\n"
        "  in a column of labels, or of lists of clicked items: data.columns.label=COLUMN\n"
        "  in a column of grades: data.columns.label=COLUMN and data.label.threshold=1\n"
        f"  in rows of their own: data.columns.label={action.name if action else 'COLUMN'} and "
        "data.label.positive_values=click\n"
        "  in a second file: data.clicks_path=FILE\n"
        + (f"The unused columns are {unused}. " if unused else "")
        + "If every row is a positive, as in a log of purchases, set data.columns.label=''."
    )


def _column_of_impressions(db: Connection, table: Table, data: DataSettings) -> Column | None:
    """A column of actions in which some of the first rows are called impressions."""
    for column in labels.action_columns(table, data):
        rows = f"SELECT {column.text} AS word FROM {table.relation} LIMIT {_SAMPLE_ROWS}"
        found = db.execute(f"SELECT DISTINCT word FROM ({rows}) WHERE word NOT NULL").fetchall()
        words = [word for (word,) in found]
        has_clicks = any("click" in word.lower() for word in words)
        pattern = f"{IMPRESSION_WORDS}|{SHOW_WORDS}" if has_clicks else IMPRESSION_WORDS
        if any(re.fullmatch(pattern, word) for word in words):
            return column
    return None


def _numbers_lists(db: Connection, table: Table, data: DataSettings, position: Column) -> bool:
    """Whether most of the first rows share a user and a time with others, at other positions."""
    user = table.require(data.columns.user, "data.columns.user")
    time = table.find(data.columns.timestamp, "data.columns.timestamp") or "NULL"
    rows = f"""SELECT {user} AS who, {time} AS moment, {position.text} AS place
        FROM {table.relation} LIMIT {_SAMPLE_ROWS}"""
    (found,) = first_row(
        db,
        f"""SELECT sum(size) FILTER (places = size AND size > 2) > sum(size) / 2
        FROM (SELECT count(*) AS size, count(DISTINCT place) AS places FROM ({rows})
            GROUP BY who, moment)""",
    )
    return bool(found)
