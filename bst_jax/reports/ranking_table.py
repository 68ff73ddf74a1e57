"""This module says how well a run recommended from the whole catalogue, in words and as a table.

Its functions take `ranking`, which is the entry of that name for one split in `metrics.json`.

The model is to predict each user's next basket, which is their positive events at one timestamp.
"Recall, repeat" counts only the basket's items that the user had before, and "Recall, new" only the
others. "Recall, new only" also keeps the user's earlier items out of the recommended list.
"""

from bst_jax.evaluation.metrics import title
from bst_jax.evaluation.ranking import MIN_USERS
from bst_jax.reports.text_tables import Rows, listed, without_empty_columns

# The title of each simple recommender, by its name in the metrics.
BASELINES = {
    "popular": "most popular",
    "recently_popular": "recently popular",
    "buy_again": "buy it again",
    "neighbours": "item-to-item neighbours",
    "ease": "EASE",
    "tifu_knn": "TIFU-KNN",
}
# The next-item model's second stage re-ranks its network's items with counts from the log. Each of
# the two kinds of input is also measured alone, and so are the network's exported vectors.
STAGES = {
    "network": "its network alone",
    "counts": "its counts alone",
    "vectors": "its vectors alone",
}


def main_recall(ranking: dict) -> str:
    """Returns the name of the metric that rankers are judged by, such as "recall@10"."""
    return f"recall@{ranking['k'][0]}"


def best_rule(figures_by_rule: dict[str, dict], metric: str) -> str:
    """Returns the name of the baseline with the highest metric. Of equal ones, the first wins."""
    return max(figures_by_rule, key=lambda name: figures_by_rule[name][metric])


def baselines_by_outcome(ranking: dict) -> dict[str, list[str]]:
    """Groups the baselines' titles by whether the model beats them, loses or is level in recall."""
    metric = main_recall(ranking)
    groups: dict[str, list[str]] = {"beats": [], "loses to": [], "is not distinguishable from": []}
    for name, baseline in ranking["baselines"].items():
        low, high = baseline["model_gain"][metric] or (0, 0)
        if low > 0:
            outcome = "beats"
        elif high < 0:
            outcome = "loses to"
        else:
            outcome = "is not distinguishable from"
        groups[outcome].append(BASELINES[name])
    return {outcome: titles for outcome, titles in groups.items() if titles}


def verdict(ranking: dict, split: str) -> str:
    """Returns one sentence on how the model compares with the baselines."""
    groups = baselines_by_outcome(ranking)
    clauses = [f"{outcome} {listed(titles)}" for outcome, titles in groups.items()]
    return f"By {split} recall@{ranking['k'][0]}, at 95%, the model {'; it '.join(clauses)}."


def scope(ranking: dict) -> str:
    """Says which items were ranked, and for which users."""
    measured_users = ranking["users"]
    all_users = ranking["of_users"]
    sample = f"a sample of {measured_users:,} of the " if measured_users < all_users else ""
    return (
        f"All {ranking['items']:,} items were ranked for the next basket of {sample}{all_users:,} "
        f"returning users. Items that a user had seen were {ranking['seen']}d."
    )


def table_rows(models: dict[str, dict], earlier: dict | None = None) -> Rows:
    """Returns a row for each list length and each ranker: the models, their stages and the rivals.

    `models` holds each model's `ranking` by its title. They share their users and their baselines.
    """
    rankers = {}
    for model, ranking in models.items():
        rankers[model] = ranking
        for name, stage in ranking.get("stages", {}).items():
            rankers[STAGES[name]] = stage
    ranking = next(iter(models.values()))
    if earlier:
        rankers["the earlier model"] = earlier
    for name, baseline in ranking["baselines"].items():
        rankers[BASELINES[name]] = baseline

    rows = []
    for k in ranking["k"]:
        metrics = [metric for metric in ranking["intervals"] if metric.endswith(f"@{k}")]
        rows += [_row(name, figures, metrics, k) for name, figures in rankers.items()]
    # Every row needs every column, in the same order.
    blank_row = {heading: "" for row in rows for heading in row}
    return without_empty_columns([blank_row | row for row in rows])


def _row(ranker: str, figures: dict, metrics: list[str], k: int) -> dict[str, str]:
    row = {"Ranked by": ranker, "K": str(k)}
    for metric in metrics:
        row[_heading(metric)] = figure_with_margin(figures, metric)
    recall = f"recall@{k}"
    row["Recall, repeat"] = figure_with_margin(figures["repeat"], recall)
    row["Recall, new"] = figure_with_margin(figures["new"], recall)
    row["Recall, new only"] = figure_with_margin(figures.get("new_only", {}), recall)
    row["Coverage"] = f"{figures[f'coverage@{k}']:.1%}"
    row["Gini"] = f"{figures[f'gini@{k}']:.3f}" if f"gini@{k}" in figures else ""
    return row


def figure_with_margin(figures: dict, metric: str) -> str:
    """Formats a metric, with the half-width of its interval if enough users were measured."""
    if figures.get(metric) is None:
        return ""
    value = f"{figures[metric]:.4f}"
    if figures["users"] < MIN_USERS or not figures["intervals"][metric]:
        return value
    low, high = figures["intervals"][metric]
    return f"{value} ± {(high - low) / 2:.4f}"


def _heading(metric: str) -> str:
    """Returns a metric's title without its list length, starting with a capital."""
    name = title(metric).partition("@")[0]
    return name[0].upper() + name[1:]
