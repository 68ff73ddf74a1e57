"""Joining clicks and impressions across an update, whose log may begin between the two.

These functions change the log's `raw_events` and the earlier run's `stored_events`.
"""

from dataclasses import replace

from bst_jax.data.reading import click_rows
from bst_jax.data.reading.log import Log
from bst_jax.data.reading.sql import Connection, first_row
from bst_jax.settings import DataSettings


def join_earlier_clicks(db: Connection, log: Log, data: DataSettings) -> Log:
    """Lets the log's unmatched clicks label earlier impressions, and keeps the earlier clicks."""
    if not log.clicks:
        return log
    db.execute("ALTER TABLE stored_events ADD COLUMN IF NOT EXISTS label_lag BIGINT DEFAULT 0")
    has_action = any(feature.field == "action" for feature in log.homes)
    _keep_earlier_clicks(db, has_action)
    _match_lone_clicks(db, log, data, has_action)
    action = ", action = coalesce(first.action, stored_events.action)" if has_action else ""
    db.execute(f"""UPDATE stored_events
        SET label = 1, label_lag = greatest(first.time - stored_events.time, 0) {action}
        FROM ({click_rows.FIRST_CLICKS}) AS first WHERE position = impression AND label = 0""")
    db.execute("DELETE FROM raw_events WHERE rowid IN (SELECT click FROM matches)")
    (matched,) = first_row(db, "SELECT count(*) FROM matches")
    clicks = log.clicks._replace(
        matched=log.clicks.matched + matched, unmatched=log.clicks.unmatched - matched
    )
    return replace(log, clicks=clicks)


def _keep_earlier_clicks(db: Connection, has_action: bool) -> None:
    """An impression that the log repeats without its click stays clicked."""
    action = ", action = earlier.action" if has_action else ""
    db.execute(f"""UPDATE raw_events SET label = 1, label_lag = earlier.label_lag {action}
        FROM (FROM earlier_events WHERE label = 1) AS earlier
        WHERE is_impression AND raw_events.label = 0 AND raw_events.time = earlier.time
            AND raw_events.user_id = earlier.user_id AND raw_events.item_id = earlier.item_id""")


def _match_lone_clicks(db: Connection, log: Log, data: DataSettings, has_action: bool) -> None:
    # The store keeps the text of a held-out request's id, and of any other only its hash.
    has_requests = "request" in log.extras and "request_text" in db.table("stored_events").columns
    request = "NULL::VARCHAR"
    if has_requests:
        request = """if(request_text IN (SELECT request_text FROM earlier_events), request_text,
            if(request_text NOT NULL, hash(request_text)::VARCHAR, NULL))"""
    action = "action" if has_action else "NULL::VARCHAR"
    db.execute(f"""CREATE OR REPLACE TABLE clicks AS
        SELECT position AS line, user_id, item_id, time, {request} AS request, NULL AS place,
            {action} AS action, false AS is_elsewhere
        FROM other_actions WHERE label = 1""")
    shown = f"""SELECT position AS line, user_id, item_id, time, NULL AS place,
        {"request_text" if has_requests else "NULL::VARCHAR"} AS request FROM earlier_events"""
    click_rows.match_clicks(db, shown, data)
