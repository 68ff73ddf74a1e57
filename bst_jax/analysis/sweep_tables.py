"""A sweep's findings in words and tables."""

import math

import numpy as np
from ml_collections import ConfigDict

from bst_jax.analysis.findings import Findings, Result
from bst_jax.analysis.statistics import Difference
from bst_jax.analysis.text_tables import Rows, without_empty_columns

_CLAIM_VERDICTS = {
    "reproduced": "reproduced on this log. Every alternative is worse.",
    "contradicted": "contradicted on this log. An alternative is better.",
    "not reproduced": "not reproduced on this log. Some alternatives are not distinguishable.",
    "open": "open, until every group has finished and scored the same test rows.",
}


def describe(values: dict) -> str:
    return ", ".join(f"{key.rpartition('.')[2]}={value}" for key, value in values.items())


def headline(experiment: ConfigDict, findings: Findings) -> str:
    if experiment.claim:
        return f'"{experiment.claim}": {_CLAIM_VERDICTS[findings.claim_verdict()]}'
    if not findings.results:
        return "No setting has finished all its seeds."
    best = max(findings.results, key=lambda result: result.aucs("valid").mean())
    return f"Best on validation: {best.group or describe(best.values) or 'the base config'}."


def floor(findings: Findings) -> str:
    """A score to hold every model against."""
    aucs = {round(r.metrics[0][findings.split]["item_rate_auc"], 4) for r in findings.results}
    return (
        f" The item's click rate alone has a {findings.split} AUC of {aucs.pop():.4f}."
        if len(aucs) == 1
        else ""
    )


def method(findings: Findings) -> str:
    if not findings.differences:
        return "AUCs are means over the seeds, with their standard deviation."
    return (
        "AUCs are means over the seeds, with their standard deviation. Differences in test AUC "
        f"are against {findings.reference}, paired by seed and by user. Their 95% intervals cover "
        "both, and are corrected for the number of comparisons. A true difference of the "
        "detectable size would be found about four times in five."
    )


def main_rows(experiment: ConfigDict, findings: Findings) -> Rows:
    """A row for each compared group; without groups, for each setting."""
    if list(findings.chosen) == [""]:
        ranked = sorted(findings.results, key=lambda result: -result.aucs("valid").mean())
        return setting_rows(ranked)
    rows = []
    for group, result in findings.chosen.items():
        rivals = [r.values for r in findings.results if r.group == group]
        picked = {k: v for k, v in result.values.items() if any(r[k] != v for r in rivals)}
        row = {"Compared": group, "Picked on validation": describe(picked)} | _scores(result)
        row |= _comparison(findings.differences.get(group))
        row["Paper's AUC"] = _number(experiment.paper_auc.get(group), ".4f")
        rows.append(row | {"Paper's ms": _number(experiment.paper_ms.get(group), "g")})
    return without_empty_columns(rows)


def setting_rows(results: list[Result]) -> Rows:
    rows = [{key: str(value) for key, value in r.values.items()} | _scores(r) for r in results]
    return without_empty_columns(rows)


def _scores(result: Result) -> dict[str, str]:
    return {
        "Validation AUC": _mean(result.aucs("valid")),
        "Test AUC": _mean(result.aucs("test")) if result.tested else "",
        "Response, ms": _number(result.response_ms, ".1f"),
    }


def _comparison(difference: Difference | None) -> dict[str, str]:
    if difference is None:
        return dict.fromkeys(("Difference (95%)", "Verdict", "Detectable"), "")
    mean, margin = difference.mean, difference.margin
    bounded = math.isfinite(margin)
    interval = f"{mean - margin:+.4f} to {mean + margin:+.4f}" if bounded else "needs more seeds"
    return {
        "Difference (95%)": f"{mean:+.4f} ({interval})",
        "Verdict": difference.verdict,
        "Detectable": f"{difference.detectable:.4f}" if bounded else "none",
    }


def _mean(values: np.ndarray) -> str:
    return f"{values.mean():.4f}" + (f" ± {values.std(ddof=1):.4f}" if len(values) > 1 else "")


def _number(value: float | None, style: str) -> str:
    return "" if value is None else format(value, style)
