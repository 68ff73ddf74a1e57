"""How well a run ordered the rows of each request, in words and as tables."""

from bst_jax.evaluation.request_metrics import NAMES
from bst_jax.reports.ranking_table import outcomes_by, sentence

RULES = {
    "order_shown": "the order shown",
    "recent_click_rate": "the recent click rate",
    "latest_item": "the latest item first",
}
_NO_RULE = "No simple rule applies, since the log has ready-made histories and no order shown."


def section(metrics: dict) -> dict | None:
    """Of the test requests, or else of validation's. None for a log without any."""
    split = _split(metrics)
    if not (own := metrics[split].get("requests")):
        return None
    earlier = metrics.get("parent", {}).get(split, {}).get("requests")
    named = {"the model": own} | ({"the earlier model": earlier} if earlier else {})
    named |= {RULES[name]: theirs for name, theirs in own["baselines"].items()}
    worth = metrics["diagnostics"].get("input_worth", {})
    outcomes = outcomes_by("auc", own["baselines"], RULES)
    return {
        "verdict": sentence(f"{split} request AUC", outcomes) if outcomes else _NO_RULE,
        "scope": f"Means over the {own['count']:,} {split} requests that have both labels.",
        "rows": [
            {"Ordered by": name} | {key.upper(): _cell(theirs, key) for key in NAMES}
            for name, theirs in named.items()
        ],
        "slices": [_slice_row(each) for each in own["slices"]],
        "worth": [{"Input": name, "Request AUC lost": f"{x:z.4f}"} for name, x in worth.items()],
    }


def warnings(metrics: dict) -> list[str]:
    baselines = metrics[_split(metrics)].get("requests", {}).get("baselines", {})
    if not (better := outcomes_by("auc", baselines, RULES).get("loses to")):
        return []
    return [
        f"Whatever its pooled AUC, the model orders a request worse than a simple rule: "
        f"{'; '.join(better)}. The recipe :timeline trains for this task; declare the column of "
        "positions in data.features.context, if there is one."
    ]


def _split(metrics: dict) -> str:
    return "test" if "requests" in metrics.get("test", {}) else "valid"


def _cell(own: dict, name: str) -> str:
    ends = own["intervals"][name]
    return f"{own[name]:.4f}" + (f" ± {(ends[1] - ends[0]) / 2:.4f}" if ends else "")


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
