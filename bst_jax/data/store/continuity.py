"""Refusing an update's log whose ids or columns no longer mean what the earlier run's did.

Logs differ in how fast their ids turn over. So the yardstick is the earlier log itself: how much
of its last tenth was known from the rest.
"""

from collections.abc import Iterator

from bst_jax.data.features import Feature
from bst_jax.data.reading.log import Log
from bst_jax.data.reading.sql import Connection, first_row
from bst_jax.data.reading.times import describe
from bst_jax.data.store.events import EventStore
from bst_jax.errors import UserError
from bst_jax.settings import DataSettings

FEWEST_ROWS, SAMPLE_ROWS = 20, 100_000
STEADY = 0.7  # Where the earlier log knew less of its last tenth, new values are no sign.
KNOWN_VALUES, KNOWN_PAIRS = 0.05, 0.5  # Below these shares, a steady column has changed.
OTHER_UNIT = 10  # times the outermost bucket edges
_BARE = "ltrim(regexp_replace(lower(id), '[^\\pL\\pN]', '', 'g'), '0')"


def refuse_changed_meaning(
    db: Connection, log: Log, parent: EventStore, data: DataSettings
) -> None:
    """Holds the log's older rows against `earlier_events`, and then its first newer ones."""
    db.execute("""CREATE TABLE tenth AS
        SELECT approx_quantile(time, 0.9) AS start FROM earlier_events""")
    db.execute("CREATE VIEW older AS FROM earlier_events WHERE time < (FROM tenth)")
    db.execute("CREATE VIEW latest AS FROM earlier_events WHERE time >= (FROM tenth)")
    for side in ("<=", ">"):
        db.execute(f"""CREATE OR REPLACE TABLE probe AS FROM events WHERE time {side} {parent.end}
            ORDER BY time, position LIMIT {SAMPLE_ROWS}""")
        for change in (*_changed_ids(db, data), *_changed_columns(db, log, parent)):
            raise UserError(
                f"{log.name} does not go on from the log of train.init_from: {change}. Write it "
                "as that log was written, or train from the start without train.init_from."
            )
    if not parent.facts["ready_made"]:
        _refuse_another_past(db, log, parent)


def _changed_ids(db: Connection, data: DataSettings) -> Iterator[str]:
    user, item = data.columns.user, data.columns.item
    own = [_known(db, "probe", "earlier_events", key) for key in ("user_id", "item_id")]
    swapped = "(SELECT item_id AS user_id, user_id AS item_id FROM earlier_events)"
    crossed = [_known(db, "probe", swapped, key) for key in ("user_id", "item_id")]
    if min(crossed) > max(min(own) + 0.1, 0.5) and sum(crossed) > sum(own) + 0.1:
        yield (
            f"the columns {user!r} and {item!r} are swapped, since its users are that log's items "
            "and its items that log's users"
        )
    for key, column, known in zip(("user_id", "item_id"), (user, item), own, strict=True):
        said = f"the ids in {column!r} are not the earlier run's"
        if respelt := _respelt(db, key):
            yield f"{said}, which has {respelt[1][:40]!r} where this log has {respelt[0][:40]!r}"
        elif known < KNOWN_VALUES and _known(db, "latest", "older", key) >= STEADY:
            yield f"{said}: {_examples(db, key)}"


def _respelt(db: Connection, key: str) -> tuple | None:
    """A new id and its earlier form, if many differ only in case, signs and leading zeros."""
    ids = f"SELECT id, {_BARE} AS bare FROM (SELECT DISTINCT {key} AS id FROM {{}})"
    return first_row(
        db,
        f"""WITH own AS ({ids.format("probe")}), known AS ({ids.format("earlier_events")})
        SELECT min(new.id), arg_min(gone.id, new.id)
        FROM (FROM own ANTI JOIN known USING (id)) AS new
        JOIN (FROM known ANTI JOIN own USING (id)) AS gone USING (bare)
        HAVING count(*) >= greatest(3, 0.1 * (SELECT count(*) FROM own))
            AND (SELECT count(DISTINCT bare) > 0.99 * count(*) FROM known)""",
    )


def _changed_columns(db: Connection, log: Log, parent: EventStore) -> Iterator[str]:
    for feature in log.homes:
        said = f"the column {feature.column!r} has changed its meaning"
        if feature.kind == "numeric":
            if change := _other_unit(db, feature, parent.facts["fields"][feature.field]["edges"]):
                yield f"{said}, or its unit: {change}"
        elif feature.kind == "categorical" and _has_other_values(db, feature):
            yield f"{said}: {_examples(db, feature.field)}"
    rates = "SELECT avg(label) FROM {} HAVING count(*) >= " + str(FEWEST_ROWS)
    was, now = (first_row(db, rates.format(rows)) for rows in ("latest", "probe"))
    if was and now and abs(was[0] - now[0]) > 0.6:
        yield (
            f"the column {log.label_column!r} has changed its meaning: {now[0]:.0%} of its rows "
            f"are positive, against {was[0]:.0%} before"
        )


def _has_other_values(db: Connection, feature: Feature) -> bool:
    field, owner = feature.field, f"{feature.scope}_id"
    given = f"(FROM probe WHERE {field} IS NOT NULL)"
    if feature.scope != "context":
        now = f"(FROM {given} SEMI JOIN (FROM earlier_events WHERE {field} != '') USING ({owner}))"
        before = f"(FROM latest SEMI JOIN older USING ({owner}))"
        pair = f"{owner}, {field}"
        if _known(db, now, "earlier_events", pair) < KNOWN_PAIRS:
            return _known(db, before, "older", pair) >= STEADY
    # One or two new values may be a new month or campaign.
    return (
        first_row(db, f"SELECT count(DISTINCT {field}) FROM probe")[0] > 2
        and _known(db, given, "earlier_events", field) < KNOWN_VALUES
        and _known(db, "latest", "older", field) >= STEADY
    )


def _other_unit(db: Connection, feature: Feature, edges: list[float]) -> str:
    number = f"try_cast({feature.field} AS DOUBLE)"
    query = f"SELECT median({number}) FROM probe HAVING count({number}) >= {FEWEST_ROWS}"
    if len(edges) < 4 or edges[0] <= 0 or not (found := first_row(db, query)):
        return ""
    if found[0] > OTHER_UNIT * edges[-1] or 0 < found[0] < edges[0] / OTHER_UNIT:
        return f"its median is {found[0]:g}, and most values were {edges[0]:g} to {edges[-1]:g}"
    return ""


def _refuse_another_past(db: Connection, log: Log, parent: EventStore) -> None:
    """With shifted times or renumbered ids, each of the earlier events would count twice."""
    own = f"(FROM events WHERE time < {parent.end})"
    count, start = first_row(db, f"SELECT count(*), min(time) FROM {own}")
    if count < FEWEST_ROWS:
        return
    earlier = f"(FROM earlier_events WHERE time >= {start} AND time < {parent.end})"
    (held,) = first_row(db, f"SELECT count(*) FROM {earlier}")
    same, flipped = first_row(
        db,
        f"""SELECT count(*), count(*) FILTER (NOT agrees) FROM (
            SELECT bool_or(own.label = earlier.label) AS agrees
            FROM {own} AS own JOIN {earlier} AS earlier USING (user_id, item_id, time)
            GROUP BY own.position)""",
    )
    other_events = held >= FEWEST_ROWS and 2 * count > held and 2 * same < min(count, held)
    if other_events or flipped > max(same / 4, FEWEST_ROWS):
        what = "users, items or times" if other_events else f"labels in {log.label_column!r}"
        raise UserError(
            f"{log.name} has other {what} than the log of train.init_from had before "
            f"{describe(parent.end)} UTC, so its ids, times or columns have changed their meaning. "
            "Write it as that log was written, or train from the start without train.init_from."
        )


def _known(db: Connection, rows: str, reference: str, key: str) -> float:
    """The share of the rows whose key the reference has. NaN if they are too few to tell."""
    query = f"SELECT count(*) FROM {rows} AS own"
    (count,) = first_row(db, query)
    (known,) = first_row(db, f"{query} SEMI JOIN {reference} AS other USING ({key})")
    return known / count if count >= FEWEST_ROWS else float("nan")


def _examples(db: Connection, key: str) -> str:
    now, was = (first_row(db, f"SELECT mode({key}) FROM {t}")[0] for t in ("probe", "latest"))
    return f"it has values such as {str(now)[:40]!r}, and that log had such as {str(was)[:40]!r}"
