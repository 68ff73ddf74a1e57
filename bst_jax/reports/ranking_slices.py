"""This module says how well a run recommended to new users, and to users with short histories.

Each of those groups is a *slice*. Its metrics lie under `slices` in a split's entry `ranking` of
`metrics.json`, and have the same keys as that entry. Runs of earlier formats have no slices.
"""

from bst_jax.evaluation.ranking import MIN_USERS
from bst_jax.reports.ranking_table import BASELINES, best_rule, figure_with_margin, main_recall
from bst_jax.reports.text_tables import Rows, without_empty_columns

_TITLES = {"new_users": "new users", "short_histories": "users with 1 or 2 events"}
SCOPE = (
    "A new user has no event before their basket, and is ranked as an unknown user is served. "
    "Users with 1 or 2 earlier events are among the returning users too. The best rule is the one "
    "with the highest recall on the slice."
)


def table_rows(models: dict[str, dict]) -> Rows:
    """Returns a row for each slice and model. `models` holds each one's `ranking` by its title."""
    rows = []
    for name, title in _TITLES.items():
        for model, ranking in models.items():
            if figures := ranking.get("slices", {}).get(name):
                rows.append({"Slice": title, "Ranked by": model} | _cells(figures))
    return without_empty_columns(rows)


def warnings(ranking: dict) -> list[str]:
    """Returns a warning for each slice on which the model clearly loses to a rule."""
    found = []
    for name, figures in ranking.get("slices", {}).items():
        if figures["users"] < MIN_USERS:  # So few users may all differ alike by chance.
            continue
        recall = main_recall(figures)
        winners = {
            rule: rival
            for rule, rival in figures["baselines"].items()
            if rival["model_gain"][recall][1] < 0
        }
        if not winners:
            continue
        rule = best_rule(winners, recall)
        found.append(
            f"For {_TITLES[name]}, the model recommends worse than a simple rule: "
            f"{BASELINES[rule]}, with a {recall} of {winners[rule][recall]:.4f} against "
            f"{figures[recall]:.4f}. Use the rule for those users."
        )
    return found


def _cells(figures: dict) -> dict[str, str]:
    """Returns one model's recall on one slice, beside its network's and the best rule's."""
    recall = main_recall(figures)
    rule = best_rule(figures["baselines"], recall)
    rival = figures["baselines"][rule]
    users = f"{figures['users']:,}"
    if figures["users"] < figures["of_users"]:
        users += f" of {figures['of_users']:,}"
    gain = f"{figures[recall] - rival[recall]:+z.4f}"
    if figures["users"] >= MIN_USERS:
        low, high = rival["model_gain"][recall]
        gain += f" ± {(high - low) / 2:.4f}"
    return {
        "Users": users,
        recall.capitalize(): figure_with_margin(figures, recall),
        "Network alone": figure_with_margin(figures["stages"].get("network", {}), recall),
        "Best rule": BASELINES[rule],
        "Its recall": figure_with_margin(rival, recall),
        "Model's gain": gain,
    }
