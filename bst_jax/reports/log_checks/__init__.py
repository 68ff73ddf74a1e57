"""One check of a prepared log, for the dry run, the start of training and the report."""

from bst_jax.data.batches.dataset import Dataset
from bst_jax.reports.log_checks import events, histories, leaks, values

_CHECKS = (
    events.missing_labels,
    events.file_order,
    events.odd_times,
    events.repeated_rows,
    values.dominant_ids,
    values.damaged_ids,
    values.unknown_items,
    values.odd_features,
    histories.empty_or_unknown,
    leaks.targets_in_histories,
    leaks.telling_features,
)


def log_warnings(dataset: Dataset) -> list[str]:
    """What seems wrong with the log. Each warning names the key that mends it."""
    return [warning for check in _CHECKS for warning in check(dataset)]
