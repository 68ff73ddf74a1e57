"""How well a run ordered the rows of each request, as tables."""

from bst_jax.evaluation.request_metrics import NAMES
from bst_jax.evaluation.requests import CLICK_LIFT
from bst_jax.reports.comparisons import EARLIER_MODEL, RULES, request_standing
from bst_jax.reports.text_tables import listed, without_empty_columns

_LIFT = "Clicks gained"
_HEADINGS = dict(zip(NAMES, ("AUC on logged clicks", "MRR", "NDCG@10"), strict=True))
_MEANINGS = {
    _LIFT: "The estimated change in clicks if this order had been shown.",
    _HEADINGS["auc"]: "How often a clicked item comes above an unclicked one of the same request.",
    _HEADINGS["mrr"]: "The mean of 1 over the place of the first clicked item.",
    "NDCG@10": "How near the clicked items are to the top ten's best places; 1 is perfect.",
}
_RULE_MEANINGS = {
    "recent_click_rate": "Items by their click rate in their latest impressions.",
    "clicks_over_expected": "Items by their clicks, over those that their positions would explain.",
    "latest_item": "The item that the user last clicked or viewed, and then the rest as shown.",
}


def section(metrics: dict) -> dict | None:
    """Of the test requests, or else of validation's. None for a log without any."""
    split = _split(metrics)
    if not (own := metrics[split].get("requests")):
        return None
    rows = _model_rows("the model", own)
    if earlier := metrics.get("parent", {}).get(split, {}).get("requests"):
        rows += _model_rows(EARLIER_MODEL, earlier)
    rows += [_row(RULES[name], theirs, theirs) for name, theirs in own["baselines"].items()]
    rows = without_empty_columns(rows)
    meanings = {heading: text for heading, text in _MEANINGS.items() if heading in rows[0]}
    for name in filter(_RULE_MEANINGS.__contains__, own["baselines"]):
        meanings[RULES[name].capitalize()] = _RULE_MEANINGS[name]
    scope = (
        f"AUC, MRR and NDCG are means over the {own['count']:,} {split} requests that have both "
        "labels."
    )
    if "order_shown" in own["baselines"]:
        scope += " They are measured on logged clicks, which favour the order shown."
    worth = metrics["diagnostics"].get("input_worth", {})
    return {
        "scope": scope,
        "rows": rows,
        "meanings": meanings,
        "slices": own["slices"],
        "slice_rows": [_slice_row(each) for each in own["slices"]],
        "worth": [{"Input": name, "Request AUC lost": f"{x:z.4f}"} for name, x in worth.items()],
    }


def warnings(metrics: dict) -> list[str]:
    if not (own := metrics[_split(metrics)].get("requests")):
        return []
    better = [rule.rival for rule in request_standing(own, {}, metrics).rules if rule.loses]
    if not better:
        return []
    return [
        f"Whatever its pooled AUC, the model orders a request worse than a simple rule: "
        f"{listed(better)}. The recipe :timeline trains for this task."
    ]


def _split(metrics: dict) -> str:
    return "test" if "requests" in metrics.get("test", {}) else "valid"


def _model_rows(name: str, own: dict) -> list[dict[str, str]]:
    """A model that reads positions has a second row, for scores that no service can give."""
    if "served" not in own:
        return [_row(name, own, own)]
    return [
        _row(f"{name}, as served", own["served"], own),
        _row(f"{name}, told the positions", own),
    ]


def _row(name: str, own: dict, with_lift: dict | None = None) -> dict[str, str]:
    lift = _cell(with_lift, CLICK_LIFT, "+z.1%") if with_lift and CLICK_LIFT in with_lift else ""
    cells = {heading: _cell(own, key, ".4f") for key, heading in _HEADINGS.items()}
    return {"Ordered by": name, _LIFT: lift} | cells


def _cell(own: dict, name: str, form: str) -> str:
    ends = own["intervals"][name]
    margin = (ends[1] - ends[0]) / 2 if ends else 0
    return f"{own[name]:{form}}" + (f" ± {margin:{form.lstrip('+')}}" if margin else "")


def _slice_row(own: dict) -> dict[str, str]:
    row = {
        "Slice": f"{own['by']}: {own['value'][:40]}",
        "Requests": f"{own['count']:,}",
        **{name.upper(): f"{own[name]:.4f}" for name in NAMES},
    }
    if not (rules := own["baselines"]):
        return row
    best = max(rules, key=rules.get)
    return row | {"Best rule": RULES[best], "Its AUC": f"{rules[best]:.4f}"}
