"""Loading the tables of users and of items, which describe the ids of a log."""

from collections.abc import Container, Sequence

import pyarrow as pa

from bst_jax.core.errors import UserError
from bst_jax.data.reading.exclusions import Exclusion
from bst_jax.data.reading.reader import Reader
from bst_jax.data.reading.sql import Connection, first_row
from bst_jax.data.reading.tables import Column, Table
from bst_jax.settings import DataSettings


def load_side_table(
    reader: Reader,
    role: str,
    table: Table,
    data: DataSettings,
    features: dict[str, str],
    rules: Sequence[Exclusion],
) -> None:
    """Makes the table `users` or `items`, with one row an id. `features` is SQL by field."""
    db, name, key = reader.db, f"{role}s", f"{role}_id"
    ids = table.require(data.columns[role], f"data.columns.{role}")
    reader.load(f"raw_{name}", table, {key: ids} | features)
    placeholders = (own.sql(Column(key, key)) for own in rules if own.column == data.columns[role])
    real = " AND ".join([f"{key} IS NOT NULL", *(f"({x}) IS NOT TRUE" for x in placeholders)])
    db.execute(f"CREATE TABLE {name} AS SELECT DISTINCT * FROM raw_{name} WHERE {real}")
    if twice := first_row(db, f"SELECT {key} FROM {name} GROUP BY ALL HAVING count(*) > 1 LIMIT 1"):
        raise UserError(
            f"{table.label} has differing rows for the {role} {twice[0]!r}. Keep one row an id."
        )


def add_lacking_ids(
    db: Connection, role: str, earlier: pa.Table | None, loaded: Container[str], kept: str
) -> None:
    """Adds the ids that an update's side table lacks, from the earlier table or their events."""
    name, key = f"{role}s", f"{role}_id"
    columns, lacking = db.table(name).columns, f"ANTI JOIN {name} USING ({key})"
    if earlier is not None:
        db.register(
            "earlier_table", earlier.select([c for c in earlier.column_names if c in columns])
        )
        db.execute(f"INSERT INTO {name} BY NAME FROM earlier_table {lacking}")
    latest = [f"arg_max(own_{c}, (time, line)) AS {c}" for c in columns if f"own_{c}" in loaded]
    if latest:
        db.execute(f"""INSERT INTO {name} BY NAME SELECT {key}, {", ".join(latest)}
            FROM (SELECT rowid AS line, * FROM raw_events WHERE {kept}) {lacking}
            GROUP BY {key} ORDER BY {key}""")


def require_shared_ids(db: Connection, role: str, table: Table) -> None:
    if not first_row(db, f"SELECT 1 FROM {role}s SEMI JOIN raw_events USING ({role}_id) LIMIT 1"):
        raise UserError(
            f"{table.label} shares no {role} id with the events. Ids are compared as text "
            f"(007 is not 7); check data.{role}s_path."
        )
