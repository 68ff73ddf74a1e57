"""A sweep's tables in LaTeX, one of them as a paper prints it. They need no package."""

import re

from bst_jax.config.experiments import Experiment
from bst_jax.evaluation.findings import Findings, Result
from bst_jax.reports.sweep_tables import mean_and_deviation, measure, signed
from bst_jax.reports.text_tables import Rows, without_empty_columns

_GREEK = r"""\alpha \beta \gamma \delta \epsilon \zeta \eta \theta \iota \kappa \lambda \mu \nu
    \xi o \pi \rho \varsigma \sigma \tau \upsilon \phi \chi \psi \omega""".split()  # noqa: SIM905
_SYMBOLS = {"±": r"\pm", "†": r"^\dagger", "−": "-", "≤": r"\le", "≥": r"\ge", "Δ": r"\Delta"}
_SYMBOLS |= {chr(ord("α") + at): name for at, name in enumerate(_GREEK)}
_SPECIAL = str.maketrans(
    {
        # After a line's end, these two would be read as its argument.
        "[": "{[}",
        "*": "{*}",
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
    }
    | {symbol: f"${formula}$" for symbol, formula in _SYMBOLS.items()}
    | {character: f"\\{character}" for character in "&%$#_{}"}
)
_SIGN = re.compile(r"(?<![^\s(=])[-+](?=\d)")


def text(words: str) -> str:
    return _SIGN.sub(r"$\g<0>$", " ".join(words.split()).translate(_SPECIAL))


def tabular(rows: Rows) -> str:
    head, *body = (
        " & ".join(map(text, line)) + r" \\" for line in (rows[0], *(r.values() for r in rows))
    )
    start = rf"\begin{{tabular}}{{{'l' * len(rows[0])}}}"
    return "\n".join([start, r"\hline", head, r"\hline", *body, r"\hline", r"\end{tabular}"])


def table(rows: Rows, caption: str, name: str) -> str:
    """A float, with the label `tab:` and the name's letters and digits."""
    label = "-".join(re.findall("[a-z0-9]+", name.lower()))
    heading = [rf"\caption{{{text(caption)}}}", rf"\label{{tab:{label}}}", r"\smallskip"]
    style = r"\centering\small\setlength{\tabcolsep}{4pt}\renewcommand{\arraystretch}{1.15}"
    return "\n".join([r"\begin{table}", style, *heading, tabular(rows), r"\end{table}"])


def paper_table(experiment: Experiment, findings: Findings, simulated: bool) -> str:
    heading, grouped = measure(findings.split, findings.metric), list(findings.chosen) != [""]
    ranked = sorted(findings.results, key=lambda result: -result.selection_value)
    rows = [
        _names(result, experiment)
        | {heading: mean_and_deviation(result.by_seed(findings.split))}
        | {"Difference (95% interval)": _difference(result.group, findings)}
        for result in (findings.chosen.values() if grouped else ranked)
    ]
    seeds, periods = len(set(experiment.seeds)), experiment.periods
    sentences = {
        experiment.title + ("" if experiment.title.endswith((".", "?")) else "."): True,
        "The data is simulated.": simulated,
        f"{heading} is the mean ± standard deviation over {seeds} seeds.": seeds > 1,
        "Each row is one seed.": seeds == 1,
        f"A seed's figure is its mean over {periods} test periods.": periods > 1,
        "Each row's other settings were chosen on validation data.": experiment.tune
        or (grouped and len(findings.results) > len(rows)),
        "Differences are from the reference, paired by seed and by user, with Bonferroni's "
        "correction; † marks an interval that excludes 0.": _has_intervals(findings),
        "Some trials have not finished.": not findings.complete,
    }
    caption = " ".join(sentence for sentence, holds in sentences.items() if holds)
    return table(without_empty_columns(rows), caption, experiment.title)


def _names(result: Result, experiment: Experiment) -> dict[str, str]:
    if experiment.variants:
        return {"Model": result.group}
    keys = [experiment.compare] if experiment.compare else result.values
    return {_heading(key): _value(result.values[key]) for key in keys}


def _heading(key: str) -> str:
    return key.rpartition(".")[2].removeprefix("num_").replace("_", " ").capitalize()


def _value(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _difference(group: str, findings: Findings) -> str:
    if group == findings.reference and _has_intervals(findings):
        return "reference"
    if not (difference := findings.differences.get(group)) or not _has_intervals(findings):
        return ""
    mark = "†" if difference.low > 0 or difference.high < 0 else ""
    return f"{signed(difference.mean)} ({signed(difference.low)}, {signed(difference.high)}){mark}"


def _has_intervals(findings: Findings) -> bool:
    return any(difference.bounded for difference in findings.differences.values())
