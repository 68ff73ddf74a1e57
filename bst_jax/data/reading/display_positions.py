"""Finding the column that says where each row was shown, and the features that repeat it."""

from bst_jax.core.errors import UserError
from bst_jax.data.features import Feature, declared_crosses
from bst_jax.data.reading.requests import position_column
from bst_jax.data.reading.spelling import plain_name
from bst_jax.data.reading.sql import Connection, first_row
from bst_jax.data.reading.tables import Column, Table
from bst_jax.settings import ColumnNames, DataSettings

_KEY = "data.columns.position"
_SAMPLE_ROWS = 2000
_NUMBERS_SHARE = 0.5
_NUMBERED = r"\D*\d+\D*"  # such as "slot_3" or "3rd"


def find_positions(
    db: Connection, events: Table, data: DataSettings, features: list[Feature], has_requests: bool
) -> Column | None:
    """The column of display positions, if the log has one that holds numbers.

    A column that has only the default name may mean something else, such as a job title.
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
        for feature in features
        if plain_name(feature.column) == plain_name(column.name)
    )
    if has_other_role and not is_stated:
        return None
    numbers, numbered, example = first_row(
        db,
        f"""SELECT avg((try_cast(cell AS DOUBLE) NOT NULL)::INT),
                avg(regexp_full_match(cell, '{_NUMBERED}')::INT), min(cell)
            FROM (SELECT {column.text} AS cell FROM {events.relation}
                WHERE cell NOT NULL LIMIT {_SAMPLE_ROWS})""",
    )
    if example is None:
        return None
    if numbers > _NUMBERS_SHARE:
        return column
    # As a plain feature, such a column would make `rank` order by the position.
    is_read_as_feature = has_requests and position_features(features, column.name)
    if is_stated or (is_read_as_feature and numbered > _NUMBERS_SHARE):
        raise UserError(
            f"{events.label}, column {column.name!r}, has positions that are no numbers, such as "
            f"{example[:40]!r}. Write them as 1, 2, 3. If they are no display positions, set "
            f"{_KEY} to the column of those, or to ''."
        )
    return None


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
    """What a user may not expect when these features are dropped for the position bias."""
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


def note_on_unused(column: str) -> str:
    """The note for a declared feature that was taken for the position, and showed no bias."""
    return (
        f"The column {column!r} is not used. It was taken for the position shown, which is no "
        f"feature, but clicks do not fall with it. To use it as a feature, set {_KEY} to ''."
    )
