"""What a sweep found: validation picks a setting for each group, and test compares the groups."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from bst_jax.evaluation.metrics import merit, metric_in, title
from bst_jax.evaluation.pairing import OtherRows, paired_runs
from bst_jax.evaluation.statistics import Difference, Needs, needs


@dataclass(frozen=True)
class Result:
    """A setting whose trials have all finished. Lists go by period, latest first, then by seed."""

    group: str
    values: dict[str, Any]
    metrics: list[list[dict]]
    folders: list[list[Path]]
    response_ms: float | None
    tuned: dict[str, Any] = field(default_factory=dict)  # what the tuning stage picked
    metric: str = "auc"  # what decides

    @property
    def seeds(self) -> int:
        return len(self.folders[0])

    @property
    def tested(self) -> bool:
        return "test" in self.metrics[0][0]

    def by_seed(self, split: str, key: str = "") -> np.ndarray:
        """For each seed, the mean over the periods of the deciding metric, or of another."""
        key = key or self.metric
        return np.mean([[metric_in(run[split], key) for run in runs] for runs in self.metrics], 0)

    @property
    def selection_value(self) -> float:
        """What picks among settings: the validation metric, turned so that higher is better.

        Only the earliest period counts, since a later one validates on rows that another tests.
        """
        return float(np.mean([merit(run["valid"], self.metric) for run in self.metrics[-1]]))

    @property
    def attention_distance(self) -> float | None:
        distances = [r["diagnostics"]["attention_distance"] for runs in self.metrics for r in runs]
        return None if None in distances else float(np.mean(distances))


@dataclass(frozen=True)
class Findings:
    results: list[Result]
    chosen: dict[str, Result]  # by group
    reference: str
    differences: dict[str, Difference]  # each other group less the reference
    complete: bool  # whether every trial has finished

    @property
    def split(self) -> str:
        """The split that figures show."""
        return "test" if all(result.tested for result in self.results) else "valid"

    @property
    def metric(self) -> str:
        return self.results[0].metric if self.results else "auc"

    @property
    def metric_title(self) -> str:
        return title(self.metric)

    def claim_verdict(self, claimed_aucs: Mapping[str, float], default_gap: float) -> str:
        """The verdict on the claim that the reference is best.

        The claimed gaps come from `claimed_aucs`. A group that it lacks has `default_gap`.
        """
        differences = self.differences
        if not self.complete or not differences or len(differences) < len(self.chosen) - 1:
            return "open"
        return verdict_on_losses(
            (difference, self._claimed_gain(group, claimed_aucs) or -default_gap)
            for group, difference in differences.items()
        )

    def needs(self, claimed_aucs: Mapping[str, float], default_gap: float) -> dict[str, Needs]:
        """For each group whose interval holds both 0 and its gap, what would find that gap."""
        found = {}
        for group, difference in self.differences.items():
            claimed, (low, high) = self._claimed_gain(group, claimed_aucs), difference.gain
            gaps = (claimed,) if claimed else (-default_gap, default_gap)
            undecided = low <= 0 <= high and any(low <= gap <= high for gap in gaps)
            if undecided and difference.bounded and gaps[0]:
                found[group] = needs(difference, abs(gaps[0]), len(self.chosen[group].metrics))
        return found

    def _claimed_gain(self, group: str, claimed_aucs: Mapping[str, float]) -> float | None:
        known = group in claimed_aucs and self.reference in claimed_aucs
        return claimed_aucs[group] - claimed_aucs[self.reference] if known else None


def verdict_on_losses(claims: Iterable[tuple[Difference, float]]) -> str:
    """On the claim that each difference is a loss. Each comes with the gain claimed for it."""
    intervals = [(*difference.gain, claimed) for difference, claimed in claims]
    if any(low > 0 for low, _, _ in intervals):
        return "contradicted"
    unproven = [(low, claimed) for low, high, claimed in intervals if high >= 0]
    if not unproven:
        return "reproduced"
    return "not reproduced" if any(low > claimed for low, claimed in unproven) else "inconclusive"


def find(results: list[Result], groups: list[str], reference: str, complete: bool) -> Findings:
    chosen = {
        group: max(members, key=lambda result: result.selection_value)
        for group in groups
        if (members := [result for result in results if result.group == group])
    }
    differences = {}
    if reference in chosen and all(result.tested for result in chosen.values()):
        for group in (group for group in chosen if group != reference):
            sides = chosen[group].folders, chosen[reference].folders
            with suppress(OtherRows):
                differences[group] = paired_runs(
                    *sides, chosen[group].metric, comparisons=len(groups) - 1
                )
    return Findings(results, chosen, reference, differences, complete)
