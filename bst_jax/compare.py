"""This command compares finished runs with the first one, and prints each paired difference.

python -m bst_jax.compare RUN RUN... [--metric=logloss] [--split=valid]

Runs that differ only in their seed or test period are pooled into one row, as in a sweep. The test
period (`data.split.period`) says which stretch of the log a run was tested on.
"""

from pathlib import Path

from absl import flags

from bst_jax import cli
from bst_jax.config.experiments import Experiment
from bst_jax.core.errors import UserError
from bst_jax.evaluation.findings import Result
from bst_jax.evaluation.metrics import check_metric, resolve_auto
from bst_jax.reports import sweep_tables, text_tables
from bst_jax.sweeps.run_groups import Run, group_runs, paired_difference

_METRIC = flags.DEFINE_string(
    "metric", "", "Such as auc, or replay.auc. Default: the first run's train.select_by."
)
_SPLIT = flags.DEFINE_enum("split", "test", ["test", "valid"], "The rows to compare on.")
_MARGIN = flags.DEFINE_float(
    "equivalence_margin",
    Experiment.equivalence_margin,
    "A difference too small to matter.",
    lower_bound=0,
)


def main(overrides: cli.Overrides, *folders: str) -> None:
    """Runs the command on these runs' folders. The first run's group is the reference."""
    if overrides or len(folders) < 2:
        raise UserError("Give the folders of two or more finished runs, and no --config flag.")
    runs = [Run.measured(Path(folder).expanduser()) for folder in folders]
    split = _SPLIT.value

    first_train = runs[0].config.train
    metric = resolve_auto(_METRIC.value or first_train.select_by, runs[0].metrics["valid"])
    check_metric("--metric", metric, first_train.ranking_k, of_replay=True)
    for run in runs:
        run.require_metric(metric, split)

    groups = group_runs(runs, metric)
    reference, *others = groups
    rows = [_row(reference, split) | sweep_tables.comparison(None, _MARGIN.value)]
    for group in others:
        difference = paired_difference(group, reference, split, num_comparisons=len(others))
        rows.append(_row(group, split) | sweep_tables.comparison(difference, _MARGIN.value))
    print(text_tables.plain(rows))
    _print_notes(runs, groups, split)


def _row(group: Result, split: str) -> dict[str, str]:
    """Returns the cells that describe a group by itself: its name, its size and its metric."""
    row = {"Run": group.group, "Seeds": str(group.seeds)}
    num_periods = len(group.folders)
    if num_periods > 1:
        row["Periods"] = str(num_periods)
    metric_column = sweep_tables.measure(split, group.metric)
    row[metric_column] = sweep_tables.mean_and_deviation(group.by_seed(split))
    return row


def _print_notes(runs: list[Run], groups: list[Result], split: str) -> None:
    """Prints how the table is to be read, and what limits it."""
    print(
        "\nDifferences are from the first row, on the same rows and users. The intervals are "
        "corrected for the number of comparisons."
    )
    if any(group.seeds == 1 for group in groups):
        print(
            "With one seed, an interval covers the users alone, and another seed could fall "
            "outside it. To compare settings, give several seeds' runs of each."
        )
    if len({run.metrics["code"] for run in runs}) > 1:
        print("Different code made these runs, so each version's have rows of their own.")
    if split == "valid":
        print("These rows picked the checkpoints, so their figures are a little too good.")


if __name__ == "__main__":
    cli.run_command(main, takes_arguments=True)
