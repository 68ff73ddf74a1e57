"""Reads given behaviour and clicks the way that the run read its second logs.

A *second log* is the file of `data.behaviour_path` or of `data.clicks_path`. It may have other
column names, another time format and coarser times than the main log of impressions.

*Behaviour* is the events, such as page views, that only enter histories and are never scored. A
log's *resolution* is the unit, such as a minute, to which its times are rounded down.
"""

from dataclasses import replace
from weakref import WeakKeyDictionary

import duckdb
import numpy as np
import pyarrow as pa

from bst_jax.core.errors import UserError
from bst_jax.data.reading import coarse_times, labels
from bst_jax.data.reading.requests import position_column
from bst_jax.data.reading.second_log import NAMED_ROLES, click_label_settings
from bst_jax.data.reading.sql import Connection, literal
from bst_jax.data.reading.tables import Table
from bst_jax.data.store.events import EventStore, evenly_sampled
from bst_jax.serving.coder import Coder
from bst_jax.serving.given_impressions import main_label_name, positive_label
from bst_jax.settings import DataSettings

# This caches the resolution of each run's click times, by the run's store.
_click_time_cuts: WeakKeyDictionary[EventStore, coarse_times.Resolution | None] = (
    WeakKeyDictionary()
)


def with_main_log_names(table: Table, data: DataSettings, second_log: str) -> Table:
    """Adds the main log's name for each column that a table has under a second log's name.

    `second_log` is "behaviour" or "clicks".
    """
    for role in NAMED_ROLES:
        main_name = data.columns[role]
        second_name = data[second_log][role]
        cells = table.find(second_name, f"data.{second_log}.{role}") if second_name else None
        if main_name and cells and not table.find(main_name, f"data.columns.{role}"):
            table = table.with_column(main_name, cells)
    return table


def choose_time_format(table: Table, coder: Coder) -> str:
    """Returns the main log's time format, or the behaviour's for a table that looks like that.

    A table looks like behaviour if it has neither a label nor a display position.
    """
    data = coder.data
    if coder.store.labelled and table.find(main_label_name(table, coder), "data.columns.label"):
        return data.time_format
    if position_column(table, data, required=False):
        return data.time_format
    return data.behaviour.time_format or data.time_format


def as_labelled_clicks(db: Connection, table: Table, coder: Coder) -> Table:
    """Returns the clicks of a table like the run's `data.clicks_path`, with a positive label."""
    data = coder.data
    if coder.store.click_lags is None:
        raise UserError(
            "This run's clicks were not logged as separate rows. Observe a click among the "
            "`events`, as its impression's row with a positive label."
        )
    columns = replace(data.columns, action=data.clicks.action or data.columns.action)
    click_settings = click_label_settings(db, table, replace(data, columns=columns))
    label = labels.label_text_sql(table, click_settings)
    if label:  # Only some of the rows are clicks.
        is_click = f"{labels.label_sql(label, data.label)} = 1"
        table = replace(table, relation=f"(FROM {table.relation} WHERE {is_click})")
    else:
        label = literal(positive_label(data.label))  # Every row is a click.
    return table.with_column(coder.store.schema.label_column, label)


def move_coarse_clicks(db: Connection, store: EventStore) -> None:
    """Dates the clicks in the view `events` later, if the run's click times were rounded down.

    Say clicks are logged to the minute. One at 12:00:40 is then dated 12:00:00, perhaps before its
    impression. Like training, this dates it to the last microsecond of that minute.
    """
    if cut := click_time_cut(store):
        db.execute("ALTER VIEW events RENAME TO coarse_clicks")
        time = coarse_times.unit_end_sql(cut.unit, cut.offsets)
        db.execute(f"CREATE VIEW events AS SELECT * REPLACE ({time} AS time) FROM coarse_clicks")


def click_time_cut(store: EventStore) -> coarse_times.Resolution | None:
    """Returns the resolution of a run's click times, or None if training did not move them.

    It is inferred from the stored times. Training moved a click logged as 12:00:00 to
    12:00:59.999999. Adding one microsecond gives 12:01:00, a whole minute again. So
    `find_resolution` finds in these times the same resolution that it found in training.
    """
    if store in _click_time_cuts:
        return _click_time_cuts[store]
    assert store.click_lags is not None
    clicked_rows = evenly_sampled(np.flatnonzero(store.click_lags))
    after_clicks = store.times[clicked_rows] + store.click_lags[clicked_rows] + 1
    with duckdb.connect() as db:
        db.register("after_clicks", pa.table({"time": after_clicks}))
        db.register("impressions", pa.table({"time": store.times[store.sample("train")]}))
        _click_time_cuts[store] = coarse_times.find_resolution(db, "after_clicks", "impressions")
    return _click_time_cuts[store]
