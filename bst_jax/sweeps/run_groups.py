"""This module groups any finished runs as a sweep groups its trials, for `bst_jax.compare`.

Runs that differ only in their seed or their test period are replicates of one setting. They form
one group, and groups are compared by the same statistics as in a sweep.

A setting is a config apart from those two keys. The test period (`data.split.period`) says which
stretch of the log a run was tested on.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

from bst_jax.config.overrides import flatten
from bst_jax.core.errors import UserError
from bst_jax.core.files import digest
from bst_jax.core.imports import refuse_code_inside
from bst_jax.evaluation.findings import Result
from bst_jax.evaluation.metrics import metric_value
from bst_jax.evaluation.pairing import paired_runs
from bst_jax.evaluation.statistics import Difference
from bst_jax.runs.stored import NEUTRAL_KEYS, StoredRun


class Replicate(NamedTuple):
    """A `Replicate` is a run's test period and seed, in which a setting's runs differ."""

    period: int
    seed: int


class Run(StoredRun):
    """A `Run` is a finished run that is to be compared with others."""

    @classmethod
    def measured(cls, folder: Path) -> Self:
        """Opens a finished run. It refuses a saved model, whose weights nothing has measured."""
        run = cls.finished(folder)
        if saved := run.metrics.get("saved"):
            raise UserError(
                f"{folder} holds a model that `save` has written, which has no held-out rows to "
                f"compare on. Give the run that it came from, {saved['source']['folder']}."
            )
        return run

    def require_metric(self, metric: str, split: str) -> None:
        """Raises a `UserError` unless the run has measured this metric on this split."""
        if split not in self.metrics:
            raise UserError(f"{self.folder} has not scored its {split} rows. Give --split=valid.")
        is_custom = ":" in metric
        refuse_code_inside(self.folder, [metric] if is_custom else [])
        try:
            metric_value(self.metrics[split], metric)
        except UserError as error:
            raise UserError(f"{self.folder}: {error} --metric picks another.") from None

    @property
    def replicate(self) -> Replicate:
        """Returns the run's test period and seed."""
        return Replicate(self.config.data.split.period, self.config.seed)

    @cached_property
    def setting_digest(self) -> str:
        """Returns a digest of all that decides the run's metrics, apart from its `replicate`."""
        ignored = (*NEUTRAL_KEYS, "seed", "data.split.period", "train.refit", "train.replay")
        keys = {key: value for key, value in flatten(self.config).items() if key not in ignored}
        return digest([keys, self.stamp.data, self.stamp.parent, self.metrics["code"]])


def group_runs(runs: Sequence[Run], metric: str) -> list[Result]:
    """Returns one `Result` for each group of replicates, in the order of the groups' first runs.

    A group holds each pair of seed and period once, so a run that repeats a pair begins another
    group. If all runs fall into one group, there would be nothing to compare, so each run then
    stands alone.
    """
    groups: list[list[Run]] = []
    for run in runs:
        for group in groups:
            is_same_setting = group[0].setting_digest == run.setting_digest
            if is_same_setting and all(other.replicate != run.replicate for other in group):
                group.append(run)
                break
        else:
            groups.append([run])
    if len(groups) == 1:
        groups = [[run] for run in runs]
    return [_group_result(group, metric) for group in groups]


def _group_result(runs: Sequence[Run], metric: str) -> Result:
    """Returns the `Result` of one group, which is named by the folder of its first replicate."""
    runs_by_period: dict[int, list[Run]] = {}
    for run in sorted(runs, key=lambda run: run.replicate):
        runs_by_period.setdefault(run.replicate.period, []).append(run)

    seeds = []
    metrics = []
    folders = []
    for period_runs in runs_by_period.values():
        seeds.append(tuple(run.replicate.seed for run in period_runs))
        metrics.append([run.metrics for run in period_runs])
        folders.append([run.folder for run in period_runs])
    if len(set(seeds)) > 1:
        raise UserError(
            f"The runs of {runs[0].folder}'s setting have other seeds in one period than in "
            "another. Give the same seeds for each."
        )
    return Result(str(folders[0][0]), {}, metrics, folders, response_ms=None, metric=metric)


def paired_difference(
    group: Result, reference: Result, split: str, num_comparisons: int
) -> Difference:
    """Returns a group's difference from the reference, on the same rows and users.

    One seed says nothing about the variance between seeds. The interval then covers the users
    alone, and is about the one trained model.
    """
    if len(group.folders) != len(reference.folders):
        raise UserError(
            f"{group.group} comes with {len(group.folders)} period(s), and {reference.group} with "
            f"{len(reference.folders)}. Give the same periods of each."
        )
    difference = paired_runs(group.folders, reference.folders, group.metric, split, num_comparisons)
    known_variances = tuple(
        variance
        for variance in difference.variances
        if variance.degrees or variance.source == "users"
    )
    return replace(difference, variances=known_variances)
