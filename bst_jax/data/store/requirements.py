"""This module checks that a model can be trained on a log, while the log's store is being built.

Each function raises a `UserError` that says what to change, and otherwise does nothing.

An *update* is a run that continues training an earlier run's model on a newer log. The earlier run
is named by `train.init_from`, and its store is the `parent`.
"""

from collections.abc import Iterable, Sequence

from bst_jax.core.errors import UserError
from bst_jax.data.features import Feature
from bst_jax.data.reading import times
from bst_jax.data.reading.log import Log
from bst_jax.data.reading.sources import LogFiles
from bst_jax.data.reading.sql import Connection, first_row
from bst_jax.data.store.columns import ready_made_fields
from bst_jax.data.store.events import EventStore
from bst_jax.data.store.schema import SplitInfo
from bst_jax.data.store.splits import SPLITS, wants_test
from bst_jax.settings import DataSettings


def require_labels_for_ready_made_histories(log: Log) -> None:
    """Requires labels in a log whose rows bring their own histories."""
    if ready_made_fields(log) and not log.labelled:
        raise UserError(f"{log.name} has ready-made histories, so set data.columns.label too.")


def require_same_columns(log: Log, files: LogFiles, parent: EventStore) -> None:
    """Requires an update's log to have the inputs that the earlier run's model has learned from."""
    if files.behaviour and not parent.schema.behaviour_events:
        raise UserError(
            "train.init_from has learned from no log of behaviour. Unset data.behaviour_path, or "
            "train from the start."
        )
    if parent.schema.shows_lists and "request" not in log.extras:
        raise UserError(
            f"train.init_from has learned from requests, and {log.name} has no column for them. "
            "Set data.columns.request, or train from the start."
        )
    if parent.schema.position_bias and "shown" not in log.extras:
        raise UserError(
            f"train.init_from has learned from the positions in {parent.schema.position_column!r}, "
            f"and {log.name} has none. Set data.columns.position, or train from the start."
        )
    log_columns = _column_descriptions(log.feature_tables, log.labelled)
    parent_columns = _column_descriptions(parent.features, parent.labelled)
    differences = sorted(log_columns ^ parent_columns)
    if differences:
        raise UserError(
            f"{log.name} and the log of train.init_from differ in: {', '.join(differences)}. Give "
            "both the same columns, or train from the start. To ignore a label that the earlier "
            "run ignored, set data.columns.label=''."
        )


def _column_descriptions(features: Iterable[Feature], labelled: bool) -> set[str]:
    descriptions = {f"{feature.field} ({feature.kind})" for feature in features}
    if labelled:
        descriptions.add("label")
    return descriptions


def require_filled_splits(
    splits: dict[str, SplitInfo], log: Log, data: DataSettings, trained_until: int | None
) -> None:
    """Requires rows in training and validation, and also in test if the settings ask for one."""
    needs_test = wants_test(data.split) and "split" not in log.extras
    required = SPLITS if needs_test else ("train", "valid")
    empty = [name for name in required if name not in splits]
    if not empty:
        return
    event_count = sum(split.events for split in splits.values())
    start = min(split.start for split in splits.values())
    end = max(split.end for split in splits.values())
    message = (
        f"{log.name}: the {empty[0]} split is empty. The log has {event_count:,} events, from "
        f"{times.format_time(start)} to {times.format_time(end)} UTC."
    )
    if trained_until is not None:
        message += (
            f" train.init_from has trained on those up to {times.format_time(trained_until)},"
            " and only newer ones can be held out."
        )
    raise UserError(f"{message} Change data.split, or give a longer log.")


def require_both_classes(
    db: Connection, splits: dict[str, SplitInfo], log: Log, outcomes: Sequence[str]
) -> None:
    """Requires both classes of the main label in every split, and of each label in training.

    `outcomes` names the labels if there are several, and the main one comes first.
    """
    for name, split in splits.items():
        if log.labelled and split.positives in (0, split.events):
            raise UserError(
                f"{log.name}: every row of the {name} split has the label "
                f"{int(split.positives > 0)}, and both classes are needed. Change data.split or "
                "data.label; for a log of positives alone, set data.columns.label=''."
            )
    if not outcomes:
        return

    # The check above counts a row whose main label is missing as negative. That label picks the
    # checkpoint, so every split also needs a row in which it really is 0.
    query = "SELECT split FROM split_events GROUP BY split HAVING count_if(outcome_0 = 0) = 0"
    without_zeros = first_row(db, query)
    if without_zeros:
        raise UserError(
            f"{log.name}: no row of the {SPLITS[without_zeros[0]]} split has a 0 in "
            f"{outcomes[0]!r}. Put a column with both classes first in data.columns.labels."
        )
    for number, name in enumerate(outcomes):
        query = f"SELECT DISTINCT outcome_{number} FROM split_events WHERE split = 0"
        missing_classes = {0, 1} - {value for (value,) in db.execute(query).fetchall()}
        if missing_classes:
            raise UserError(
                f"{log.name}: no training row has the label {max(missing_classes)} in {name!r}. "
                "The rule in data.label applies to every column of data.columns.labels: mend it, "
                "or leave this one out."
            )
