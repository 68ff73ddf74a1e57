"""These checks look for signs that a prepared log is wrong, or was misread.

Each check takes the data set and yields its warnings. The dry run, the start of training and the
report all show them.
"""

from bst_jax.data.batches.dataset import Dataset
from bst_jax.reports.log_checks import events, histories, leaks, values

_CHECKS = (
    events.missing_labels,
    events.file_order,
    events.implausible_times,
    events.repeated_rows,
    values.dominant_ids,
    values.damaged_ids,
    values.unknown_items,
    values.misread_features,
    histories.empty_or_unknown,
    leaks.targets_in_histories,
    leaks.leaking_features,
)


def log_warnings(dataset: Dataset) -> list[str]:
    """Returns what seems wrong with the log. Each warning names a config key to check."""
    return [warning for check in _CHECKS for warning in check(dataset)]
