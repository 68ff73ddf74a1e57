"""A sweep's findings in words and tables."""

import numpy as np

from bst_jax.config.experiments import Experiment
from bst_jax.evaluation.findings import Findings, Result
from bst_jax.evaluation.metrics import REQUEST_METRICS, is_list_metric, metric_in, title
from bst_jax.evaluation.statistics import MANY_SEEDS, Difference, Needs
from bst_jax.reports.ranking_table import BASELINES
from bst_jax.reports.request_table import RULES
from bst_jax.reports.run_report import item_measure
from bst_jax.reports.text_tables import Rows, without_empty_columns

_CLAIM_VERDICTS = {
    "reproduced": "reproduced on this log. Every alternative is worse.",
    "contradicted": "contradicted on this log. An alternative is better.",
    "not reproduced": "not reproduced on this log. An interval rules out a claimed gap.",
    "inconclusive": "inconclusive on this log. The intervals hold both 0 and the claimed gap.",
    "open": "open, until every group has finished and scored the same test rows.",
}


def describe(values: dict) -> str:
    return ", ".join(f"{key.rpartition('.')[2]}={value}" for key, value in values.items())


def measure(split: str, metric: str) -> str:
    return f"{'Test' if split == 'test' else 'Validation'} {title(metric)}"


def claim_verdict(experiment: Experiment, findings: Findings) -> str:
    return findings.claim_verdict(experiment.paper_auc, experiment.equivalence_margin)


def headline(experiment: Experiment, findings: Findings) -> str:
    if experiment.claim:
        return f'"{experiment.claim}": {_CLAIM_VERDICTS[claim_verdict(experiment, findings)]}'
    if not findings.results:
        return "No setting has finished all its seeds."
    best = max(findings.results, key=lambda result: result.selection_value)
    return f"Best on validation: {best.group or describe(best.values) or 'the base config'}."


def bounds(findings: Findings) -> list[str]:
    """What each interval rules out, as a sentence."""

    def bound(low: float, high: float) -> str:
        if low > 0:
            return f"gains at least {low:.4f} and at most {high:.4f}"
        if high < 0:
            return f"loses at least {-high:.4f} and at most {-low:.4f}"
        return f"gains at most {high:z.4f} and loses at most {abs(low):.4f}"

    return [
        f"{group} {bound(*difference.gain)}, against {findings.reference}."
        for group, difference in findings.differences.items()
        if difference.bounded
    ]


def remedy(group: str, needs: Needs) -> str:
    """What would decide an open comparison, as a sentence."""
    goal = f"find a true gap of {needs.gap:.4f} for {group} four times in five"
    if needs.seeds and needs.seeds <= MANY_SEEDS:
        return f"About {needs.seeds} seeds in all would {goal}."
    if needs.seeds:
        by_seeds = f"It would take about {needs.seeds:,} seeds to {goal}."
    else:
        by_seeds = f"No number of seeds can {goal}: the test users set the bound."
    if not needs.periods:
        return f"{by_seeds} Use a log with more users."
    return f"{by_seeds} With {MANY_SEEDS} seeds, it would take at least {needs.periods} periods."


def floor(findings: Findings) -> str:
    """A sentence with the figure of a simple rule, which any model should beat."""
    split, results = findings.split, findings.results
    if results and is_list_metric(results[0].metric):
        rules = max((r.metrics[0][0][split]["ranking"] for r in results), key=lambda r: r["users"])
        values = {BASELINES[name]: own[findings.metric] for name, own in rules["baselines"].items()}
        return _best_rule(findings, values)
    if results and results[0].metric in REQUEST_METRICS:
        rules = results[0].metrics[0][0][split]["requests"]["baselines"]
        values = {RULES[k]: metric_in({"requests": x}, findings.metric) for k, x in rules.items()}
        return _best_rule(findings, values) if values else ""
    aucs = {round(r.by_seed(split, "item_rate_auc")[0], 4) for r in results}
    if len(aucs) != 1 or findings.metric != "auc":
        return ""
    rule = item_measure(results[0].metrics[0][0])
    return f" The item's {rule} alone has a {split} AUC of {aucs.pop():.4f}."


def _best_rule(findings: Findings, values: dict[str, float]) -> str:
    name = max(values, key=values.__getitem__)
    best = f"{findings.split} {findings.metric_title} of {values[name]:.4f}"
    return f" The best simple rule, {name}, has a {best}."


def method(experiment: Experiment, findings: Findings) -> str:
    means = "Figures are means over the seeds, with their standard deviation."
    if not findings.differences:
        return means
    return (
        f"{means} Differences in test {findings.metric_title} "
        f"are against {findings.reference}, paired by seed and by user. Their 95% intervals cover "
        "both, and are corrected for the number of comparisons. A group is equivalent if its "
        f"interval holds 0 and lies within ±{experiment.equivalence_margin:g}. A true difference "
        "of the detectable size would be found about four times in five by a repeat."
    )


def main_rows(experiment: Experiment, findings: Findings) -> Rows:
    """A row for each compared group; without groups, for each setting."""
    if list(findings.chosen) == [""]:
        ranked = sorted(findings.results, key=lambda result: -result.selection_value)
        return setting_rows(ranked)
    rows = []
    for group, result in findings.chosen.items():
        rivals = [r.values for r in findings.results if r.group == group]
        picked = {k: v for k, v in result.values.items() if any(r[k] != v for r in rivals)}
        row = {"Compared": group, "Picked on validation": describe(picked | result.tuned)}
        row |= _scores(result)
        row |= comparison(findings.differences.get(group), experiment.equivalence_margin)
        row["Paper's AUC"] = _number(experiment.paper_auc.get(group), ".4f")
        rows.append(row | {"Paper's ms": _number(experiment.paper_ms.get(group), "g")})
    return without_empty_columns(rows)


def setting_rows(results: list[Result]) -> Rows:
    rows = [{k: str(v) for k, v in (r.values | r.tuned).items()} | _scores(r) for r in results]
    return without_empty_columns(rows)


def _scores(result: Result) -> dict[str, str]:
    test = mean_and_deviation(result.by_seed("test")) if result.tested else ""
    return {
        measure("valid", result.metric): mean_and_deviation(result.by_seed("valid")),
        measure("test", result.metric): test,
        "Distance from even": _number(result.attention_distance, ".3f"),
        "Response, ms": _number(result.response_ms, ".1f"),
    }


def comparison(difference: Difference | None, equivalence_margin: float) -> dict[str, str]:
    if difference is None:
        return dict.fromkeys(("Difference (95%)", "Verdict", "Detectable"), "")
    return {
        "Difference (95%)": with_interval(difference),
        "Verdict": difference.verdict(equivalence_margin),
        "Detectable": f"{difference.detectable:.4f}" if difference.bounded else "none",
    }


def with_interval(difference: Difference) -> str:
    mean, low, high = map(signed, (difference.mean, difference.low, difference.high))
    return f"{mean} ({low} to {high})" if difference.bounded else f"{mean} (needs more seeds)"


def signed(value: float) -> str:
    """What rounds to zero has no sign."""
    return f"{value:+.4f}" if round(value, 4) else "0.0000"


def mean_and_deviation(values: np.ndarray) -> str:
    return f"{values.mean():.4f}" + (f" ± {values.std(ddof=1):.4f}" if len(values) > 1 else "")


def _number(value: float | None, style: str) -> str:
    return "" if value is None else format(value, style)
