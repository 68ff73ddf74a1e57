"""Loads the rows of a journal, and of the original log, into one table of a scratch database.

It settles only what the model decides differently from training: a column's name, a time's format,
and what a row without a label is. All else is left to training's reader, which the model shares.

The table is called `rows`, and has these columns:

    id          the row's place, in the order in which the rows were given
    given       the number of the journal's row that it came from, or NULL in the original log
    line        what the items of one list have in common, if the run's log had lists
    file        "events", "behaviour" or "clicks"
    kind        what tells an impression from a click and from other actions, if clicks are rows
    time        microseconds since 1970
    positives   the columns in which the row has a positive label
    c0, c1, …   the user's columns as text, since their names never enter SQL
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import count

from bst_jax.data.reading.behaviour import IS_BEHAVIOUR
from bst_jax.data.reading.click_rows import is_impression_sql
from bst_jax.data.reading.labels import label_sql, with_blanks_as_negatives
from bst_jax.data.reading.log import expected_columns
from bst_jax.data.reading.reader import Reader, reading
from bst_jax.data.reading.requests import request_sql
from bst_jax.data.reading.second_log import NAMED_ROLES
from bst_jax.data.reading.sources import Source
from bst_jax.data.reading.spelling import plain_name
from bst_jax.data.reading.sql import Connection, literal
from bst_jax.data.reading.tables import Table
from bst_jax.data.reading.times import with_times
from bst_jax.service.journal import Call, batches
from bst_jax.serving import given_second_logs
from bst_jax.serving.coder import Coder
from bst_jax.serving.given_behaviour import mark_behaviour
from bst_jax.serving.given_impressions import main_label_name, with_unclicked_impressions
from bst_jax.serving.given_lists import with_one_item_a_row
from bst_jax.serving.given_log import open_like_main_log
from bst_jax.serving.plain import STANDARD_NAMES

_ROW_NUMBER = "number in the journal of bst_jax"  # No caller's column is likely to have this name.


class Rows:
    """`Rows` fills the table `rows`, and knows which of its columns holds which of the user's.

    Attributes:
        db: The scratch database.
        coder: The served run's coder.
        names: The user's name for each of the columns `c0`, `c1` and so on.
    """

    def __init__(self, reader: Reader, coder: Coder) -> None:
        self.db = reader.db
        self.coder = coder
        self.names: dict[str, str] = {}
        self._scratch = reader.scratch
        self._parts: list[str] = []
        self._column_by_plain_name: dict[str, str] = {}
        data = coder.data
        for name in (data.columns.user, data.columns.item, data.columns.timestamp):
            self._add_column(name)

    def column(self, name: str) -> str | None:
        """Returns the column of `rows` that holds one of the user's, if any row had that."""
        return self._column_by_plain_name.get(plain_name(name)) if name else None

    def require_column(self, name: str) -> str:
        """Returns the column of `rows` for one of the user's, and adds a blank one if need be."""
        column = self._add_column(name)
        self.db.execute(f"ALTER TABLE rows ADD COLUMN IF NOT EXISTS {column} VARCHAR")
        return column

    def load(self, calls: Iterable[Call], original: Mapping[str, Source]) -> bool:
        """Makes the table from some calls and the original log. Returns whether it has rows."""
        for file, source in original.items():
            with reading(self.coder.data, source.label(), self._scratch) as reader:
                self._add_original(reader, file, source)
        for name, batch in batches(_numbered(calls)):
            with reading(self.coder.data, "the journal", self._scratch) as reader:
                self._add_observed(reader, name, batch)
        if not self._parts:
            return False
        parts = f"read_parquet([{', '.join(self._parts)}], union_by_name = true)"
        self.db.execute(f"""CREATE TABLE rows AS
            SELECT row_number() OVER (ORDER BY given NULLS FIRST, part, place) AS id,
                * EXCLUDE (part, place)
            FROM {parts}""")
        return True

    def _add_original(self, reader: Reader, file: str, source: Source) -> None:
        """Adds a file of the original log, whose rows are what training took them for."""
        coder = self.coder
        data = coder.data
        conventions = coder.store.schema.conventions
        table = reader.open(source, expected_columns(data))
        time_format = data.time_format
        if file != "events":
            table = given_second_logs.with_main_log_names(table, data, file)
            time_format = data[file].time_format or time_format
        if file == "clicks":
            table = given_second_logs.as_labelled_clicks(reader.db, table, coder)
        table = with_one_item_a_row(reader.db, table, coder, conventions, file == "behaviour")
        if file == "events":
            if conventions.click_file:
                table = table.with_blank(coder.store.schema.label_column)
            table = with_blanks_as_negatives(table, conventions.blank_negatives)
        self._add(reader, table, literal(file), time_format)

    def _add_observed(self, reader: Reader, name: str, batch: list[dict]) -> None:
        """Adds some rows of the journal, which `observe` got as its argument of this name."""
        coder = self.coder
        db = reader.db
        schema = coder.store.schema
        are_clicks = name == "clicks"

        table, time_format = open_like_main_log(
            reader, coder, batch, name, schema.conventions, are_clicks
        )

        file = "'clicks'" if are_clicks and schema.conventions.click_file else "'events'"
        if schema.behaviour_events:
            table, is_behaviour = mark_behaviour(db, table, coder)
            file = f"if({is_behaviour}, 'behaviour', {file})"
        elif schema.labelled:
            table = with_unclicked_impressions(db, table, coder)
        self._add(reader, table, file, time_format)

    def _add(self, reader: Reader, table: Table, file: str, time_format: str) -> None:
        """Writes a table's rows as one part of `rows`. `file` is the SQL of that column."""
        coder = self.coder
        data = replace(coder.data, time_format=time_format)
        table, _ = with_times(reader.db, table, data, coder.store.schema.time_format)
        cells = self._cells(table)
        number = table.find(_ROW_NUMBER, "the journal") or "NULL"
        part = len(self._parts)
        has_lists = coder.store.schema.conventions.item_separator
        select = {
            "given": f"{number}::BIGINT",
            "line": f"[{part}, {'list_number' if has_lists else 0}]::BIGINT[]",
            "file": file,
            "kind": self._kind_sql(table),
            "time": "time",
            "positives": self._positives_sql(cells),
            "part": str(part),
        }
        select |= {column: f"({text})::VARCHAR" for column, text in cells.items()}
        self._parts.append(literal(self._scratch / f"part_{part}.parquet"))
        _write_part(reader.db, table, select, self._parts[-1])

    def _add_column(self, name: str) -> str:
        new_column = f"c{len(self.names)}"
        column = self._column_by_plain_name.setdefault(plain_name(name), new_column)
        self.names.setdefault(column, name)
        return column

    def _cells(self, table: Table) -> dict[str, str]:
        """Returns SQL for each of a table's columns, under the name that the run's main log has."""
        coder = self.coder
        data = coder.data
        run_names = [data.columns[role] for role in NAMED_ROLES]
        by_name = {name: table.find(name, "data.columns") for name in run_names if name}
        if coder.store.labelled:
            label = table.find(main_label_name(table, coder), "data.columns.label")
            by_name[coder.store.schema.label_column] = label
        if coder.store.schema.has_requests:
            # This reads a placeholder as no id. Rows without one are a request by user and time.
            request = request_sql(table, data, required=False)
            by_name[data.columns.request] = request or "NULL"
        cells = {self._add_column(name): text for name, text in by_name.items() if text}

        # A column that stood in for one of the run's is left out, as are those that are used up.
        other_names = [*STANDARD_NAMES.values()]
        for role in NAMED_ROLES:
            other_names += [data.behaviour[role], data.clicks[role]]
        stand_ins = [table.column(name, "data.columns") for name in other_names if name]
        used_up = {
            plain_name(name) for name in (_ROW_NUMBER, IS_BEHAVIOUR, data.columns.shown_items)
        }
        for column in table.columns:
            has_stood_in = column in stand_ins and column.text in by_name.values()
            if not has_stood_in and plain_name(column.name) not in used_up:
                cells.setdefault(self._add_column(column.name), column.text)
        return cells

    def _kind_sql(self, table: Table) -> str:
        coder = self.coder
        label = table.find(main_label_name(table, coder), "data.columns.label")
        if not (label and coder.store.schema.conventions.click_rows):
            return "''"
        return f"""CASE WHEN {label_sql(label, coder.data.label)} = 1 THEN 'click'
            WHEN {is_impression_sql(table, coder.data)} THEN ''
            ELSE coalesce(lower({label}), '') END"""

    def _positives_sql(self, cells: dict[str, str]) -> str:
        store = self.coder.store
        labels = [self.column(name) for name in (store.schema.label_column, *store.outcomes)]
        names = [
            f"if({label_sql(text, self.coder.data.label)} = 1, '{column}', NULL)"
            for column, text in cells.items()
            if column in labels
        ]
        return f"list_filter([{', '.join(names)}]::VARCHAR[], lambda name: name IS NOT NULL)"


def _write_part(db: Connection, table: Table, select: dict[str, str], path: str) -> None:
    columns = ", ".join(f"{text} AS {name}" for name, text in select.items())
    db.execute(f"CREATE TABLE part AS SELECT {columns} FROM {table.relation}")
    db.execute(f"COPY (SELECT *, rowid AS place FROM part) TO {path}")


def _numbered(calls: Iterable[Call]) -> Iterator[Call]:
    """Yields the calls with a number in each row, since batches do not keep the rows' order."""
    numbers = count()
    for call in calls:
        events = [row | {_ROW_NUMBER: next(numbers)} for row in call.events]
        clicks = [row | {_ROW_NUMBER: next(numbers)} for row in call.clicks]
        yield Call(call.number, events, clicks)
