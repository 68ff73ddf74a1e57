"""Reading the behaviour and the clicks that a trained model is given, as its second logs were."""

from dataclasses import replace

from bst_jax.core.errors import UserError
from bst_jax.data.reading import labels
from bst_jax.data.reading.requests import position_column
from bst_jax.data.reading.second_log import NAMED_ROLES, click_label
from bst_jax.data.reading.sql import Connection, literal
from bst_jax.data.reading.tables import Table
from bst_jax.serving.coder import Coder
from bst_jax.serving.given_impressions import main_label_name
from bst_jax.settings import DataSettings


def with_first_logs_names(table: Table, data: DataSettings, role: str) -> Table:
    """Gives the columns that `data.behaviour` or `data.clicks` names the first log's names."""
    for key in NAMED_ROLES:
        name = data.columns[key]
        text = data[role][key] and table.find(data[role][key], f"data.{role}.{key}")
        if name and text and not table.find(name, f"data.columns.{key}"):
            table = table.with_column(name, text)
    return table


def time_format_of(table: Table, coder: Coder) -> str:
    """Returns the behaviour's time format if the table has no label and no position column."""
    data = coder.data
    label = coder.store.labelled and table.find(main_label_name(table, coder), "data.columns.label")
    may_be_shown = label or position_column(table, data, required=False)
    return data.time_format if may_be_shown else data.behaviour.time_format or data.time_format


def as_clicks(db: Connection, table: Table, coder: Coder) -> Table:
    """A table like the run's `data.clicks_path`, with a positive label, and only its clicks."""
    data = coder.data
    if "label_lag" not in coder.store.arrays:
        raise UserError(
            "This run's clicks were no rows of their own. Observe a click among the `events`, as "
            "its impression's row with a positive label."
        )
    action = data.clicks.action or data.columns.action
    of_clicks = click_label(db, table, replace(data, columns=replace(data.columns, action=action)))
    if label := labels.label_column(table, of_clicks):
        is_click = f"{labels.label_sql(label, data.label)} = 1"
        table = replace(table, relation=f"(FROM {table.relation} WHERE {is_click})")
    else:
        label = literal(data.label.threshold or next(iter(data.label.positive_values), 1))
    return table.with_column(coder.store.schema.label_column, label)
