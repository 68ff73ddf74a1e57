"""This module defines a curve, which is a sweep's comparison at each value of one numeric key.

A group is one of the things that a sweep compares, such as "num_blocks=2". Validation picks one
setting for it at each value. A group's *lead* is its difference from the reference group, signed so
that higher is better. `curve_tables.py` and `curve_plots.py` present a curve.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from bst_jax.evaluation.findings import Findings, Result, compare_groups
from bst_jax.evaluation.pairing import DifferentRowsError, paired_change
from bst_jax.evaluation.statistics import Difference
from bst_jax.reports.sweep_tables import counterpart_metric


@dataclass(frozen=True)
class Curve:
    """A `Curve` holds the findings in one metric at each value of a config key."""

    key: str
    metric: str
    groups: list[str]  # whether they have finished or not; [""] in a sweep without groups
    points: dict[float, Findings]  # by the key's value, in ascending order

    @property
    def reference(self) -> str:
        """The group that the others are compared with."""
        return self.points[min(self.points)].reference

    @property
    def results(self) -> list[Result]:
        """The finished settings at all the values."""
        return [result for findings in self.points.values() for result in findings.results]

    @property
    def split(self) -> str:
        """The split that the figures show: test if every setting has scored it."""
        return "test" if all(result.tested for result in self.results) else "valid"

    @property
    def compared_at_both_ends(self) -> list[str]:
        """The groups that have a difference at the smallest value, and one at the largest."""
        if len(self.points) < 2:
            return []
        first, *_, last = self.points.values()
        return [group for group in first.differences if group in last.differences]

    @cached_property
    def changes(self) -> dict[str, Difference]:
        """Each group's difference at the largest value, minus its difference at the smallest.

        A group that scored other rows at one end than at the other has none.
        """
        first = self.points[min(self.points)]
        last = self.points[max(self.points)]
        changes = {}
        for group in self.compared_at_both_ends:
            with suppress(DifferentRowsError):
                changes[group] = _change(group, first, last, comparisons=len(self.groups) - 1)
        return changes

    def counterpart(self) -> Self | None:
        """Returns the curve in the replay's metric if this is the frozen one's, and the reverse.

        It compares the settings that were picked for this curve. It is None without a replay.
        """
        metric = counterpart_metric(self.metric)
        if not metric or not any(result.replayed for result in self.results):
            return None
        points = {value: self._measured_by(metric, point) for value, point in self.points.items()}
        return replace(self, metric=metric, points=points)

    def _measured_by(self, metric: str, findings: Findings) -> Findings:
        results = [replace(one, metric=metric) for one in findings.results if one.replayed]
        picked = [replace(one, metric=metric) for one in findings.chosen.values() if one.replayed]
        # Given only the picked settings, the other metric has nothing left to pick.
        compared = compare_groups(picked, self.groups, findings.reference, findings.complete)
        return replace(compared, results=results)


def _change(group: str, first: Findings, last: Findings, comparisons: int) -> Difference:
    """Returns (group − reference) at the last value, minus the same at the first."""
    reference = first.reference
    before = (first.chosen[group].folders, first.chosen[reference].folders)
    after = (last.chosen[group].folders, last.chosen[reference].folders)
    return paired_change(before, after, first.metric, comparisons)
