"""Merges the rows that are one event to the model, in the table that `rows.py` describes.

The rules are those of `serving/merging/repeats.py`, which works on a store's codes. The original
log's own rows are never merged with each other, since training took each of them for an event.
"""

from collections.abc import Iterable, Iterator
from itertools import chain, groupby, islice
from operator import itemgetter

import pyarrow as pa

from bst_jax.service.journal_log.rows import Rows
from bst_jax.serving.event_ids import EVENT_ID
from bst_jax.serving.given_positions import position_name

_ROWS_PER_BATCH = 65_536


def merge_repeats(rows: Rows) -> None:
    """Leaves one row for each event, at the place of its first."""
    _drop_known_ids(rows)
    if rows.coder.store.schema.conventions.click_file:
        _move_later_clicks(rows)

    names = rows.coder.data.columns
    key = ["file", "kind", "time", rows.require_column(names.user), rows.require_column(names.item)]
    rows.db.execute(f"""CREATE TABLE repeated AS
        FROM rows WHERE {" AND ".join(f"{column} IS NOT NULL" for column in key)}
        WINDOW same AS (PARTITION BY {", ".join(key)})
        QUALIFY count(*) OVER same > 1 AND count(given) OVER same > 0""")
    rows.db.execute("DELETE FROM rows WHERE id IN (SELECT id FROM repeated)")

    # Reading has a connection of its own, so that inserting does not end it.
    query = f"FROM repeated ORDER BY {', '.join(key)}, id"
    batches = rows.db.cursor().sql(query).to_arrow_reader(_ROWS_PER_BATCH)
    repeated = chain.from_iterable(batch.to_pylist() for batch in batches)
    merger = _Merger(rows)
    groups = groupby(repeated, itemgetter(*key))
    events = chain.from_iterable(merger.events(group) for _, group in groups)
    for batch in _in_batches(events):
        rows.db.from_arrow(pa.Table.from_pylist(batch, batches.schema)).insert_into("rows")


def _drop_known_ids(rows: Rows) -> None:
    """Drops each row with the `event_id` of an earlier one. A list's items all have one `given`."""
    if event_id := rows.column(EVENT_ID):
        rows.db.execute(f"""DELETE FROM rows WHERE id IN (
            SELECT id FROM rows WHERE {event_id} IS NOT NULL AND given IS NOT NULL
            QUALIFY given > min(given) OVER (PARTITION BY {event_id}))""")


def _move_later_clicks(rows: Rows) -> None:
    """Moves a positive event among the clicks, if its request has shown its item earlier."""
    names = rows.coder.data.columns
    request = rows.column(names.request)
    if not request:
        return
    key = [request, rows.require_column(names.user), rows.require_column(names.item)]
    rows.db.execute(f"""UPDATE rows SET file = 'clicks' WHERE id IN (
        SELECT id FROM rows WHERE file = 'events' AND {request} IS NOT NULL
        QUALIFY given IS NOT NULL AND len(positives) > 0
            AND time > min(time) OVER (PARTITION BY {", ".join(key)}))""")


class _Merger:
    """A `_Merger` finds the events among some rows that agree in user, item, time and kind."""

    def __init__(self, rows: Rows) -> None:
        coder = rows.coder
        schema = coder.store.schema
        names = []
        if schema.has_requests:
            names.append(coder.data.columns.request)
        if schema.position_bias:
            names.append(position_name(schema, coder.data))
        self._telling_columns = [rows.column(name) for name in names]
        self._action = rows.column(coder.data.columns.action)
        self._event_id = rows.column(EVENT_ID)
        self._is_labelled = schema.labelled
        self._has_click_rows = coder.store.click_lags is not None

    def events(self, group: Iterable[dict]) -> list[dict]:
        """Returns a row for each event. The given rows are in the order of their arrival."""
        events: list[dict] = []
        for row in group:
            candidates = events if row["given"] is not None else []
            known = next((event for event in candidates if self._is_same(event, row)), None)
            if known is None:
                events.append(row)
            else:
                _update(known, row)
        return events

    def _is_same(self, event: dict, row: dict) -> bool:
        is_behaviour = row["file"] == "behaviour"
        columns = list(self._telling_columns)
        if is_behaviour or not self._has_click_rows:  # A click changes its impression's action.
            columns.append(self._action)
        if is_behaviour or not self._is_labelled:  # A later label may come under another id.
            columns.append(self._event_id)
        pairs = [(event[column], row[column]) for column in columns if column]
        return all(None in (known, new) or known == new for known, new in pairs)


def _update(event: dict, repeat: dict) -> None:
    """Gives an event the cells that its repeat states, except where a label would fall."""
    kept = {"id", "given", "line", *event["positives"]} - {*repeat["positives"]}
    positives = list({*event["positives"], *repeat["positives"]})
    event |= {name: cell for name, cell in repeat.items() if cell is not None and name not in kept}
    event["positives"] = positives


def _in_batches(events: Iterator[dict]) -> Iterator[list[dict]]:
    while batch := list(islice(events, _ROWS_PER_BATCH)):
        yield batch
