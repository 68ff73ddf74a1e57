"""Logs in which a click is a row of its own, which labels the impression that it was made on.

These functions work on the table `raw_events`. Its column `is_impression` is false for a click, and
for any other action that is logged among the impressions.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from bst_jax.core.errors import UserError
from bst_jax.data.reading import labels
from bst_jax.data.reading.spelling import is_literal
from bst_jax.data.reading.sql import Connection, first_row
from bst_jax.data.reading.tables import Table
from bst_jax.settings import DataSettings, LabelRule

IMPRESSION_WORDS = (
    r"(?i:(.*[ _.:-])?impressions?([ _.:-].*)?"
    r"|(item|ad|product)?[ _-]?(impression|imp|shown|served|displayed|exposure))"
)
SHOW_WORDS = r"(?i:show|display|expose)"  # These are impressions only beside clicks.
# SQL for each matched impression's first click, from the tables `matches` and `clicks`.
FIRST_CLICKS = """SELECT impression, min(time) AS time, first(action ORDER BY time, line) AS action
    FROM matches JOIN clicks ON click = line GROUP BY impression"""
CLICKS_FILE = -1  # the `part` of the rows that come from data.clicks_path
_SAMPLE_CLICKS = 2000
_MOST_WORDS = 10


class ClickCounts(NamedTuple):
    """What became of the rows that are no impressions."""

    matched: int
    unmatched: int
    other_actions: int  # such as views

    @property
    def behaviour(self) -> int:
        return self.unmatched + self.other_actions


def is_impression_sql(table: Table, data: DataSettings) -> str:
    """Every row is an impression, unless `data.label.impression_values` says which are."""
    label = labels.label_column(table, data)
    if not (label and data.label.impression_values):
        return "true"
    rule = LabelRule(positive_values=data.label.impression_values)
    return f"({labels.label_sql(label, rule)} = 1)"


def has_click_rows(
    db: Connection, table: Table, data: DataSettings, kept: str, extras: Sequence[str], known: bool
) -> bool:
    """Whether most positive rows repeat a negative one, as no table of labelled impressions does.

    Without requests, a view and a later purchase of the same item look like that too. So there the
    negative rows must also be called impressions. In an update, `known` says that the earlier run's
    log had rows of clicks, and this one is then taken to have them too.
    """
    column = labels.label_name(table, data)
    has_requests = "request" in extras
    if is_literal(column, data) or not (has_requests or data.label.positive_values):
        return False
    words = _negative_values(db, table, data)
    named = [word for word in words if re.fullmatch(f"{IMPRESSION_WORDS}|{SHOW_WORDS}", word)]
    is_possible = has_requests or named
    if not (known or (is_possible and _positives_repeat_negatives(db, data, kept, extras))):
        return False
    if len(words) > 1:
        raise UserError(
            f"{table.label} has a row for each click beside that of its impression, and the other "
            f"rows have {', '.join(map(repr, words))} in {column!r}. Say which of them are "
            f"impressions, as in data.label.impression_values={(named or words)[0]}; the rest "
            f"become behaviour. If each row is an example of its own, list {column} in "
            "data.literal_values."
        )
    return True


def _negative_values(db: Connection, table: Table, data: DataSettings) -> list[str]:
    """The label's values in the negative rows, the most frequent first."""
    if not data.label.positive_values:
        return ["0"]
    rows = db.execute(f"""SELECT lower(word) FROM (
            SELECT {labels.label_column(table, data)} AS word, count(*) AS n FROM {table.relation}
            GROUP BY word)
        WHERE {labels.label_sql("word", data.label)} = 0
        GROUP BY ALL ORDER BY sum(n) DESC, lower(word) LIMIT {_MOST_WORDS}""")
    return [word for (word,) in rows.fetchall()]


def _positives_repeat_negatives(
    db: Connection, data: DataSettings, kept: str, extras: Sequence[str]
) -> bool:
    """Whether most positive rows have a negative twin that they could be a click on.

    The twin has the row's own time, or else the row has no negative at all at its time. That tells
    a click from an item that is shown again and then clicked, which has the rest of its list there.
    """
    rows = _rows_sql(kept, extras)
    (share,) = first_row(
        db,
        f"""WITH click AS MATERIALIZED (FROM ({rows} AND label = 1) LIMIT {_SAMPLE_CLICKS}),
        pairs AS (
            SELECT click.line, shown.time = click.time AS at_once,
                shown.item_id = click.item_id
                AND coalesce(shown.request = click.request,
                    click.time - shown.time BETWEEN 0 AND {_window(data)}) AS is_same
            FROM ({rows} AND label = 0) AS shown JOIN click USING (user_id)),
        repeating AS (
            SELECT line FROM pairs GROUP BY line
            HAVING bool_or(is_same AND at_once) OR (bool_or(is_same) AND NOT bool_or(at_once)))
        SELECT (SELECT count(*) FROM repeating) / greatest((SELECT count(*) FROM click), 1)""",
    )
    return share > 0.5


def label_impressions(
    db: Connection, data: DataSettings, kept: str, extras: Sequence[str], has_action: bool
) -> ClickCounts:
    """Gives each clicked impression the label 1, a `click_time`, and its first click's action.

    The clicks that matched are deleted.
    """
    action = "action" if has_action else "NULL::VARCHAR"
    # An observed click may name a request of an earlier call, and so none of these impressions.
    elsewhere = "known_request_text" if "known_request" in extras else "false"
    more = f", {action} AS action, {elsewhere} AS is_elsewhere"
    # A file of clicks has been checked already, and its rows may lack the user and the time.
    clicks = _rows_sql(f"(part = {CLICKS_FILE} OR {kept})", extras, more)
    db.execute(f"CREATE TABLE clicks AS {clicks} AND NOT is_impression AND label = 1")
    match_clicks(db, f"{_rows_sql(kept, extras)} AND is_impression", data)
    db.execute("ALTER TABLE raw_events ADD COLUMN click_time BIGINT")
    with_action = ", action = coalesce(first.action, raw_events.action)" if has_action else ""
    db.execute(f"""UPDATE raw_events SET label = 1, click_time = first.time {with_action}
        FROM ({FIRST_CLICKS}) AS first
        WHERE raw_events.rowid = impression""")
    db.execute("DELETE FROM raw_events WHERE rowid IN (SELECT click FROM matches)")
    matched, total = first_row(db, "SELECT (SELECT count(*) FROM matches), count(*) FROM clicks")
    (others,) = first_row(
        db, f"SELECT count(*) FROM raw_events WHERE {kept} AND NOT is_impression AND label = 0"
    )
    return ClickCounts(matched, total - matched, others)


def match_clicks(db: Connection, shown: str, data: DataSettings) -> None:
    """Makes the table `matches`, which pairs the lines of `clicks` with those of `shown`."""
    db.execute(f"""CREATE OR REPLACE TABLE matches AS WITH
        shown AS MATERIALIZED (FROM ({shown}) SEMI JOIN clicks USING (item_id)),
        by_request AS MATERIALIZED (
            SELECT clicks.line AS click, shown.line AS impression
            FROM clicks JOIN shown USING (request, item_id)
            WHERE clicks.user_id IS NULL OR clicks.user_id = shown.user_id
            QUALIFY 1 = row_number() OVER (PARTITION BY clicks.line ORDER BY
                (shown.place != clicks.place) IS TRUE, (shown.time > clicks.time) IS TRUE,
                abs(clicks.time - shown.time), shown.line)),
        by_time AS (
            SELECT clicks.line AS click, shown.line AS impression
            FROM (FROM clicks ANTI JOIN by_request ON line = click) AS clicks
            ASOF JOIN (SELECT user_id, item_id, time, min(line) AS line FROM shown GROUP BY ALL)
                AS shown ON clicks.user_id = shown.user_id AND clicks.item_id = shown.item_id
                AND clicks.time >= shown.time
            WHERE clicks.time - shown.time <= {_window(data)} AND NOT is_elsewhere)
        FROM by_request UNION ALL FROM by_time""")


def fill_in_users(db: Connection) -> None:
    """Gives a click without a user that of the impression with its request and item."""
    db.execute("""UPDATE raw_events SET user_id = shown.user_id FROM (
        SELECT request_text, item_id, min(user_id) AS user_id FROM raw_events
        SEMI JOIN (FROM raw_events WHERE user_id IS NULL AND label = 1)
            USING (request_text, item_id)
        WHERE label = 0 GROUP BY request_text, item_id HAVING count(DISTINCT user_id) = 1) AS shown
        WHERE raw_events.user_id IS NULL AND label = 1
            AND raw_events.request_text = shown.request_text
            AND raw_events.item_id = shown.item_id""")


def _rows_sql(kept: str, extras: Sequence[str], more: str = "") -> str:
    """A query for the rows with what a match compares. Further conditions may follow it."""
    request = "request_text" if "request" in extras else "NULL::VARCHAR"
    place = "shown_text" if "shown" in extras else "NULL::VARCHAR"
    return f"""SELECT rowid AS line, user_id, item_id, time, {request} AS request, {place} AS place
        {more} FROM raw_events WHERE {kept}"""


def _window(data: DataSettings) -> int:
    return round(data.click_window * 10**6)


def notes_on_clicks(name: str, data: DataSettings, counts: ClickCounts, fate: str) -> list[str]:
    """Notes on the rows that label nothing, and their `fate`. If no click matches, it refuses."""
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


def keep_lone_clicks(db: Connection, has_behaviour: bool) -> None:
    """Keeps the unmatched clicks among the events that a trained model is given, as positive rows.

    Their impressions may have been given earlier, so serving settles what they are. Other actions
    are behaviour, if the run knows any.
    """
    if has_behaviour:
        db.execute(
            "UPDATE raw_events SET behaviour_text = true WHERE NOT is_impression AND label = 0"
        )
    db.execute(f"UPDATE raw_events SET is_impression = true WHERE label = 1 OR {has_behaviour}")
