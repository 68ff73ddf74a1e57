"""This module finds the column that says where on the page each row was shown.

With `data.position_bias`, the model learns the position as a bias, and ranks without it. A feature
that repeats the position would undo that, so `main_log` drops the features that this module names.
"""

from bst_jax.core.errors import UserError
from bst_jax.data.features import Feature, declared_crosses
from bst_jax.data.reading.requests import position_column
from bst_jax.data.reading.spelling import plain_name
from bst_jax.data.reading.sql import Connection, first_row
from bst_jax.data.reading.tables import Column, Table
from bst_jax.settings import ColumnNames, DataSettings

_KEY = "data.columns.position"
_SAMPLE_ROWS = 2000
_MIN_NUMBER_SHARE = 0.5
_TEXT_WITH_NUMBER = r"\D*\d+\D*"  # such as "slot_3" or "3rd"


def find_positions(
    db: Connection, events: Table, data: DataSettings, features: list[Feature], has_requests: bool
) -> Column | None:
    """Returns the column of display positions, if the log has one that holds numbers.

    A column that only has the default name may mean something else, such as a job title, and is
    then passed over. One that the user has named is refused if it holds no numbers.
    """
    is_stated = data.columns.position != ColumnNames.position
    if has_requests or is_stated:
        column = position_column(events, data)
    else:  # Only in a request is a `slot` or a `rank` surely a position.
        column = events.column(ColumnNames.position, _KEY)
    if column is None:
        return None
    # A column that describes the user or the item, such as a job title, is not a display position.
    has_other_role = any(
        feature.scope != "context" or feature.field == "action"
        for feature in features
        if plain_name(feature.column) == plain_name(column.name)
    )
    if has_other_role and not is_stated:
        return None

    number_share, numbered_text_share, example = first_row(
        db,
        f"""WITH sampled_cells AS (
            SELECT {column.text} AS cell FROM {events.relation}
            WHERE cell IS NOT NULL LIMIT {_SAMPLE_ROWS})
        SELECT
            avg((try_cast(cell AS DOUBLE) IS NOT NULL)::INT),
            avg(regexp_full_match(cell, '{_TEXT_WITH_NUMBER}')::INT),
            min(cell)
        FROM sampled_cells""",
    )
    if example is None:  # The column is blank.
        return None
    if number_share > _MIN_NUMBER_SHARE:
        return column
    # As a plain feature, a column of texts like "slot_3" would let the position sway a ranking.
    is_read_as_feature = has_requests and position_features(features, column.name)
    if is_stated or (is_read_as_feature and numbered_text_share > _MIN_NUMBER_SHARE):
        raise UserError(
            f"{events.label}, column {column.name!r}, has positions that are not numbers, such as "
            f"{example[:40]!r}. Write them as 1, 2, 3. If they are not display positions, set "
            f"{_KEY} to the column of those, or to ''."
        )
    return None


def position_features(features: list[Feature], column: str) -> list[Feature]:
    """Returns those of the context features that read the positions in this column."""
    return [
        feature
        for feature in features
        if feature.scope == "context"
        and feature.field != "action"
        and not feature.holds_lists
        and plain_name(feature.column) == plain_name(column)
    ]


def notes_on_dropped_features(dropped: list[Feature], data: DataSettings) -> list[str]:
    """Returns notes on what a user may not expect when these position features are dropped.

    One is that a column such as `rank` was taken for the position. The other is that a cross with
    a dropped feature goes too.
    """
    notes = []
    for feature in dropped:
        if plain_name(feature.column) != plain_name(data.columns.position):
            notes.append(
                f"The column {feature.column!r} is read as the position shown, and not as a "
                f"feature. If it is an earlier stage's rank, set {_KEY} to the column of the "
                "positions, or to ''."
            )
    dropped_fields = {feature.field for feature in dropped}
    for declared, cross in zip(data.features.crosses, declared_crosses(data, True), strict=True):
        if dropped_fields.intersection(cross.parts):
            notes.append(
                f"The cross {declared} is left out, since the position is learned as a bias."
            )
    return notes


def note_on_unused_position(column: str) -> str:
    """Returns the note for a declared feature that was taken for the position, but has no bias."""
    return (
        f"The column {column!r} is not used. It was taken for the position shown, which is no "
        f"feature, but clicks do not fall with it. To use it as a feature, set {_KEY} to ''."
    )
