"""What a sweep found: validation picks a setting for each group, and test compares the groups."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from bst_jax.analysis.statistics import Difference, paired_difference


@dataclass(frozen=True)
class Result:
    """A setting whose trials have all finished."""

    group: str
    values: dict[str, Any]
    metrics: list[dict]  # by seed
    predictions: list[Path]
    response_ms: float | None

    @property
    def tested(self) -> bool:
        return "test" in self.metrics[0]

    def aucs(self, split: str) -> np.ndarray:
        return np.array([metrics[split]["auc"] for metrics in self.metrics])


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

    def claim_verdict(self) -> str:
        """On the claim that the reference is best."""
        verdicts = {difference.verdict for difference in self.differences.values()}
        if not self.complete or not verdicts or len(self.differences) < len(self.chosen) - 1:
            return "open"
        if "better" in verdicts:
            return "contradicted"
        return "reproduced" if verdicts == {"worse"} else "not reproduced"


def find(results: list[Result], groups: list[str], reference: str, complete: bool) -> Findings:
    chosen = {
        group: max(members, key=lambda result: result.aucs("valid").mean())
        for group in groups
        if (members := [result for result in results if result.group == group])
    }
    differences = {}
    if len(chosen) > 1 and reference in chosen and all(r.tested for r in chosen.values()):
        rows, reference_scores = _predictions(chosen[reference])
        labels, users = rows["label"].to_numpy(), rows["user_id"].combine_chunks()
        users = users.dictionary_encode().indices.to_numpy()
        for group in (group for group in chosen if group != reference):
            own_rows, scores = _predictions(chosen[group])
            if own_rows.equals(rows):  # Scores of other test rows cannot be paired.
                differences[group] = paired_difference(
                    labels, users, scores, reference_scores, comparisons=len(groups) - 1
                )
    return Findings(results, chosen, reference, differences, complete)


def _predictions(result: Result) -> tuple[pa.Table, np.ndarray]:
    """The test rows, and their scores by seed."""
    scores = [pq.read_table(path, columns=["score"])["score"] for path in result.predictions]
    rows = pq.read_table(result.predictions[0]).drop_columns("score")
    return rows, np.stack([column.to_numpy() for column in scores])
