"""Finding the column that says where each row was shown, and the features that repeat it."""

from bst_jax.data.features import Feature, declared_crosses
from bst_jax.data.reading.requests import position_column
from bst_jax.data.reading.spelling import plain_name
from bst_jax.data.reading.sql import Connection, first_row
from bst_jax.data.reading.tables import Column, Table
from bst_jax.settings import ColumnNames, DataSettings

_KEY = "data.columns.position"
_SAMPLE_ROWS = 2000
_NUMBERS_SHARE = 0.5


def find_positions(
    db: Connection, events: Table, data: DataSettings, homes: dict[Feature, str], has_requests: bool
) -> Column | None:
    """The column of display positions, if the log has one that holds numbers.

    Under the default name it may mean something else, such as a user's job.
    """
    is_stated = data.columns.position != ColumnNames.position
    if has_requests or is_stated:
        column = position_column(events, data)
    else:  # Only in a list is a `slot` or a `rank` surely a position.
        column = events.column(ColumnNames.position, _KEY)
    if column is None:
        return None
    has_other_role = any(
        feature.scope != "context" or feature.field == "action"
        for feature in homes
        if plain_name(feature.column) == plain_name(column.name)
    )
    if has_other_role and not is_stated:
        return None
    (share,) = first_row(
        db,
        f"""SELECT avg((try_cast(cell AS DOUBLE) NOT NULL)::INT) FROM (SELECT {column.text} AS cell
            FROM {events.relation} WHERE cell NOT NULL LIMIT {_SAMPLE_ROWS})""",
    )
    return column if (share or 0) > _NUMBERS_SHARE else None


def position_features(features: list[Feature], column: str) -> list[Feature]:
    """Those of the context features that hold the positions in this column."""
    return [
        feature
        for feature in features
        if feature.scope == "context"
        and feature.field != "action"
        and not feature.holds_lists
        and plain_name(feature.column) == plain_name(column)
    ]


def notes_on_dropped(dropped: list[Feature], data: DataSettings) -> list[str]:
    """What a user may not expect when these features give way to the position bias."""
    notes = [
        f"The column {feature.column!r} is read as the position shown, and not as a feature. If it "
        f"is an earlier stage's rank, set {_KEY} to the column of the positions, or to ''."
        for feature in dropped
        if plain_name(feature.column) != plain_name(data.columns.position)
    ]
    fields = {feature.field for feature in dropped}
    crosses = zip(data.features.crosses, declared_crosses(data, True), strict=True)
    return notes + [
        f"The cross {declared} is left out, since the position is learned as a bias."
        for declared, cross in crosses
        if fields.intersection(cross.parts)
    ]
