"""Pools the tuned sweeps of results/run.sh into results/verdict.

python -m experiments.verdict --workdir=WORKDIR

differences.json keeps each log's variances, so a log whose trials are elsewhere keeps its figures.
"""

import sys
from dataclasses import replace
from itertools import product
from pathlib import Path

from absl import app, flags

from bst_jax.core import files
from bst_jax.evaluation.findings import verdict_on_losses
from bst_jax.evaluation.statistics import Difference, Variance, needs, pooled
from bst_jax.reports.sweep_tables import remedy, with_interval
from bst_jax.reports.text_tables import Rows, markdown
from experiments.verdict.claims import CLAIMS, LOGS, PAIRS, POOLED, Differences, difference_on
from experiments.verdict.forest import forest_plot

_WORKDIR = flags.DEFINE_string("workdir", None, "The one that run.sh was given.", required=True)
PERIODS = {"ML-100K": 4}
RESULTS = Path(__file__).parents[1] / "results"


def measured(workdir: Path, record: Path) -> Differences:
    stored = files.read_json(record) if record.exists() else {}
    for pair, (log, name) in product(PAIRS, LOGS.items()):
        if found := difference_on(log, pair, RESULTS, workdir):
            entry = {"mean": found.mean, "variances": [part._asdict() for part in found.variances]}
            stored.setdefault(pair.title, {})[name] = entry
            print(f"Measured {pair.title} on {name}.", file=sys.stderr)
    if not stored:
        sys.exit(f"{workdir} holds the trials of no table in {RESULTS}.")
    files.write_json(record, stored)
    differences = {}
    for pair in (pair for pair in PAIRS if pair.title in stored):
        entries = {
            log: stored[pair.title][log] for log in LOGS.values() if log in stored[pair.title]
        }
        by_log = {
            log: Difference(entry["mean"], tuple(Variance(**part) for part in entry["variances"]))
            for log, entry in entries.items()
        }
        whole = len(by_log) == len(LOGS)
        differences[pair] = by_log | ({POOLED: pooled(list(by_log.values()))} if whole else {})
    return differences


def difference_rows(differences: Differences) -> Rows:
    return [
        {
            "Comparison": pair.title,
            "Log": log,
            "Seeds": "" if log == POOLED else f"{found.variances[0].degrees + 1:.0f}",
            "Difference (95%)": with_interval(found),
            "Half-width": f"{found.margin:.5f}",
            "With endless seeds": f"{_users_alone(found).margin:.5f}",
            "Detectable": f"{found.detectable:.4f}",
            "The paper's": f"{pair.papers_gap:+.4f}",
        }
        for pair, by_log in differences.items()
        for log, found in by_log.items()
    ]


def claim_rows(differences: Differences) -> Rows:
    def verdict(claim: str, log: str) -> str:
        pairs = CLAIMS[claim]
        if not all(log in differences.get(pair, {}) for pair in pairs):
            return "open"
        return verdict_on_losses(
            (replace(differences[pair][log], comparisons=len(pairs)), pair.papers_gap)
            for pair in pairs
        )

    logs = (*LOGS.values(), POOLED)
    return [{"Claim": claim} | {log: verdict(claim, log) for log in logs} for claim in CLAIMS]


def remedies(differences: Differences) -> list[str]:
    """For each interval that holds both 0 and the paper's gap."""
    return [
        remedy(f"{pair.title} on {log}", needs(found, -pair.papers_gap, PERIODS.get(log, 1)))
        for pair, by_log in differences.items()
        for log, found in by_log.items()
        if log != POOLED and found.low <= pair.papers_gap and found.high >= 0
    ]


def _users_alone(found: Difference) -> Difference:
    return replace(found, variances=tuple(v for v in found.variances if v.source == "users"))


def main(_: list[str]) -> None:
    folder = RESULTS / "verdict"
    folder.mkdir(exist_ok=True)
    differences = measured(Path(_WORKDIR.value), folder / "differences.json")
    parts = (
        "# The paper's verdict",
        markdown(claim_rows(differences)),
        "A claim's comparisons share its 95% by Bonferroni's rule. Each interval has its own.",
        markdown(difference_rows(differences)),
        *remedies(differences),
    )
    files.write_text(folder / "results.md", text := "\n\n".join(parts) + "\n")
    files.write_text(folder / "forest.svg", forest_plot(differences))
    print(text)


if __name__ == "__main__":
    app.run(main)
