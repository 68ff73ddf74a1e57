"""This module draws a sweep's conclusions from its finished trials.

A sweep compares groups, such as models with one, two and three blocks. A group may have several
settings, such as learning rates. Each setting is trained with several seeds, and perhaps on several
periods, whose test splits are separate stretches of the log. A trial is one such run. Validation
picks one setting for each group. The test split then compares each group with the reference group,
which is the one that is claimed to be best.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from bst_jax.evaluation.metrics import metric_value, signed_metric, title
from bst_jax.evaluation.pairing import DifferentRowsError, paired_runs
from bst_jax.evaluation.statistics import Difference, Needs, needs


@dataclass(frozen=True)
class Result:
    """A `Result` is one setting of a sweep, all of whose trials have finished."""

    group: str
    values: dict[str, Any]  # the setting's config values, by key
    metrics: list[list[dict]]  # each trial's metrics.json: by period, latest first, then by seed
    folders: list[list[Path]]  # each trial's folder, in the same order
    response_ms: float | None  # the time that the model takes for a request, if it was measured
    tuned: dict[str, Any] = field(default_factory=dict)  # the values that the tuning stage picked
    metric: str = "auc"  # the metric that decides the sweep

    @property
    def seeds(self) -> int:
        """The number of seeds in each period."""
        return len(self.folders[0])

    @property
    def tested(self) -> bool:
        """Whether the trials have scored the test split."""
        return "test" in self.metrics[0][0]

    @property
    def replayed(self) -> bool:
        """Whether all the trials have replayed their held-out rows."""
        return all("replay" in run["valid"] for runs in self.metrics for run in runs)

    def by_seed(self, split: str, key: str = "") -> np.ndarray:
        """Returns each seed's mean over the periods of the metric `key`, or of the deciding one."""
        name = key or self.metric
        by_period = []
        for runs in self.metrics:
            by_period.append([metric_value(run[split], name) for run in runs])
        return np.mean(by_period, axis=0)

    @property
    def selection_value(self) -> float:
        """The seeds' mean validation metric, signed so that higher is better. It picks a setting.

        Only the earliest period counts, since a later one validates on rows that another tests on.
        """
        earliest_period = self.metrics[-1]
        return float(np.mean([signed_metric(run["valid"], self.metric) for run in earliest_period]))

    @property
    def attention_distance(self) -> float | None:
        """The trials' mean distance from even attention, or None if the model reports none."""
        distances = []
        for runs in self.metrics:
            distances += [run["diagnostics"]["attention_distance"] for run in runs]
        return None if None in distances else float(np.mean(distances))


@dataclass(frozen=True)
class Findings:
    """`Findings` are a sweep's results, with the chosen settings and their differences on test."""

    results: list[Result]
    chosen: dict[str, Result]  # the setting that validation picked, by group
    reference: str  # the group that the others are compared with
    differences: dict[str, Difference]  # each other group minus the reference
    complete: bool  # whether every trial has finished

    @property
    def split(self) -> str:
        """The split that the figures show: test if every setting has scored it."""
        return "test" if all(result.tested for result in self.results) else "valid"

    @property
    def metric(self) -> str:
        """The name of the metric that decides the sweep."""
        return self.results[0].metric if self.results else "auc"

    @property
    def metric_title(self) -> str:
        """That metric's name as reports show it."""
        return title(self.metric)

    def claim_verdict(self, claimed_aucs: Mapping[str, float], default_gap: float) -> str:
        """Returns the verdict on the claim that the reference is the best group.

        It is "open" until every group has been compared. After that, `verdict_on_losses` decides.

        Args:
            claimed_aucs: The claimed result of each group, such as the paper's.
            default_gap: How far a group without a claimed result is said to trail the reference.
        """
        all_are_compared = len(self.differences) >= len(self.chosen) - 1
        if not (self.complete and self.differences and all_are_compared):
            return "open"
        claims = [
            (difference, self._claimed_gain(group, claimed_aucs) or -default_gap)
            for group, difference in self.differences.items()
        ]
        return verdict_on_losses(claims)

    def needs(self, claimed_aucs: Mapping[str, float], default_gap: float) -> dict[str, Needs]:
        """Returns the seeds or periods that would decide each group that is still undecided.

        A group is undecided if its interval holds both 0 and its claimed gain. Without a claim,
        `default_gap` in either direction takes that gain's place.
        """
        needs_by_group = {}
        for group, difference in self.differences.items():
            claimed_gain = self._claimed_gain(group, claimed_aucs)
            gaps = (claimed_gain,) if claimed_gain else (-default_gap, default_gap)
            gap_size = abs(gaps[0])
            low, high = difference.gain
            is_undecided = low <= 0 <= high and any(low <= gap <= high for gap in gaps)
            if is_undecided and difference.bounded and gap_size:
                periods = len(self.chosen[group].metrics)
                needs_by_group[group] = needs(difference, gap_size, periods)
        return needs_by_group

    def _claimed_gain(self, group: str, claimed_aucs: Mapping[str, float]) -> float | None:
        """Returns the group's claimed result minus the reference's, if both have one."""
        if group not in claimed_aucs or self.reference not in claimed_aucs:
            return None
        return claimed_aucs[group] - claimed_aucs[self.reference]


def verdict_on_losses(claims: Iterable[tuple[Difference, float]]) -> str:
    """Returns the verdict on the claim that every group does worse than the reference.

    Each claim is a group's difference from the reference, and the gain that is claimed for it. A
    loss is a negative gain here, and not the training loss. The verdict is:

    - "contradicted" if any interval lies wholly above 0;
    - "reproduced" if all intervals lie wholly below 0;
    - "not reproduced" if an interval holds 0 and rules out a loss as large as the claimed one;
    - "inconclusive" otherwise.
    """
    all_are_losses = True
    rules_out_a_claim = False
    for difference, claimed_gain in claims:
        low, high = difference.gain
        if low > 0:
            return "contradicted"
        if high >= 0:
            all_are_losses = False
            if low > claimed_gain:
                rules_out_a_claim = True
    if all_are_losses:
        return "reproduced"
    return "not reproduced" if rules_out_a_claim else "inconclusive"


def compare_groups(
    results: list[Result], groups: list[str], reference: str, complete: bool
) -> Findings:
    """Picks each group's setting on validation, and compares it with the reference's on test.

    Nothing is compared until all the picked settings have scored the test split. A group that
    scored other rows than the reference gets no difference.
    """
    chosen = {}
    for group in groups:
        members = [result for result in results if result.group == group]
        if members:
            chosen[group] = max(members, key=lambda result: result.selection_value)

    differences = {}
    if reference in chosen and all(result.tested for result in chosen.values()):
        for group, result in chosen.items():
            if group == reference:
                continue
            with suppress(DifferentRowsError):
                differences[group] = paired_runs(
                    result.folders,
                    chosen[reference].folders,
                    result.metric,
                    comparisons=len(groups) - 1,
                )
    return Findings(results, chosen, reference, differences, complete)
