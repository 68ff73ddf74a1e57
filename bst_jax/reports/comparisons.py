"""A run's paired gains over its rivals, by the measure that suits what it serves."""

from dataclasses import dataclass, field
from typing import NamedTuple

from bst_jax.evaluation.requests import CLICK_LIFT
from bst_jax.evaluation.rows import ITEM_AND_POSITION, ITEM_RATE
from bst_jax.reports.ranking_table import BASELINES

ORDER_SHOWN, EARLIER_MODEL = "the order shown", "the earlier model"
RULES = {
    "order_shown": ORDER_SHOWN,
    "recent_click_rate": "the recent click rate",
    "clicks_over_expected": "the position-adjusted click rate",
    "latest_item": "the latest item first",
}
_READ_THE_ORDER = ("order_shown", "latest_item")  # The latter keeps the other items as shown.


class Comparison(NamedTuple):
    """The model's figure less a rival's, on the same users."""

    rival: str
    interval: list[float] | None  # at 95%; None with too few users
    is_fair: bool = True  # False if the measure favours the rival, so that only a win counts

    @property
    def gain(self) -> float:
        return sum(self.interval) / 2 if self.interval else 0.0

    @property
    def wins(self) -> bool:
        return bool(self.interval and self.interval[0] > 0)

    @property
    def loses(self) -> bool:
        return bool(self.is_fair and self.interval and self.interval[1] < 0)

    @property
    def is_undecided(self) -> bool:
        """Whether the measure cannot say how the two compare."""
        return not (self.is_fair or self.wins)


@dataclass(frozen=True)
class Standing:
    """How a model compares with simple rules and, in an update, with the earlier model."""

    measure: str  # such as `request AUC`
    rules: list[Comparison]  # the order shown is among them, if the log tells it
    earlier: Comparison | None
    remarks: list[str] = field(default_factory=list)  # on what the measure cannot say

    @property
    def in_clicks(self) -> bool:
        return self.measure == CLICK_LIFT

    @property
    def order_shown(self) -> Comparison | None:
        return next((own for own in self.rules if own.rival == ORDER_SHOWN), None)

    @property
    def best_rule(self) -> Comparison | None:
        """The rule over which the model gains least, other than the order shown.

        There is none if the measure cannot judge one of them, since that one may be the best.
        """
        rules = [own for own in self.rules if own.rival != ORDER_SHOWN]
        if any(own.is_undecided for own in rules):
            return None
        return min(rules, key=lambda own: own.gain, default=None)

    def amount(self, gain: float) -> str:
        return f"{gain:+z.1%}" if self.in_clicks else f"{gain:+z.4f}"


def judged_split(metrics: dict) -> str:
    return "test" if "test" in metrics else "valid"


def standing_of(metrics: dict) -> Standing:
    """The standing by the model's use: to order a request, to recommend, or to score rows."""
    split = judged_split(metrics)
    own = metrics[split]
    earlier = metrics.get("parent", {}).get(split, {})
    if "requests" in own and (metrics["predicts_labels"] or "ranking" not in own):
        return request_standing(own["requests"], earlier.get("requests", {}), metrics)
    if "ranking" in own:
        return _catalogue_standing(own["ranking"], earlier.get("ranking", {}))
    return _row_standing(own, earlier, metrics["labelled"])


def request_standing(requests: dict, earlier: dict, metrics: dict) -> Standing:
    """By the served order's click lift. Without one, it goes by that order's request AUC."""
    rules = requests["baselines"]
    bias = metrics.get("position_bias")
    if bias and bias["falls"] and CLICK_LIFT in requests:
        by_clicks = [Comparison(RULES[n], x["model_gain"][CLICK_LIFT]) for n, x in rules.items()]
        return Standing(CLICK_LIFT, by_clicks, _over_earlier(earlier, CLICK_LIFT))

    favoured, remark = _limits_of_logged_clicks(bias, "order_shown" in rules)
    by_auc = [
        Comparison(
            RULES[name], own.get("served_gain", own["model_gain"])["auc"], name not in favoured
        )
        for name, own in rules.items()
    ]
    # Two models that are both told the positions are compared fairly on logged clicks.
    return Standing("request AUC", by_auc, _over_earlier(earlier, "auc"), [remark])


def _limits_of_logged_clicks(bias: dict | None, tells_order: bool) -> tuple[tuple[str, ...], str]:
    """The rules that logged clicks favour, and why the verdict has no gain in clicks."""
    if bias is None:
        remark = "The gain in clicks cannot be estimated, since the log has no display positions."
        if not tells_order:
            return (), remark
        return _READ_THE_ORDER, f"{remark} Name their column in data.columns.position."
    if not bias["falls"]:
        return (), (
            "Clicks do not clearly fall with the position, so another order of the same items "
            "may gain none. The model is judged by how well it tells which items are clicked."
        )
    reason = bias["doubt"] or "No held-out click has a position."
    return tuple(RULES), f"The gain in clicks cannot be estimated. {reason}"


def _catalogue_standing(ranking: dict, earlier: dict) -> Standing:
    metric = f"recall@{ranking['k'][0]}"
    rules = [
        Comparison(BASELINES[name], own["model_gain"][metric])
        for name, own in ranking["baselines"].items()
    ]
    return Standing(metric, rules, _over_earlier(earlier, metric))


def _row_standing(own: dict, earlier: dict, labelled: bool) -> Standing:
    titles = {
        ITEM_RATE: f"the item's {'click rate' if labelled else 'popularity'}",
        ITEM_AND_POSITION: "the item's click rate and its position",
    }
    rules = [Comparison(titles[name], gain) for name, gain in own.get("auc_gain", {}).items()]
    remark = (
        "The gain in clicks cannot be estimated, since the log has no requests of several items. "
        "If a column tells them apart, name it in data.columns.request."
    )
    return Standing("AUC", rules, _over_earlier(earlier, "auc"), [remark])


def _over_earlier(earlier: dict, metric: str) -> Comparison | None:
    gains = earlier.get("model_gain", {})
    return Comparison(EARLIER_MODEL, gains[metric]) if metric in gains else None
