"""The answer to "should we ship this?", in words for someone who knows no metric."""

from typing import NamedTuple

from bst_jax.reports.comparisons import Comparison, Standing
from bst_jax.reports.text_tables import listed

_MEANINGS = {
    "click_lift": (
        "Gains are shares of today's clicks. They assume that users notice each position as often "
        "as they do today, and that the same items are shown. They can be far too high if today's "
        "order uses knowledge of a user that the log lacks. Only an A/B test can confirm them."
    ),
    "request AUC": (
        "Request AUC is how often a clicked item is put above an unclicked one of the same list. "
        "A random order has 0.5, and a perfect one has 1."
    ),
    "AUC": (
        "AUC is how often a positive row scores higher than a negative one. Guessing has 0.5, and "
        "a perfect model has 1."
    ),
    "recall": "Recall is the share of a user's next items that were in their recommended list.",
}


class Verdict(NamedTuple):
    answer: str
    tone: str  # yes, no or unclear
    findings: list[str]
    meaning: str  # of the measure


def verdict_on(standing: Standing) -> Verdict:
    answer, tone = _answer(standing)
    meaning = _MEANINGS[standing.measure.partition("@")[0]]
    return Verdict(answer, tone, [*_findings(standing), *standing.remarks], meaning)


def _answer(standing: Standing) -> tuple[str, str]:
    rules = standing.rules
    if standing.earlier and standing.earlier.loses:
        return "No. Keep the earlier model, which does better.", "no"
    if losses := [own for own in rules if own.loses]:
        return f"No. The model loses to {min(losses, key=lambda own: own.gain).rival}.", "no"
    if not rules:
        return (
            "Unknown. No simple rule applies to this log, so there is nothing to beat.",
            "unclear",
        )
    if all(own.wins for own in rules):
        if standing.earlier and not standing.earlier.wins:
            return "Yes, though the update only ties with the earlier model.", "yes"
        return "Yes. It is worth an A/B test.", "yes"
    if any(own.is_undecided for own in rules):
        return "This log cannot tell.", "unclear"
    if standing.order_shown and standing.order_shown.wins:
        return "Perhaps. It beats the order shown, but a simple rule may do as well.", "unclear"
    return "Not yet. The model does not clearly beat the simple rules.", "unclear"


def _findings(standing: Standing) -> list[str]:
    findings = []
    if standing.earlier:
        findings.append(_sentence("The update", standing.earlier, standing))
    shown, best = standing.order_shown, standing.best_rule
    if shown and standing.in_clicks:
        findings.append(_gain_in_clicks(shown))
    elif shown and not shown.is_undecided:
        findings.append(_sentence("The model", shown, standing))
    if best:
        rival = f"the best simple rule, {best.rival}"
        findings.append(_sentence("The model", best._replace(rival=rival), standing))

    others = [own for own in standing.rules if own not in (shown, best) and not own.is_undecided]
    if not best and (wins := [own.rival for own in others if own.wins]):
        findings.append(f"The model beats {listed(wins)}.")
    if losses := [own.rival for own in others if own.loses]:
        findings.append(f"It loses to {listed(losses)}.")
    if ties := [own.rival for own in others if not (own.wins or own.loses)]:
        findings.append(f"It only ties with {listed(ties)}.")
    if undecided := [own.rival for own in standing.rules if own.is_undecided]:
        findings.append(
            f"The model cannot be compared with {listed(undecided)}. Users click what is shown "
            "first, so logged clicks favour any rule that follows the old order."
        )
    return findings


def _gain_in_clicks(shown: Comparison) -> str:
    if not shown.interval:
        return "Too few users were held out to estimate the gain in clicks."
    low, high = shown.interval
    amount = f"{abs(shown.gain):.1%} {'more' if shown.gain >= 0 else 'fewer'} clicks"
    tie = "" if shown.wins or shown.loses else " That includes no change, so it is only a tie."
    return (
        f"The model's order would bring an estimated {amount} than the order shown. The true "
        f"change is most likely between {low:+z.1%} and {high:+z.1%}.{tie}"
    )


def _sentence(subject: str, comparison: Comparison, standing: Standing) -> str:
    if not comparison.interval:
        return f"{subject} cannot be compared with {comparison.rival}: too few users were held out."
    verb = "beats" if comparison.wins else "loses to" if comparison.loses else "only ties with"
    low, high = map(standing.amount, comparison.interval)
    unit = "of today's clicks" if standing.in_clicks else standing.measure
    gain = standing.amount(comparison.gain)
    return f"{subject} {verb} {comparison.rival}: {gain} {unit} ({low} to {high})."
