"""This module joins clicks and impressions that lie on different sides of an update.

An *update* is a run that continues training an earlier run's model on a newer log. This module
matters only if the log has its clicks as separate rows, rather than as labels.

The update's log may begin between an impression and its click. The click then matches none of the
log's impressions, but one of the earlier run's. The reverse happens too: the log repeats an
impression whose click only the earlier run has.

The functions change two DuckDB tables: the log's `raw_events` and the earlier `stored_events`.
"""

from dataclasses import replace

from bst_jax.data.reading import click_rows
from bst_jax.data.reading.log import Log
from bst_jax.data.reading.sql import Connection, first_row, literal
from bst_jax.data.store.earlier import STORED_KEY
from bst_jax.settings import DataSettings


def join_earlier_clicks(db: Connection, log: Log, data: DataSettings) -> Log:
    """Labels the log's impressions and the earlier run's with each other's clicks.

    It returns the log with its counts of matched and unmatched clicks corrected.
    """
    if not log.clicks:
        return log
    db.execute("ALTER TABLE stored_events ADD COLUMN IF NOT EXISTS label_lag BIGINT DEFAULT 0")
    has_action = any(feature.field == "action" for feature in log.feature_tables)
    _keep_earlier_clicks(db, has_action)
    _match_to_earlier_impressions(db, log, data, has_action)
    _label_earlier_impressions(db, has_action)

    # A click that has become a label is no longer an event of its own.
    db.execute("DELETE FROM raw_events WHERE rowid IN (SELECT click FROM matches)")
    (match_count,) = first_row(db, "SELECT count(*) FROM matches")
    clicks = log.clicks._replace(
        matched=log.clicks.matched + match_count, unmatched=log.clicks.unmatched - match_count
    )
    return replace(log, clicks=clicks)


def _keep_earlier_clicks(db: Connection, has_action: bool) -> None:
    """Keeps an impression clicked, if the log repeats it without its click."""
    set_action = ", action = earlier.action" if has_action else ""
    db.execute(f"""UPDATE raw_events SET label = 1, label_lag = earlier.label_lag {set_action}
        FROM (FROM earlier_events WHERE label = 1) AS earlier
        WHERE is_impression AND raw_events.label = 0 AND raw_events.time = earlier.time
            AND raw_events.user_id = earlier.user_id AND raw_events.item_id = earlier.item_id""")


def _match_to_earlier_impressions(
    db: Connection, log: Log, data: DataSettings, has_action: bool
) -> None:
    """Makes the table `matches`, which pairs unmatched clicks with earlier impressions."""
    click_request = "NULL::VARCHAR"
    impression_request = "NULL::VARCHAR"
    if "request" in log.extras and "request_text" in db.table("stored_events").columns:
        # The earlier store has the text of a held-out request's id, and only the hash of any other.
        # So a click keeps its request's id if that store has the text, and otherwise gets the hash.
        marked_key = f"{literal(STORED_KEY)} || hash(request_text)::VARCHAR"
        click_request = f"""CASE
            WHEN request_text IN (SELECT request_text FROM earlier_events) THEN request_text
            WHEN request_text IS NOT NULL THEN {marked_key} END"""
        impression_request = "request_text"
    action = "action" if has_action else "NULL::VARCHAR"
    # Both sides get the columns that `match_clicks` reads.
    db.execute(f"""CREATE OR REPLACE TABLE clicks AS
        SELECT row_index, user_id, item_id, time, {click_request} AS request,
            NULL AS display_position, {action} AS action
        FROM other_actions WHERE label = 1""")
    impressions = f"""SELECT row_index, user_id, item_id, time, NULL AS display_position,
        {impression_request} AS request FROM earlier_events"""
    click_rows.match_clicks(db, impressions, data)


def _label_earlier_impressions(db: Connection, has_action: bool) -> None:
    """Gives each matched impression that was not clicked yet the time of its first click."""
    set_action = ", action = coalesce(first.action, stored_events.action)" if has_action else ""
    db.execute(f"""UPDATE stored_events
        SET label = 1, label_lag = greatest(first.time - stored_events.time, 0) {set_action}
        FROM ({click_rows.FIRST_CLICKS}) AS first WHERE row_index = impression AND label = 0""")
