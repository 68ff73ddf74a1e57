"""This module turns the test users' metrics into a table, and writes it as Markdown and CSV."""

import csv
import io
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bst_jax.core import files
from bst_jax.evaluation.list_metrics import interval
from bst_jax.evaluation.metrics import title
from bst_jax.reports import text_tables
from bst_jax.reports.ranking_table import BASELINES
from experiments.published_protocol.measuring import RECALL, ByUser


class Result(NamedTuple):
    """A `Result` is one row of the table."""

    ranker: str
    seed: str  # a run's seed, "mean", or "" for a rule
    by_user: ByUser


def results_of_seeds(ranker: str, seeds: list[int], runs: list[ByUser]) -> list[Result]:
    """Returns a row for each run, and one in which each user has their mean over the runs."""
    results = [Result(ranker, str(seed), run) for seed, run in zip(seeds, runs, strict=True)]
    means = {metric: np.mean([run[metric] for run in runs], axis=0) for metric in runs[0]}
    return [*results, Result(ranker, "mean", means)]


def result_of_best_rule(rules: dict[str, ByUser]) -> Result:
    """Returns the row of the rule with the highest recall. Picking it on test favours the rule."""
    name = max(rules, key=lambda name: rules[name][RECALL].mean())
    return Result(f"the best rule: {BASELINES[name]}", "", rules[name])


def write_results(results: list[Result], folder: Path) -> str:
    """Writes results.md and results.csv into a folder, and returns the Markdown."""
    user_count = len(results[0].by_user[RECALL])
    table = text_tables.markdown([_readable_row(result) for result in results])
    markdown = (
        f"{table}\n\nThese are the test figures of {user_count:,} users. No count or weight has "
        "learned from a validation event.\nA margin is half of the 95% interval over the users.\n"
    )
    files.write_text(folder / "results.md", markdown)

    rows = [_exact_row(result) | {"users": user_count} for result in results]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    files.write_text(folder / "results.csv", text.getvalue())
    return markdown


def _readable_row(result: Result) -> dict[str, str]:
    row = {"Ranked by": result.ranker, "Seed": result.seed}
    for metric, values in result.by_user.items():
        row[title(metric)] = f"{values.mean():.4f} ± {_margin(values):.4f}"
    return row


def _exact_row(result: Result) -> dict[str, str | float]:
    row: dict[str, str | float] = {"ranker": result.ranker, "seed": result.seed}
    for metric, values in result.by_user.items():
        row[metric] = float(values.mean())
        row[f"{metric}_margin"] = _margin(values)
    return row


def _margin(values: np.ndarray) -> float:
    """Returns half the width of the mean's interval, which a single user does not have."""
    low, high = interval(values) or (np.nan, np.nan)
    return (high - low) / 2
