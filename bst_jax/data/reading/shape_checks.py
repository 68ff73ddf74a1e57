"""This module refuses a log of impressions that would be misread under the given settings.

Two mistakes would go unnoticed. If the column of request ids is not named, a row sees the labels of
its own page, and the metrics are too good. If the clicks are not named, every shown item counts as
a positive. Both checks go by the columns' names and by the first rows.
"""

import re

from bst_jax.core.errors import UserError
from bst_jax.data.reading import labels
from bst_jax.data.reading.click_detection import IMPRESSION_WORDS, SHOW_WORDS
from bst_jax.data.reading.requests import request_sql
from bst_jax.data.reading.spelling import plain_name
from bst_jax.data.reading.sql import Connection, first_row
from bst_jax.data.reading.tables import Column, Table
from bst_jax.settings import ColumnNames, DataSettings

# These plain names, such as `searchid`, clearly suggest a request id.
_REQUEST_NAMES = (
    r"(?!research).*(search|srch|impression|query|req|request|serp|slate|ranking|auction)"
    r"(id|uuid|key|token|no|nr|number)|qid|request"
)
# A column with one of these names is a request id only if its values clearly show that.
_ID_NAMES = r".*(id|key|token)|search|query|impression|serp|slate|list|page(view)?|session"
_SAMPLE_ROWS = 20_000


def refuse_unnamed_requests(db: Connection, table: Table, data: DataSettings) -> None:
    """Refuses a log without `request_id` in which another column groups the rows of a list."""
    columns = data.columns
    is_default = columns.request == ColumnNames.request
    if not is_default or table.find(columns.request, "data.columns.request"):
        return
    used_names = {plain_name(name) for name in (columns.user, columns.item, columns.category)}
    for column in table.columns:
        name = plain_name(column.name)
        if name in used_names or column.name in table.incomplete_columns:
            continue
        if re.fullmatch(_REQUEST_NAMES, name):
            is_request = _groups_rows(db, table, data, column)
        elif re.fullmatch(_ID_NAMES, name):
            is_request = _identifies_lists(db, table, data, column)
        else:
            is_request = False
        if is_request:
            raise UserError(
                f"{table.label} has no column 'request_id', but {column.name!r} seems to group "
                f"the rows that were shown together. Set data.columns.request={column.name} to "
                "train and measure within these requests, or data.columns.request='' to ignore it."
            )


def _groups_rows(db: Connection, table: Table, data: DataSettings, column: Column) -> bool:
    """Says whether a user's rows share the column's values, rather than each having its own."""
    user = table.require(data.columns.user, "data.columns.user")
    rows, groups = first_row(
        db,
        f"""SELECT count(*), count(DISTINCT hash(user_id, id))
        FROM (SELECT {user} AS user_id, {column.text} AS id FROM {table.relation})
        WHERE id IS NOT NULL""",
    )
    return rows >= 1.5 * max(groups, 1)


def _identifies_lists(db: Connection, table: Table, data: DataSettings, column: Column) -> bool:
    """Says whether the column's values behave like request ids.

    Nearly every value must have one user, one time and several items. Some must have both labels.
    """
    label = labels.label_text_sql(table, data)
    time = table.find(data.columns.timestamp, "data.columns.timestamp")
    if not (label and time):
        return False
    user = table.require(data.columns.user, "data.columns.user")
    item = table.require(data.columns.item, "data.columns.item")
    (are_lists,) = first_row(
        db,
        f"""WITH
        sampled_rows AS (
            SELECT {column.text} AS id, {user} AS user_id, {item} AS item_id, {time} AS time_text,
                coalesce({label}, '') AS label_text
            FROM {table.relation} LIMIT {_SAMPLE_ROWS}),
        by_id AS (
            SELECT
                count(DISTINCT (user_id, time_text)) = 1 AND count(DISTINCT item_id) > 1 AS is_list,
                count(DISTINCT label_text) > 1 AS has_both_labels
            FROM sampled_rows
            WHERE id IS NOT NULL
            GROUP BY id)
        SELECT count(*) >= 20 AND bool_or(has_both_labels) AND avg(is_list::INT) > 0.8
        FROM by_id""",
    )
    return bool(are_lists)


def refuse_unlabelled_impressions(
    db: Connection, table: Table, data: DataSettings, position: Column | None
) -> None:
    """Refuses a log without labels that has requests, positions, or rows called impressions.

    `position` is the log's column of display positions, if its files have one.
    """
    action = _column_with_impressions(db, table, data)
    request = request_sql(table, data)
    request_row = f"SELECT 1 FROM {table.relation} WHERE {request} IS NOT NULL LIMIT 1"
    if data.columns.shown_items:
        evidence = f"lists of shown items, in {data.columns.shown_items!r}"
    elif request and first_row(db, request_row):
        evidence = f"requests, in the column {data.columns.request!r}"
    elif action:
        evidence = f"rows that are called impressions, in the column {action.name!r}"
    elif position and _positions_form_lists(db, table, data, position):
        evidence = f"lists of rows with their positions, in the column {position.name!r}"
    else:
        return

    unused = ", ".join(repr(column.name[:40]) for column in labels.unused_columns(table, data)[:20])
    unused_note = f"The unused columns are {unused}. " if unused else ""
    raise UserError(
        f"{table.label} has {evidence}, but no labels, so every shown item would count as a "
        "positive. Say where the clicks are:\n"
        "  in a column of labels, or of lists of clicked items: data.columns.label=COLUMN\n"
        "  in a column of grades: data.columns.label=COLUMN and data.label.threshold=1\n"
        f"  in rows of their own: data.columns.label={action.name if action else 'COLUMN'} and "
        "data.label.positive_values=click\n"
        "  in a second file: data.clicks_path=FILE\n"
        f"{unused_note}"
        "If every row is a positive, as in a log of purchases, set data.columns.label=''."
    )


def _column_with_impressions(db: Connection, table: Table, data: DataSettings) -> Column | None:
    """Returns a column of actions in which some of the first rows are called impressions."""
    for column in labels.action_columns(table, data):
        sample = f"SELECT {column.text} AS word FROM {table.relation} LIMIT {_SAMPLE_ROWS}"
        rows = db.execute(f"SELECT DISTINCT word FROM ({sample}) WHERE word IS NOT NULL").fetchall()
        words = [word for (word,) in rows]
        has_clicks = any("click" in word.lower() for word in words)
        pattern = f"{IMPRESSION_WORDS}|{SHOW_WORDS}" if has_clicks else IMPRESSION_WORDS
        if any(re.fullmatch(pattern, word) for word in words):
            return column
    return None


def _positions_form_lists(
    db: Connection, table: Table, data: DataSettings, position: Column
) -> bool:
    """Says whether most of the first rows share a user and a time with rows at other positions."""
    user = table.require(data.columns.user, "data.columns.user")
    time = table.find(data.columns.timestamp, "data.columns.timestamp") or "NULL"
    (form_lists,) = first_row(
        db,
        f"""WITH
        sampled_rows AS (
            SELECT {user} AS user_id, {time} AS time_text, {position.text} AS shown_text
            FROM {table.relation} LIMIT {_SAMPLE_ROWS}),
        by_user_and_time AS (
            SELECT count(*) AS size, count(DISTINCT shown_text) AS distinct_positions
            FROM sampled_rows
            GROUP BY user_id, time_text)
        SELECT sum(size) FILTER (distinct_positions = size AND size > 2) > sum(size) / 2
        FROM by_user_and_time""",
    )
    return bool(form_lists)
