"""Prints the paired differences of finished runs from the first, with their intervals.

python -m bst_jax.compare RUN RUN... [--metric=logloss] [--split=valid]
"""

from pathlib import Path

from absl import flags

from bst_jax import cli
from bst_jax.config.experiments import Experiment
from bst_jax.core.errors import UserError
from bst_jax.evaluation.findings import Result
from bst_jax.evaluation.metrics import check_metric, settled
from bst_jax.reports import sweep_tables, text_tables
from bst_jax.sweeps.run_groups import Run, difference_of, grouped

_METRIC = flags.DEFINE_string("metric", "", "Default: the first run's train.select_by.")
_SPLIT = flags.DEFINE_enum("split", "test", ["test", "valid"], "The rows to compare on.")
_MARGIN = flags.DEFINE_float(
    "equivalence_margin",
    Experiment.equivalence_margin,
    "A difference too small to matter.",
    lower_bound=0,
)


def main(overrides: cli.Overrides, *folders: str) -> None:
    if overrides or len(folders) < 2:
        raise UserError("Give the folders of two or more finished runs, and no --config flag.")
    runs, split = [Run.finished(Path(folder).expanduser()) for folder in folders], _SPLIT.value
    train = runs[0].config.train
    metric = settled(_METRIC.value or train.select_by, runs[0].metrics["valid"])
    check_metric("--metric", metric, train.ranking_k)
    for run in runs:
        run.require(metric, split)
    first, *others = groups = grouped(runs, metric)
    rows = [_row(group, split) for group in groups]
    differences = [difference_of(group, first, split, len(others)) for group in others]
    for row, difference in zip(rows, [None, *differences], strict=True):
        row |= sweep_tables.comparison(difference, _MARGIN.value)
    print(text_tables.plain(rows))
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


def _row(result: Result, split: str) -> dict[str, str]:
    row = {"Run": result.group, "Seeds": str(result.seeds)}
    row |= {"Periods": str(len(result.folders))} if len(result.folders) > 1 else {}
    measure = sweep_tables.measure(split, result.metric)
    return row | {measure: sweep_tables.mean_and_deviation(result.by_seed(split))}


if __name__ == "__main__":
    cli.run_command(main, takes_arguments=True)
