"""This module loads the side tables, `users` and `items`, which hold the features of a log's ids.

In each function, `scope` is "user" or "item". `log.load_events` joins the tables to the events.

A *field* is a feature's name in SQL, such as `feature_2`. An *update* is a run that trains an
earlier run's model further, on a newer log.
"""

from collections.abc import Container, Sequence

import pyarrow as pa

from bst_jax.core.errors import UserError
from bst_jax.data.reading.exclusions import Exclusion
from bst_jax.data.reading.reader import Reader
from bst_jax.data.reading.sql import Connection, first_row
from bst_jax.data.reading.tables import Column, Table
from bst_jax.settings import DataSettings


def logged_column(field: str) -> str:
    """Returns the column of `raw_events` in which events repeat a feature of a side table."""
    return f"logged_{field}"


def load_side_table(
    reader: Reader,
    scope: str,
    table: Table,
    data: DataSettings,
    features: dict[str, str],
    rules: Sequence[Exclusion],
) -> None:
    """Makes the table `users` or `items`, with one row for each id.

    Exact copies of a row count once, but an id with differing rows is refused.

    Args:
        reader: The reader that opened the table.
        scope: "user" or "item".
        table: The opened side table.
        data: The settings.
        features: SQL for each feature to load, by field.
        rules: The log's exclusions. Rows with a placeholder for an id are left out here too.
    """
    name = f"{scope}s"
    id_column = f"{scope}_id"
    ids = table.require(data.columns[scope], f"data.columns.{scope}")
    reader.load(f"raw_{name}", table, {id_column: ids} | features)

    conditions = [f"{id_column} IS NOT NULL"]
    for rule in rules:
        if rule.column == data.columns[scope]:
            conditions.append(f"({rule.sql(Column(id_column, id_column))}) IS NOT TRUE")
    reader.db.execute(f"""
        CREATE TABLE {name} AS
        SELECT DISTINCT * FROM raw_{name} WHERE {" AND ".join(conditions)}
        ORDER BY {id_column}""")

    query = f"SELECT {id_column} FROM {name} GROUP BY ALL HAVING count(*) > 1 LIMIT 1"
    if repeated := first_row(reader.db, query):
        raise UserError(
            f"{table.label} has differing rows for the {scope} {repeated[0]!r}. Keep one row an id."
        )


def add_missing_ids(
    db: Connection,
    scope: str,
    earlier: pa.Table | None,
    event_columns: Container[str],
    is_valid: str,
) -> None:
    """Adds the ids that an update's side table lacks, from the earlier table or from their events.

    Args:
        db: The database with the side table and `raw_events`.
        scope: "user" or "item".
        earlier: The earlier run's side table, if it had one.
        event_columns: Columns of `raw_events`, among which are any that `logged_column` names.
        is_valid: SQL for whether an event is not dropped.
    """
    name = f"{scope}s"
    id_column = f"{scope}_id"
    columns = db.table(name).columns
    if earlier is not None:
        shared_columns = [column for column in earlier.column_names if column in columns]
        db.register("earlier_table", earlier.select(shared_columns))
        db.execute(f"""
            INSERT INTO {name} BY NAME
            FROM earlier_table ANTI JOIN {name} USING ({id_column})
            ORDER BY {id_column}""")

    # An id that is still missing takes each feature from the latest event that states it.
    latest_values = [
        f"arg_max({logged_column(field)}, (time, row_index)) AS {field}"
        for field in columns
        if logged_column(field) in event_columns
    ]
    if latest_values:
        db.execute(f"""
            INSERT INTO {name} BY NAME
            SELECT {id_column}, {", ".join(latest_values)}
            FROM (SELECT rowid AS row_index, * FROM raw_events WHERE {is_valid})
            ANTI JOIN {name} USING ({id_column})
            GROUP BY {id_column}
            ORDER BY {id_column}""")


def require_shared_ids(db: Connection, scope: str, table: Table) -> None:
    """Refuses a side table that has none of the events' ids."""
    query = f"SELECT 1 FROM {scope}s SEMI JOIN raw_events USING ({scope}_id) LIMIT 1"
    if not first_row(db, query):
        raise UserError(
            f"{table.label} shares no {scope} id with the events. Ids are compared as text "
            f"(007 is not 7); check data.{scope}s_path."
        )
