"""Reads a given log through DuckDB, by the same rules as the run's log was read.

Training may have read up to three files: impressions, behaviour and clicks. A given log is one
table that can mix all of these. So this module first brings it into the shape of the run's main
log, and then hands it to training's own `load_events`. `given_store.py` codes the result.

A *given* log is one that a caller passes in. *Behaviour* is the events, such as page views, that
only enter histories and are never scored. The *owner* is the user whom a log without a user column
belongs to (see `given_history.py`).
"""

from dataclasses import replace
from typing import Any

from bst_jax.core.errors import UserError
from bst_jax.data.features import Feature
from bst_jax.data.reading.conventions import Conventions
from bst_jax.data.reading.dropped import warn_of_dropped
from bst_jax.data.reading.labels import label_text_sql
from bst_jax.data.reading.log import Log, load_events
from bst_jax.data.reading.reader import Reader
from bst_jax.data.reading.requests import request_columns
from bst_jax.data.reading.spelling import plain_name
from bst_jax.data.reading.sql import Connection, first_row, literal
from bst_jax.data.reading.tables import Column, Table
from bst_jax.serving import given_second_logs
from bst_jax.serving.coder import Coder
from bst_jax.serving.event_ids import EVENT_ID
from bst_jax.serving.given_behaviour import mark_behaviour
from bst_jax.serving.given_impressions import with_unclicked_impressions
from bst_jax.serving.given_lists import with_one_item_a_row
from bst_jax.serving.given_positions import POSITIONS_KEY, position_cells
from bst_jax.serving.given_supervision import supervision_columns
from bst_jax.serving.rows import feature_columns, open_input, require_feature
from bst_jax.settings import DataSettings, LabelRule


def conventions_for(coder: Coder, owner: str | None) -> Conventions:
    """Returns the conventions of the run's log, by which a given log is read too.

    Whoever is named as the owner is a user, even under a name like `guest` that the run excluded.
    """
    conventions = coder.store.schema.conventions
    return (
        conventions if owner is None else conventions.without_exclusions_on(coder.data.columns.user)
    )


def read_log(
    reader: Reader,
    coder: Coder,
    given: Any,
    name: str,
    owner: str | None,
    are_clicks: bool,
) -> Log | None:
    """Loads a given log into the reader's view `events`. Returns None if it has no events.

    `given_history.coded_log` describes the arguments.
    """
    db = reader.db
    data = coder.data
    conventions = conventions_for(coder, owner)
    has_behaviour = bool(coder.store.schema.behaviour_events)
    if are_clicks:
        conventions = replace(conventions, click_rows=True)
    table, time_format = open_like_main_log(reader, coder, given, name, conventions, are_clicks)

    # Decide what each row is. `extras` holds the SQL of the optional columns of `events`.
    extras = _request_and_position_sql(table, coder)
    if has_behaviour:
        table, extras["behaviour"] = mark_behaviour(db, table, coder)
    elif coder.reads_labels:
        table = with_unclicked_impressions(db, table, coder)
    if coder.is_observing:
        table, supervision = supervision_columns(table, coder)
        extras |= supervision
        if event_ids := table.find(EVENT_ID, name):
            extras[EVENT_ID] = event_ids

    if _has_rows(db, table.relation) and not (conventions.order_lines or coder.is_strict):
        needs_label = coder.label_is_needed and not has_behaviour
        table = _without_incomplete_rows(db, table, data, needs_label)
    if not _has_rows(db, table.relation):
        return None
    table = _with_owner(db, table, data.columns.user, owner)

    log = _load(reader, coder, table, extras, conventions, time_format)
    if not _has_rows(db, "events"):
        return None
    if are_clicks:
        given_second_logs.move_coarse_clicks(db, coder.store)
    return log


def open_like_main_log(
    reader: Reader, coder: Coder, given: Any, name: str, conventions: Conventions, are_clicks: bool
) -> tuple[Table, str]:
    """Opens a given log with the main log's column names, and with one item in each row.

    Returns:
        The table, and the format of its times if the config states one.
    """
    data = coder.data
    table = open_input(reader, coder, given, name)
    second_log = "clicks" if are_clicks else "behaviour"
    table = given_second_logs.with_main_log_names(table, data, second_log)
    time_format = given_second_logs.choose_time_format(table, coder)
    if are_clicks:
        table = given_second_logs.as_labelled_clicks(reader.db, table, coder)
        time_format = data.clicks.time_format or data.time_format
    has_behaviour = bool(coder.store.schema.behaviour_events)
    return with_one_item_a_row(reader.db, table, coder, conventions, has_behaviour), time_format


def _request_and_position_sql(table: Table, coder: Coder) -> dict[str, str]:
    """Returns SQL for the request id and the display position, as far as the run uses them."""
    schema = coder.store.schema
    extras = request_columns(table, coder.data, required=False) if schema.has_requests else {}
    if schema.position_bias:
        extras[POSITIONS_KEY] = position_cells(table, schema, coder.data) or "NULL::VARCHAR"
    return extras


def _has_rows(db: Connection, relation: str) -> bool:
    return bool(first_row(db, f"SELECT 1 FROM {relation} LIMIT 1"))


def _without_incomplete_rows(
    db: Connection, table: Table, data: DataSettings, needs_label: bool
) -> Table:
    """Leaves out the rows without an item or a needed label, with a warning.

    Training refuses a log with too many such rows. There is no limit here, since they may be most
    of a history.
    """
    cell_by_reason = {"no item": table.require(data.columns.item, "data.columns.item")}
    if needs_label and not data.columns.outcomes:
        label = label_text_sql(table, data)
        if label:
            cell_by_reason["no label"] = label
    cases = [f"WHEN {cell} IS NULL THEN {literal(why)}" for why, cell in cell_by_reason.items()]
    reason = f"CASE {' '.join(cases)} END"
    query = f"SELECT {reason} AS reason, count(*) FROM {table.relation} GROUP BY ALL ORDER BY ALL"
    counts = {why: count for why, count in db.execute(query).fetchall() if why}
    warn_of_dropped(counts, [table.label])
    return replace(table, relation=f"(FROM {table.relation} WHERE {reason} IS NULL)")


def _with_owner(db: Connection, table: Table, user_column: str, owner: str | None) -> Table:
    """Gives all rows to the owner, if the table names no users or the request names none."""
    if owner is None:
        return table
    users = table.find(user_column, "data.columns.user")
    if users:
        if owner:
            return table
        (count,) = first_row(db, f"SELECT count(DISTINCT {users}) FROM {table.relation}")
        if count > 1:
            raise UserError(f"The history holds {count:,} users. Say which is meant, with `user`.")
    others = [
        column for column in table.columns if plain_name(column.name) != plain_name(user_column)
    ]
    return replace(table, columns=(*others, Column(user_column, literal(owner))))


def _load(
    reader: Reader,
    coder: Coder,
    table: Table,
    extras: dict[str, str],
    conventions: Conventions,
    time_format: str,
) -> Log:
    """Runs training's `load_events` on a table that has the shape of the run's main log."""
    # A history may go on past the end of the log that was trained on.
    data = replace(coder.data, end="", time_format=time_format)
    if coder.is_strict:
        data = replace(data, max_bad_fraction=0)
    if not coder.reads_labels:
        data = replace(data, columns=replace(data.columns, label="", labels=()), label=LabelRule())
    table, features = _features_to_read(table, coder)
    log = load_events(
        reader,
        {"events": table},
        data,
        dict.fromkeys(features, "events"),
        extras,
        coder.store.schema.time_format,
        conventions,
        is_history=True,
        joins_rows=not coder.is_observing,
    )
    if coder.label_is_needed and not log.labelled:
        table.require(data.columns.label, "data.columns.label")  # This raises the usual error.
    file_names = [table.part_label(part) for part in log.dropped_from] or [log.name]
    warn_of_dropped(log.dropped, file_names, advise=False)  # The run has settled what is left out.
    return log


def _features_to_read(table: Table, coder: Coder) -> tuple[Table, list[Feature]]:
    """Returns the table with blanks for optional columns, and the features to read from it.

    A context feature can come only from the rows, which must have it if the config asks for it in
    histories. A user's or an item's feature is read if the table has it, and is otherwise looked up
    in the run.
    """
    for feature in coder.event_features:
        is_required = feature.in_token and feature in coder.token_features
        if feature.scope == "context" and not is_required:
            table = table.with_blank(feature.column)
    given_fields = feature_columns(table, coder, need_context=False)
    features = [
        feature
        for feature in coder.event_features
        if feature.field in given_fields or feature.scope == "context"
    ]
    for feature in features:
        require_feature(table, feature)
    return table, features
