"""This module refuses an update whose ids or columns no longer mean what the earlier run's did.

An *update* is a run that continues training an earlier run's model on a newer log. Renumbered ids
or a price in another currency would train without an error, and ruin the model. So a sample of the
new log is compared with the events in the earlier run's store, the *parent*.

Logs differ in how fast their values turn over: new headlines are normal, and new countries are not.
The yardstick is therefore the earlier log itself. A column is *steady* if most values in that log's
last tenth were known from the rest of it. Unknown values count as a change only in such a column.

The checks read these DuckDB relations:

    probe             a sample of the new log's rows
    parent_events     the events that the earlier run was trained or scored on
    distinct_events   as few of them as have all their ids and values, which is quicker to search
    latest, older     their last tenth by time, and the nine tenths before it
    first_half        their first half by time
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bst_jax.core.errors import UserError
from bst_jax.data.features import Feature
from bst_jax.data.reading.id_spellings import find_respelt_id
from bst_jax.data.reading.log import Log
from bst_jax.data.reading.spelling import LIST_GAP, LIST_JOINER, is_literal
from bst_jax.data.reading.sql import Connection, first_row, literal
from bst_jax.data.reading.times import format_time
from bst_jax.data.store.events import EventStore, evenly_sampled
from bst_jax.settings import DataSettings

_MIN_ROWS = 20  # With fewer rows than this, a check draws no conclusion.
_PROBE_ROWS = 100_000
_STEADY_SHARE = 0.7  # A column is steady if this share of `latest` was known.
# A steady column has changed if less than this share of the probe's values is known,
_MIN_KNOWN_VALUES = 0.05
# or if less than this share of the known users or items still has a value that it had before.
_MIN_KNOWN_PAIRS = 0.5
_UNIT_FACTOR = 10  # A median this many times beyond the outermost bucket edges is in another unit.
_MAX_LABEL_RATE_CHANGE = 0.35  # The share of positives may move this far, as from 10% to 45%.


class _Change(NamedTuple):
    """A `_Change` is a column that has changed its meaning, with the evidence for the message."""

    column: str
    description: str


def refuse_changed_meaning(
    db: Connection, log: Log, parent: EventStore, data: DataSettings
) -> None:
    """Raises a `UserError` if the log is not consistent with the log of its parent store.

    It probes the rows that lie within the earlier log's period, and then the first newer ones. A
    column that is listed in `data.literal_values` is not refused.
    """
    _create_earlier_views(db, parent)
    for comparison in ("<=", ">"):
        db.execute(f"""CREATE OR REPLACE TABLE probe AS
            FROM events WHERE time {comparison} {parent.schema.end}
            ORDER BY time, row_index LIMIT {_PROBE_ROWS}""")
        if not first_row(db, "FROM probe LIMIT 1"):
            continue
        changes = [
            *_changed_ids(db, data),
            *_changed_features(db, log, parent),
            *_changed_label(db, log),
        ]
        for column, description in changes:
            if not is_literal(column, data):
                raise UserError(
                    f"{log.name} does not go on from the log of train.init_from: {description}. "
                    "Write it as that log was written, or train from the start without "
                    "train.init_from. If the column does mean what it did, "
                    f"list {column} in data.literal_values."
                )
    if not parent.schema.ready_made:
        _refuse_rewritten_events(db, log, parent)


def _create_earlier_views(db: Connection, parent: EventStore) -> None:
    times = evenly_sampled(parent.times[parent.example_flags()])
    middle, last_tenth = np.quantile(times, [0.5, 0.9], method="higher")
    db.execute(f"CREATE VIEW older AS FROM parent_events WHERE time < {last_tenth}")
    db.execute(f"CREATE VIEW latest AS FROM parent_events WHERE time >= {last_tenth}")
    db.execute(f"CREATE VIEW first_half AS FROM parent_events WHERE time < {middle}")


def _changed_ids(db: Connection, data: DataSettings) -> Iterator[_Change]:
    """Yields the id columns that are swapped, are spelled differently, or hold other ids."""
    columns = {"user_id": data.columns.user, "item_id": data.columns.item}
    known_shares = {key: _known_share(db, "probe", "distinct_events", key) for key in columns}
    if _ids_are_swapped(db, known_shares):
        both = f"{data.columns.user!r} and {data.columns.item!r}"
        yield _Change(data.columns.user, f"the columns {both} are swapped, to judge by their ids")

    for key, column in columns.items():
        finding = f"the ids in {column!r} are not the earlier run's"
        spellings = find_respelt_id(db, key, "probe", "distinct_events")
        if spellings:
            new, old = spellings
            yield _Change(column, f"{finding}, which has {old!r} where this log has {new!r}")
        elif known_shares[key] < _MIN_KNOWN_VALUES and _is_steady(db, "latest", "older", key):
            yield _Change(column, f"{finding}: {_typical_values(db, key)}")


def _ids_are_swapped(db: Connection, known_shares: dict[str, float]) -> bool:
    """Returns whether clearly more of the probe's ids are known if its two id columns swap.

    Where users and items are both numbered from 1, any new user has the id of a known item. So
    unknown ids count only in a column that is steady.
    """
    swapped = "(SELECT item_id AS user_id, user_id AS item_id FROM distinct_events)"
    swapped_shares = [_known_share(db, "probe", swapped, key) for key in known_shares]
    margin = 0.1
    gains_in_all = sum(swapped_shares) > sum(known_shares.values()) + margin
    if not (gains_in_all and min(swapped_shares) > 0.5):
        return False
    return any(
        share + margin < min(swapped_shares) and _is_steady(db, "latest", "older", key)
        for key, share in known_shares.items()
    )


def _changed_features(db: Connection, log: Log, parent: EventStore) -> Iterator[_Change]:
    """Yields the features whose values do not fit the earlier ones."""
    for feature in log.feature_tables:
        column = feature.column
        finding = f"the column {column!r} has changed its meaning"
        known_ids = f"known {feature.scope}s"
        if feature.kind == "numeric":
            unit_change = _unit_change(db, feature, parent.schema.fields[feature.field].edges)
            if unit_change:
                yield _Change(column, f"{finding}, or its unit: {unit_change}")
            elif _has_unrelated_numbers(db, feature):
                yield _Change(column, f"{finding}: the {known_ids} have unrelated values")
        elif feature.kind == "categorical" and _has_reassigned_values(db, feature):
            yield _Change(column, f"{finding}: most {known_ids} have other values")
        elif not feature.is_vector and _has_unknown_values(db, feature.field):
            yield _Change(column, f"{finding}: {_typical_values(db, feature.field)}")


def _changed_label(db: Connection, log: Log) -> Iterator[_Change]:
    """Yields the label's column if the share of positives has jumped, as when 0 and 1 swap."""
    rate_query = "SELECT avg(label), count(*) FROM {} HAVING count(*) >= {}"
    old = first_row(db, rate_query.format("latest", _MIN_ROWS))
    new = first_row(db, rate_query.format("probe", _MIN_ROWS))
    if not (old and new):
        return
    old_rate, old_count = old
    new_rate, new_count = new
    sampling_error = min(old_count, new_count) ** -0.5
    if abs(old_rate - new_rate) > _MAX_LABEL_RATE_CHANGE + sampling_error:
        column = log.label_column
        rates = f"{new_rate:.0%} of its rows are positive, against {old_rate:.0%} before"
        yield _Change(column, f"the column {column!r} has changed its meaning: {rates}")


def _has_reassigned_values(db: Connection, feature: Feature) -> bool:
    """Returns whether most known users or items have a value now that they never had before."""
    if feature.scope == "context":
        return False
    field = feature.field
    key = f"{feature.scope}_id"
    pair = f"{key}, {field}"
    earlier_with_value = f"(FROM distinct_events WHERE {field} != '')"
    probe = f"(FROM probe SEMI JOIN {earlier_with_value} USING ({key}) WHERE {field} IS NOT NULL)"
    # A flag, such as "on sale", may well change for most items. So it counts as reassigned only if
    # nearly all of them have changed.
    (is_flag,) = first_row(db, f"SELECT count(DISTINCT {field}) <= 2 FROM latest")
    min_share = _MIN_KNOWN_VALUES if is_flag else _MIN_KNOWN_PAIRS
    has_changed = _known_share(db, probe, "distinct_events", pair) < min_share
    latest = f"(FROM latest SEMI JOIN older USING ({key}))"
    return has_changed and _is_steady(db, latest, "older", pair)


def _has_unknown_values(db: Connection, field: str) -> bool:
    """Returns whether nearly all of a steady field's values are new. Lists are split first."""

    def values_in(relation: str) -> str:
        value = f"unnest(string_split({field}, {literal(LIST_JOINER)})) AS value"
        return f"(FROM (SELECT {value} FROM {relation}) WHERE value != {literal(LIST_GAP)})"

    (distinct_count,) = first_row(db, f"SELECT count(DISTINCT value) FROM {values_in('probe')}")
    if distinct_count <= 2:  # One or two new values may just be a new month.
        return False
    known_share = _known_share(db, values_in("probe"), values_in("distinct_events"), "value")
    # Some columns replace their values every so often. So the field counts as steady only if the
    # earlier log's latest values were already in use in its first half.
    return known_share < _MIN_KNOWN_VALUES and _is_steady(
        db, values_in("latest"), values_in("first_half"), "value"
    )


def _has_unrelated_numbers(db: Connection, feature: Feature) -> bool:
    """Returns whether a numeric feature ranks the known users or items differently than before.

    Prices may all rise, but the expensive items stay the expensive ones.
    """
    return (
        feature.scope != "context"
        and _rank_correlation(db, feature, "probe", "parent_events") < 0.4
        and _rank_correlation(db, feature, "latest", "older") > 0.9
    )


def _rank_correlation(db: Connection, feature: Feature, one: str, other: str) -> float:
    """Returns the rank correlation between the users' or items' mean values in two relations.

    It is NaN if the relations share too few of them, or if the values hardly differ.
    """
    key = f"{feature.scope}_id"
    means = f"SELECT {key}, avg(try_cast({feature.field} AS DOUBLE)) AS x FROM {{}} GROUP BY 1"
    ranks = f"""SELECT rank() OVER (ORDER BY one.x) AS a, rank() OVER (ORDER BY other.x) AS b
        FROM ({means.format(one)}) AS one JOIN ({means.format(other)}) AS other USING ({key})
        WHERE one.x + other.x IS NOT NULL"""
    query = f"SELECT corr(a, b) FROM ({ranks}) HAVING count(*) >= 12 AND count(DISTINCT b) > 4"
    row = first_row(db, query)
    return row[0] if row else math.nan


def _unit_change(db: Connection, feature: Feature, edges: Sequence[float]) -> str:
    """Describes how the probe's median lies far outside the earlier bucket edges, or returns ""."""
    if len(edges) < 4 or edges[0] <= 0:  # A ratio says something only of varied positive numbers.
        return ""
    number = f"try_cast({feature.field} AS DOUBLE)"
    row = first_row(db, f"SELECT median({number}) FROM probe HAVING count({number}) >= {_MIN_ROWS}")
    if not row:
        return ""
    (median,) = row
    if median > _UNIT_FACTOR * edges[-1] or 0 < median < edges[0] / _UNIT_FACTOR:
        return f"its median is {median:g}, and most values were {edges[0]:g} to {edges[-1]:g}"
    return ""


def _refuse_rewritten_events(db: Connection, log: Log, parent: EventStore) -> None:
    """Refuses a log that covers some of the earlier period again, but with other events or labels.

    With shifted times or renumbered ids, each of the earlier events would count twice.
    """
    end = parent.schema.end
    logged = f"(FROM events WHERE time < {end})"
    logged_count, start = first_row(db, f"SELECT count(*), min(time) FROM {logged}")
    if logged_count < _MIN_ROWS:
        return
    earlier = f"(FROM parent_events WHERE time >= {start} AND time < {end})"
    (earlier_count,) = first_row(db, f"SELECT count(*) FROM {earlier}")
    shared_count, flipped_count = first_row(
        db,
        f"""SELECT count(*), count(*) FILTER (NOT agrees) FROM (
            SELECT bool_or(logged.label = earlier.label) AS agrees
            FROM {logged} AS logged JOIN {earlier} AS earlier USING (user_id, item_id, time)
            GROUP BY logged.row_index)""",
    )
    # Rewritten events are about as many as the earlier ones, and still repeat either their ids or
    # their times. Events that merely came late repeat neither.
    keys = ("user_id, item_id", "time")
    has_other_events = (
        earlier_count >= _MIN_ROWS
        and shared_count < min(logged_count, earlier_count) / 2
        and 0.8 < logged_count / earlier_count < 1.25
        and any(_known_share(db, logged, earlier, key) > 0.8 for key in keys)
    )
    has_other_labels = flipped_count > max(shared_count / 4, _MIN_ROWS)
    if has_other_events or has_other_labels:
        what = "users, items or times" if has_other_events else f"labels in {log.label_column!r}"
        raise UserError(
            f"{log.name} has other {what} than the log of train.init_from had before "
            f"{format_time(end)} UTC, so its ids, times or columns have changed their meaning. "
            "Write it as that log was written, or train from the start without train.init_from."
        )


def _known_share(db: Connection, rows: str, reference: str, key: str) -> float:
    """Returns the share of the rows whose key occurs in the reference.

    It is NaN if the rows are too few to tell, so that every comparison with it is False.
    """
    count_query = f"SELECT count(*) FROM {rows} AS checked"
    (row_count,) = first_row(db, count_query)
    if row_count < _MIN_ROWS:
        return math.nan
    (known_count,) = first_row(db, f"{count_query} SEMI JOIN {reference} AS other USING ({key})")
    return known_count / row_count


def _is_steady(db: Connection, later_rows: str, earlier_rows: str, key: str) -> bool:
    """Returns whether most of the earlier log's later rows had a key that was known by then."""
    return _known_share(db, later_rows, earlier_rows, key) >= _STEADY_SHARE


def _typical_values(db: Connection, key: str) -> str:
    """Describes a column's commonest value in the new log and in the earlier one."""
    (new,) = first_row(db, f"SELECT mode({key}) FROM probe")
    (old,) = first_row(db, f"SELECT mode({key}) FROM latest")
    return f"it has values such as {str(new)[:40]!r}, and that log had such as {str(old)[:40]!r}"
