"""What a sweep found: validation picks a setting for each group, and test compares the groups."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from bst_jax.analysis.ranking import metric_in, title
from bst_jax.analysis.statistics import Difference, PairedScores, mean_difference, paired_difference

_ROW_COLUMNS = ["user_id", "item_id", "timestamp", "label"]


@dataclass(frozen=True)
class Result:
    """A setting whose trials have all finished. Lists go by period, latest first, then by seed."""

    group: str
    values: dict[str, Any]
    metrics: list[list[dict]]
    predictions: list[list[Path]]
    response_ms: float | None
    tuned: dict[str, Any] = field(default_factory=dict)  # what the tuning stage picked
    metric: str = "auc"  # what decides: the AUC or a ranking metric

    @property
    def tested(self) -> bool:
        return "test" in self.metrics[0][0]

    def by_seed(self, split: str, key: str = "") -> np.ndarray:
        """For each seed, the mean over the periods of the deciding metric, or of another."""
        key = key or self.metric
        return np.mean([[metric_in(run[split], key) for run in runs] for runs in self.metrics], 0)

    @property
    def selection_value(self) -> float:
        """The validation metric that picks among settings.

        Only the earliest period counts, since a later one validates on rows that another tests.
        """
        return float(np.mean([metric_in(run["valid"], self.metric) for run in self.metrics[-1]]))

    @property
    def attention_distance(self) -> float | None:
        runs = [run.get("diagnostics", {}) for period in self.metrics for run in period]
        distances = [run.get("attention_distance") for run in runs]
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
    def metric_title(self) -> str:
        return title(self.results[0].metric if self.results else "auc")

    def claim_verdict(self, claimed_aucs: Mapping[str, float], default_gap: float) -> str:
        """The verdict on the claim that the reference is best.

        The claimed gaps come from `claimed_aucs`. A group that it lacks has `default_gap`.
        """
        differences = self.differences
        if not self.complete or not differences or len(differences) < len(self.chosen) - 1:
            return "open"
        if any(difference.low > 0 for difference in differences.values()):
            return "contradicted"
        unproven = {group: d for group, d in differences.items() if d.high >= 0}
        if not unproven:
            return "reproduced"

        def claimed(group: str) -> float:
            known = group in claimed_aucs and self.reference in claimed_aucs
            return claimed_aucs[group] - claimed_aucs[self.reference] if known else -default_gap

        ruled_out = any(difference.low > claimed(group) for group, difference in unproven.items())
        return "not reproduced" if ruled_out else "inconclusive"


def find(results: list[Result], groups: list[str], reference: str, complete: bool) -> Findings:
    chosen = {
        group: max(members, key=lambda result: result.selection_value)
        for group in groups
        if (members := [result for result in results if result.group == group])
    }
    differences = {}
    if len(chosen) > 1 and reference in chosen and all(r.tested for r in chosen.values()):
        compare = _auc_difference if chosen[reference].metric == "auc" else _ranking_difference
        for group in (group for group in chosen if group != reference):
            if found := compare(chosen[group], chosen[reference], len(groups) - 1):
                differences[group] = found
    return Findings(results, chosen, reference, differences, complete)


def _auc_difference(result: Result, reference: Result, comparisons: int) -> Difference | None:
    (own_rows, scores), (rows, reference_scores) = _predictions(result), _predictions(reference)
    if own_rows != rows:  # Scores of other test rows cannot be paired.
        return None
    labels, users = [period["label"].to_numpy() for period in rows], _user_numbers(rows)
    periods = list(map(PairedScores, labels, users, scores, reference_scores))
    return paired_difference(periods, comparisons)


def _ranking_difference(result: Result, reference: Result, comparisons: int) -> Difference | None:
    """On the users that both were measured on."""
    if _predictions(result)[0] != _predictions(reference)[0]:
        return None
    users, gains = [], []
    for paths in zip(result.predictions, reference.predictions, strict=True):
        sides = [[pq.read_table(p.with_name("ranking.parquet")) for p in own] for own in paths]
        common, *places = np.intersect1d(*(own[0]["user_id"] for own in sides), return_indices=True)  # type: ignore[call-overload]
        ours, theirs = (
            np.stack([table[result.metric].to_numpy()[at] for table in own])
            for own, at in zip(sides, places, strict=True)
        )
        users.append(common)
        gains.append(ours - theirs)
    return mean_difference(gains, users, comparisons)


def _predictions(result: Result) -> tuple[list[pa.Table], list[np.ndarray]]:
    """For each period: the test rows, and their scores by seed."""
    known = pc.field("label").is_valid()
    rows = [
        pq.read_table(paths[0], columns=_ROW_COLUMNS, filters=known) for paths in result.predictions
    ]
    scores = [
        np.stack([pq.read_table(path, columns=["score"], filters=known)["score"] for path in paths])
        for paths in result.predictions
    ]
    return rows, scores


def _user_numbers(periods: list[pa.Table]) -> list[np.ndarray]:
    """Each row's user, numbered alike in all periods."""
    users = pa.concat_tables(periods)["user_id"].combine_chunks().dictionary_encode()
    return np.split(
        users.indices.to_numpy(), np.cumsum([len(rows) for rows in periods[:-1]], dtype=int)
    )
