"""This module opens the DuckDB database in which a log is read, and has small helpers for SQL.

A user's text must never be pasted into SQL. Columns get generated names, such as `c0` and
`feature_1`, in place of the user's. Values and paths are quoted by `literal`.
"""

import sys
from pathlib import Path

import duckdb

Connection = duckdb.DuckDBPyConnection
MEMORY_LIMIT = "2GB"  # Beyond this, joins and sorts spill to disk.


def connect(scratch: Path) -> Connection:
    """Opens a new database in the folder `scratch`, which is deleted after the reading."""
    settings = {"autoinstall_known_extensions": False, "memory_limit": MEMORY_LIMIT}
    db = duckdb.connect(str(scratch / "scratch.duckdb"), config=settings)  # type: ignore[arg-type]
    db.execute(f"SET TimeZone = 'UTC'; SET enable_progress_bar = {sys.stdout.isatty()}")
    # Its file is thrown away, and compressing it would take longer than reading the log.
    db.execute("PRAGMA disable_checkpoint_on_shutdown; SET force_compression = 'uncompressed'")
    return db


def literal(text: object) -> str:
    """Returns the text as a quoted SQL string. For example, `it's` becomes `'it''s'`."""
    return "'" + str(text).replace("'", "''") + "'"


def first_row(db: Connection, query: str) -> tuple:
    """Runs the query and returns its first row, or `()` if it has none."""
    rows = db.execute(query).fetchall()
    return rows[0] if rows else ()
