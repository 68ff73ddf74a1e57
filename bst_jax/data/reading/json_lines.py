"""JSON Lines, or an array of objects. Values are text, so no guessed type changes an id."""

import glob
from codecs import BOM_UTF8
from pathlib import Path

from bst_jax.core.errors import UserError
from bst_jax.data.reading.delimited import first_lines, read_csv_sql
from bst_jax.data.reading.formats import head
from bst_jax.data.reading.sql import Connection, first_row, literal
from bst_jax.data.reading.tables import MAX_COLUMNS, Column, Table, trimmed, whole_number


def open_json_lines(db: Connection, path: Path, label: str) -> Table:
    if head(path).removeprefix(BOM_UTF8).lstrip().startswith(b"["):
        file = literal(glob.escape(str(path)))
        relation = (
            f"(SELECT json::VARCHAR AS line FROM read_json_objects({file}, format = 'array'))"
        )
    else:
        first_lines(path, label)
        # JSON never holds this separator.
        lines = read_csv_sql(path, 1, "\x01", "", "header = false, store_rejects = true")
        relation = f"(SELECT c0 AS line FROM {lines} WHERE regexp_matches(c0, '\\S'))"
    is_object = "json_valid(line) AND starts_with(ltrim(line), '{')"
    if odd := first_row(db, f"SELECT line FROM {relation} WHERE NOT ({is_object}) LIMIT 1"):
        raise UserError(
            f"{label} has a line that is no JSON object: {odd[0][:80]!r}. "
            "Write JSON Lines, with one object on each line."
        )
    names = db.execute(f"""
        SELECT name FROM (SELECT unnest(keys) AS name, generate_subscripts(keys, 1) AS place
                          FROM (SELECT DISTINCT json_keys(line) AS keys FROM {relation}))
        GROUP BY name ORDER BY max(place), name LIMIT {MAX_COLUMNS + 1}""").fetchall()
    if not names:
        raise UserError(f"{label} is empty. Give a file with one JSON object on each line.")
    return Table(label, relation, tuple(_column(name) for (name,) in names), "json")


def _column(name: str) -> Column:
    pointer = literal("/" + name.replace("~", "~0").replace("/", "~1"))
    value = f"json_extract(line, {pointer})"
    scalar = f"({value} ->> '$')"
    values = f"[coalesce(v, chr(30)) FOR v IN ({value} ->> '$[*]')]"
    text = f"""CASE json_type({value})
        WHEN 'ARRAY' THEN nullif(array_to_string({values}, chr(31)), '')
        WHEN 'DOUBLE' THEN {whole_number(f"nullif({scalar}, 'NaN')")} ELSE {trimmed(scalar)} END"""
    return Column(name, text, scalar)
