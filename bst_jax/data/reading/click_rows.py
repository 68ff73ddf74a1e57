"""This module labels impressions with the clicks that are logged as rows of their own.

Many logs have a row for each shown item, and a later row, or a row in a second file, for each
click. `match_clicks` finds the impression that each click was made on. That impression gets the
label 1, and the click's row is deleted. `click_detection` decides whether a log is of this kind.

These functions work on the table `raw_events`. Its column `is_impression` is false for a click, and
for any other action that is logged among the impressions. Rows that label nothing can serve as
*behaviour*: events that only enter users' histories.
"""

from collections.abc import Sequence
from typing import NamedTuple

from bst_jax.core.errors import UserError
from bst_jax.data.reading import labels
from bst_jax.data.reading.sql import Connection, first_row
from bst_jax.data.reading.tables import Table
from bst_jax.settings import DataSettings, LabelRule

# Once `match_clicks` has run, this yields each matched impression, with the time and the action of
# its first click.
FIRST_CLICKS = """
    SELECT impression, min(time) AS time, first(action ORDER BY time, row_index) AS action
    FROM matches JOIN clicks ON matches.click = clicks.row_index
    GROUP BY impression"""
# A row's `part` is the index of its file. The rows of data.clicks_path get this one.
CLICKS_FILE_PART = -1


class ClickCounts(NamedTuple):
    """`ClickCounts` say what became of the rows that are not impressions.

    Attributes:
        matched: The clicks that label an impression.
        unmatched: The clicks for which there is no impression.
        other_actions: The rows that are not clicks either, such as views.
    """

    matched: int
    unmatched: int
    other_actions: int

    @property
    def behaviour(self) -> int:
        """Returns the number of rows that label nothing, and so can serve as behaviour."""
        return self.unmatched + self.other_actions


def is_impression_sql(table: Table, data: DataSettings) -> str:
    """Returns SQL for whether `data.label.impression_values` calls a row an impression.

    If that key is not set, every row starts as an impression.
    """
    label = labels.label_text_sql(table, data)
    if not (label and data.label.impression_values):
        return "true"
    rule = LabelRule(positive_values=data.label.impression_values)
    return f"({labels.label_sql(label, rule)} = 1)"


def fill_in_users(db: Connection) -> None:
    """Gives a click without a user the user of the impressions with its request and item.

    If those impressions have several users, the click stays without one.
    """
    db.execute("""
        UPDATE raw_events SET user_id = shown.user_id
        FROM (
            SELECT request_text, item_id, min(user_id) AS user_id
            FROM raw_events
            SEMI JOIN (FROM raw_events WHERE user_id IS NULL AND label = 1)
                USING (request_text, item_id)
            WHERE label = 0
            GROUP BY request_text, item_id
            HAVING count(DISTINCT user_id) = 1
        ) AS shown
        WHERE raw_events.user_id IS NULL AND label = 1
            AND raw_events.request_text = shown.request_text
            AND raw_events.item_id = shown.item_id""")


def mark_click_rows(db: Connection, has_behaviour: bool) -> None:
    """Clears `is_impression` in the positive rows, which are clicks, and in behaviour rows."""
    is_example = "NOT behaviour_text" if has_behaviour else "true"
    db.execute(
        f"UPDATE raw_events SET is_impression = is_impression AND label = 0 AND {is_example}"
    )


def label_impressions(
    db: Connection, data: DataSettings, is_valid: str, extras: Sequence[str], has_action: bool
) -> ClickCounts:
    """Gives each clicked impression the label 1, a `click_time`, and its first click's action.

    The clicks that matched are deleted.

    Args:
        db: The database with `raw_events`.
        data: The settings.
        is_valid: SQL for whether a row is not dropped.
        extras: The optional columns that the rows have.
        has_action: Whether the rows have the column `action`.
    """
    action = "action" if has_action else "NULL::VARCHAR"
    columns = matching_columns_sql(extras)
    # A file of clicks has been checked already, and its rows may lack the user and the time.
    db.execute(f"""
        CREATE TABLE clicks AS
        SELECT {columns}, {action} AS action
        FROM raw_events
        WHERE (part = {CLICKS_FILE_PART} OR {is_valid}) AND NOT is_impression AND label = 1""")
    match_clicks(db, f"SELECT {columns} FROM raw_events WHERE {is_valid} AND is_impression", data)

    assignments = ["label = 1", "click_time = first_click.time"]
    if has_action:
        assignments.append("action = coalesce(first_click.action, raw_events.action)")
    db.execute(f"""
        UPDATE raw_events SET {", ".join(assignments)}
        FROM ({FIRST_CLICKS}) AS first_click
        WHERE raw_events.rowid = first_click.impression""")
    db.execute("DELETE FROM raw_events WHERE rowid IN (SELECT click FROM matches)")

    matched, clicks, other_actions = first_row(
        db,
        f"""SELECT
            (SELECT count(*) FROM matches),
            (SELECT count(*) FROM clicks),
            (SELECT count(*) FROM raw_events
                WHERE {is_valid} AND NOT is_impression AND label = 0)""",
    )
    return ClickCounts(matched, clicks - matched, other_actions)


def match_clicks(db: Connection, shown: str, data: DataSettings) -> None:
    """Makes the table `matches`, which pairs each `click` with the `impression` it was made on.

    A click matches an impression with its request and item. Failing that, it matches the latest
    impression of its user and item within `data.click_window` before it.

    Args:
        db: A database with the table `clicks`. It has the columns of `matching_columns_sql`, and
            an `action`.
        shown: A query for the impressions, with the columns of `matching_columns_sql`.
        data: The settings.
    """
    db.execute(f"""
        CREATE OR REPLACE TABLE matches AS WITH
        -- Only the impressions of clicked items can match.
        shown AS MATERIALIZED (FROM ({shown}) SEMI JOIN clicks USING (item_id)),

        -- If a request showed the item several times, prefer the click's display position, then
        -- an impression that is not after the click, and then the nearest in time.
        by_request AS MATERIALIZED (
            SELECT clicks.row_index AS click, shown.row_index AS impression
            FROM clicks JOIN shown USING (request, item_id)
            WHERE clicks.user_id IS NULL OR clicks.user_id = shown.user_id
            QUALIFY 1 = row_number() OVER (
                PARTITION BY clicks.row_index
                ORDER BY
                    (shown.display_position != clicks.display_position) IS TRUE,
                    (shown.time > clicks.time) IS TRUE,
                    abs(clicks.time - shown.time),
                    shown.row_index)),

        remaining_clicks AS (
            FROM clicks ANTI JOIN by_request ON clicks.row_index = by_request.click),

        -- Of impressions with the same user, item and time, the first takes the click.
        distinct_shown AS (
            SELECT user_id, item_id, time, min(row_index) AS row_index FROM shown GROUP BY ALL),

        by_time AS (
            SELECT remaining_clicks.row_index AS click, distinct_shown.row_index AS impression
            FROM remaining_clicks ASOF JOIN distinct_shown
                ON remaining_clicks.user_id = distinct_shown.user_id
                AND remaining_clicks.item_id = distinct_shown.item_id
                AND remaining_clicks.time >= distinct_shown.time
            WHERE remaining_clicks.time - distinct_shown.time <= {click_window_microseconds(data)})

        FROM by_request UNION ALL FROM by_time""")


def matching_columns_sql(extras: Sequence[str]) -> str:
    """Returns SQL for the columns of `raw_events` by which clicks are matched to impressions.

    They are the row's index, its user, item and time, its request id, and its display position.
    """
    request = "request_text" if "request" in extras else "NULL::VARCHAR"
    position = "shown_text" if "shown" in extras else "NULL::VARCHAR"
    return f"""rowid AS row_index, user_id, item_id, time,
        {request} AS request, {position} AS display_position"""


def click_window_microseconds(data: DataSettings) -> int:
    """Returns how long after an impression a click can be matched to it by time."""
    return round(data.click_window * 10**6)


def keep_unmatched_clicks(db: Connection, has_behaviour: bool) -> None:
    """Keeps the unmatched clicks among the events that a trained model is given, as positive rows.

    Their impressions may have been given earlier, so serving decides what they are. The other
    actions are kept as behaviour, if the run knows any.
    """
    if has_behaviour:
        db.execute(
            "UPDATE raw_events SET behaviour_text = true WHERE NOT is_impression AND label = 0"
        )
        db.execute("UPDATE raw_events SET is_impression = true")
    else:
        db.execute("UPDATE raw_events SET is_impression = true WHERE label = 1")


def notes_on_clicks(name: str, data: DataSettings, counts: ClickCounts, fate: str) -> list[str]:
    """Returns notes on the rows that label nothing. It refuses a log in which no click matches.

    Args:
        name: What messages call the log.
        data: The settings.
        counts: What became of its rows.
        fate: What is done with the rows that label nothing. It completes "They are ...".
    """
    total = counts.matched + counts.unmatched
    advice = (
        "A click needs its impression's request and item, or else must follow an impression of "
        f"that user and item within data.click_window, which is {data.click_window:g} seconds. "
        "Check the ids, and whether the clocks or the time zones differ."
    )
    if not total:
        raise UserError(f"{name} has no click. Check data.label.positive_values.")
    if not counts.matched:
        raise UserError(f"None of the {total:,} clicks matches an impression of {name}. {advice}")
    notes = []
    if counts.unmatched:
        note = f"{counts.unmatched:,} of {total:,} click(s) match no impression, and are {fate}."
        notes.append(f"{note} {advice}" if counts.unmatched > total / 10 else note)
    if counts.other_actions:
        notes.append(
            f"{counts.other_actions:,} row(s) are neither impressions nor clicks, and are {fate}."
        )
    return notes
