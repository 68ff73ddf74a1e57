"""This module opens JSON Lines, or one JSON array of objects, as a `Table` with a column per key.

Each value is extracted as text. DuckDB's own JSON reader would guess types, which can change an id.
"""

import glob
from codecs import BOM_UTF8
from pathlib import Path

from bst_jax.core.errors import UserError
from bst_jax.data.reading.delimited import CsvScan, first_lines
from bst_jax.data.reading.formats import head
from bst_jax.data.reading.sql import Connection, first_row, literal
from bst_jax.data.reading.tables import MAX_COLUMNS, Column, Table, trimmed, whole_number


def open_json_lines(db: Connection, path: Path, label: str) -> Table:
    """Opens the UTF-8 file at `path`, which messages call `label`."""
    relation = _objects_sql(path, label)
    is_object = "json_valid(line) AND starts_with(ltrim(line), '{')"
    if bad_row := first_row(db, f"SELECT line FROM {relation} WHERE NOT ({is_object}) LIMIT 1"):
        raise UserError(
            f"{label} has a line that is no JSON object: {bad_row[0][:80]!r}. "
            "Write JSON Lines, with one object on each line."
        )
    # Objects may leave out keys, so a key's highest index in any object says where it belongs.
    names = db.execute(f"""
        WITH
        key_lists AS (SELECT DISTINCT json_keys(line) AS keys FROM {relation}),
        indexed_keys AS (
            SELECT unnest(keys) AS name, generate_subscripts(keys, 1) AS key_index FROM key_lists)
        SELECT name FROM indexed_keys
        GROUP BY name
        ORDER BY max(key_index), name
        LIMIT {MAX_COLUMNS + 1}""").fetchall()
    if not names:
        raise UserError(f"{label} is empty. Give a file with one JSON object on each line.")
    return Table(label, relation, tuple(_column(name) for (name,) in names), "json")


def _objects_sql(path: Path, label: str) -> str:
    """Returns a relation with the text of each of the file's objects in the column `line`."""
    is_array = head(path).removeprefix(BOM_UTF8).lstrip().startswith(b"[")
    if is_array:
        file = literal(glob.escape(str(path)))
        return f"(SELECT json::VARCHAR AS line FROM read_json_objects({file}, format = 'array'))"
    first_lines(path, label)  # This refuses a line that is too long.
    # JSON never holds this separator, so each line is read as a single field.
    lines = CsvScan(path, column_count=1, separator="\x01").sql()
    return f"(SELECT c0 AS line FROM {lines} WHERE regexp_matches(c0, '\\S'))"


def _column(name: str) -> Column:
    """Returns the column for one key. An array becomes a list, as a typed list column does."""
    pointer = literal("/" + name.replace("~", "~0").replace("/", "~1"))  # a JSON Pointer
    value = f"json_extract(line, {pointer})"
    scalar = f"({value} ->> '$')"
    elements = f"[coalesce(v, chr(30)) FOR v IN ({value} ->> '$[*]')]"
    number = whole_number(f"nullif({scalar}, 'NaN')")
    text = f"""CASE json_type({value})
        WHEN 'ARRAY' THEN nullif(array_to_string({elements}, chr(31)), '')
        WHEN 'DOUBLE' THEN {number}
        ELSE {trimmed(scalar)} END"""
    return Column(name, text, scalar)
