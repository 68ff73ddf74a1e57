"""Refusing an update's log whose ids or columns no longer mean what the earlier run's did.

Logs differ in how fast their ids turn over. So the yardstick is the earlier log itself: how much
of its last tenth was known from the rest.
"""

import math
from collections.abc import Iterator, Sequence

from bst_jax.core.errors import UserError
from bst_jax.data.features import Feature
from bst_jax.data.reading.id_spellings import respelt
from bst_jax.data.reading.log import Log
from bst_jax.data.reading.spelling import LIST_GAP, LIST_JOINER, is_literal
from bst_jax.data.reading.sql import Connection, first_row, literal
from bst_jax.data.reading.times import describe
from bst_jax.data.store.events import EventStore
from bst_jax.settings import DataSettings

Change = tuple[str, str]  # a column, and what has become of it
FEWEST_ROWS, SAMPLE_ROWS = 20, 100_000
STEADY = 0.7  # Where the earlier log knew less of its last tenth, new values are no sign.
KNOWN_VALUES, KNOWN_PAIRS = 0.05, 0.5  # Below these shares, a steady column has changed.
OTHER_UNIT = 10  # times the outermost bucket edges


def refuse_changed_meaning(
    db: Connection, log: Log, parent: EventStore, data: DataSettings
) -> None:
    """Holds the log's older rows against `earlier_events`, and then its first newer ones."""
    db.execute("""CREATE TABLE tenth AS
        SELECT approx_quantile(time, 0.9) AS start FROM earlier_events""")
    db.execute("CREATE VIEW older AS FROM earlier_events WHERE time < (FROM tenth)")
    db.execute("CREATE VIEW latest AS FROM earlier_events WHERE time >= (FROM tenth)")
    db.execute("""CREATE VIEW first_half AS FROM earlier_events
        WHERE time < (SELECT approx_quantile(time, 0.5) FROM earlier_events)""")
    end = parent.schema.end
    for side in ("<=", ">"):
        db.execute(f"""CREATE OR REPLACE TABLE probe AS FROM events WHERE time {side} {end}
            ORDER BY time, position LIMIT {SAMPLE_ROWS}""")
        for column, change in (*_changed_ids(db, data), *_changed_columns(db, log, parent)):
            if not is_literal(column, data):
                raise UserError(
                    f"{log.name} does not go on from the log of train.init_from: {change}. Write "
                    "it as that log was written, or train from the start without train.init_from. "
                    f"If the column does mean what it did, list {column} in data.literal_values."
                )
    if not parent.schema.ready_made:
        _refuse_another_past(db, log, parent)


def _changed_ids(db: Connection, data: DataSettings) -> Iterator[Change]:
    user, item = data.columns.user, data.columns.item
    own = [_known(db, "probe", "earlier_events", key) for key in ("user_id", "item_id")]
    swapped = "(SELECT item_id AS user_id, user_id AS item_id FROM earlier_events)"
    crossed = [_known(db, "probe", swapped, key) for key in ("user_id", "item_id")]
    if min(crossed) > max(min(own) + 0.1, 0.5) and sum(crossed) > sum(own) + 0.1:
        yield user, f"the columns {user!r} and {item!r} are swapped, to judge by their ids"
    for key, column, known in zip(("user_id", "item_id"), (user, item), own, strict=True):
        said = f"the ids in {column!r} are not the earlier run's"
        if spellings := respelt(db, key, "probe", "earlier_events"):
            now, was = spellings
            yield column, f"{said}, which has {was!r} where this log has {now!r}"
        elif known < KNOWN_VALUES and _known(db, "latest", "older", key) >= STEADY:
            yield column, f"{said}: {_examples(db, key)}"


def _changed_columns(db: Connection, log: Log, parent: EventStore) -> Iterator[Change]:
    for feature in log.homes:
        column, field = feature.column, feature.field
        said = f"the column {column!r} has changed its meaning"
        if feature.kind == "numeric":
            if change := _other_unit(db, feature, parent.schema.fields[field].edges):
                yield column, f"{said}, or its unit: {change}"
            elif _is_in_other_order(db, feature):
                yield column, f"{said}: the known {feature.scope}s have unrelated values"
        elif feature.kind == "categorical" and _describes_otherwise(db, feature):
            yield column, f"{said}: most known {feature.scope}s have other values"
        elif not feature.is_vector and _has_other_values(db, field):
            yield column, f"{said}: {_examples(db, field)}"
    rates = "SELECT avg(label), count(*) FROM {} HAVING count(*) >= " + str(FEWEST_ROWS)
    was, now = (first_row(db, rates.format(rows)) for rows in ("latest", "probe"))
    if was and now and abs(was[0] - now[0]) > 0.35 + min(was[1], now[1]) ** -0.5:
        shares = f"{now[0]:.0%} of its rows are positive, against {was[0]:.0%} before"
        yield log.label_column, f"the column {log.label_column!r} has changed its meaning: {shares}"


def _describes_otherwise(db: Connection, feature: Feature) -> bool:
    if feature.scope == "context":
        return False
    field, owner = feature.field, f"{feature.scope}_id"
    described = f"(FROM earlier_events WHERE {field} != '')"
    now = f"(FROM probe SEMI JOIN {described} USING ({owner}) WHERE {field} IS NOT NULL)"
    before, pair = f"(FROM latest SEMI JOIN older USING ({owner}))", f"{owner}, {field}"
    # A flag, such as a sale's, may well change for most.
    is_flag = first_row(db, f"SELECT count(DISTINCT {field}) <= 2 FROM latest")[0]
    changed = _known(db, now, "earlier_events", pair) < (KNOWN_VALUES if is_flag else KNOWN_PAIRS)
    return changed and _known(db, before, "older", pair) >= STEADY


def _has_other_values(db: Connection, field: str) -> bool:
    """One or two new values may be a new month, and values that came and went may go again."""
    split = f"unnest(string_split({field}, {literal(LIST_JOINER)})) AS value"
    now, earlier, latest, early = (
        f"(FROM (SELECT {split} FROM {rows}) WHERE value != {literal(LIST_GAP)})"
        for rows in ("probe", "earlier_events", "latest", "first_half")
    )
    return (
        first_row(db, f"SELECT count(DISTINCT value) FROM {now}")[0] > 2
        and _known(db, now, earlier, "value") < KNOWN_VALUES
        and _known(db, latest, early, "value") >= STEADY
    )


def _is_in_other_order(db: Connection, feature: Feature) -> bool:
    """Prices may all rise, but the dear items stay dear."""

    def rank_correlation(*tables: str) -> float:
        key, number = f"{feature.scope}_id", f"try_cast({feature.field} AS DOUBLE)"
        one, other = (f"(SELECT {key}, avg({number}) AS x FROM {t} GROUP BY 1)" for t in tables)
        query = f"""SELECT corr(a, b) FROM (SELECT rank() OVER (ORDER BY one.x) AS a,
                rank() OVER (ORDER BY other.x) AS b
            FROM {one} AS one JOIN {other} AS other USING ({key}) WHERE one.x + other.x NOT NULL)
            HAVING count(*) >= 12 AND count(DISTINCT b) > 4"""
        return (first_row(db, query) or (math.nan,))[0]

    return (
        feature.scope != "context"
        and rank_correlation("probe", "earlier_events") < 0.4
        and rank_correlation("latest", "older") > 0.9
    )


def _other_unit(db: Connection, feature: Feature, edges: Sequence[float]) -> str:
    number = f"try_cast({feature.field} AS DOUBLE)"
    query = f"SELECT median({number}) FROM probe HAVING count({number}) >= {FEWEST_ROWS}"
    if len(edges) < 4 or edges[0] <= 0 or not (found := first_row(db, query)):
        return ""
    if found[0] > OTHER_UNIT * edges[-1] or 0 < found[0] < edges[0] / OTHER_UNIT:
        return f"its median is {found[0]:g}, and most values were {edges[0]:g} to {edges[-1]:g}"
    return ""


def _refuse_another_past(db: Connection, log: Log, parent: EventStore) -> None:
    """With shifted times or renumbered ids, each of the earlier events would count twice."""
    end = parent.schema.end
    own = f"(FROM events WHERE time < {end})"
    count, start = first_row(db, f"SELECT count(*), min(time) FROM {own}")
    if count < FEWEST_ROWS:
        return
    earlier = f"(FROM earlier_events WHERE time >= {start} AND time < {end})"
    (held,) = first_row(db, f"SELECT count(*) FROM {earlier}")
    same, flipped = first_row(
        db,
        f"""SELECT count(*), count(*) FILTER (NOT agrees) FROM (
            SELECT bool_or(own.label = earlier.label) AS agrees
            FROM {own} AS own JOIN {earlier} AS earlier USING (user_id, item_id, time)
            GROUP BY own.position)""",
    )
    # Events that merely came late repeat neither the earlier ones' ids nor their times.
    other_events = (
        held >= FEWEST_ROWS
        and 2 * same < min(count, held)
        and 0.8 < count / held < 1.25
        and max(_known(db, own, earlier, key) for key in ("user_id, item_id", "time")) > 0.8
    )
    if other_events or flipped > max(same / 4, FEWEST_ROWS):
        what = "users, items or times" if other_events else f"labels in {log.label_column!r}"
        raise UserError(
            f"{log.name} has other {what} than the log of train.init_from had before "
            f"{describe(end)} UTC, so its ids, times or columns have changed their meaning. "
            "Write it as that log was written, or train from the start without train.init_from."
        )


def _known(db: Connection, rows: str, reference: str, key: str) -> float:
    """The share of the rows whose key the reference has. NaN if they are too few to tell."""
    query = f"SELECT count(*) FROM {rows} AS own"
    (count,) = first_row(db, query)
    (known,) = first_row(db, f"{query} SEMI JOIN {reference} AS other USING ({key})")
    return known / count if count >= FEWEST_ROWS else math.nan


def _examples(db: Connection, key: str) -> str:
    now, was = (first_row(db, f"SELECT mode({key}) FROM {t}")[0] for t in ("probe", "latest"))
    return f"it has values such as {str(now)[:40]!r}, and that log had such as {str(was)[:40]!r}"
