"""This module says what a run has measured of its vectors, for the export that writes them.

A run measures its *frozen* weights, which have seen no held-out row, as a vector index would use
them: by the plain dot product. A *save* is a folder that a loaded model has written. Nothing has
measured its weights, but it keeps the metrics of the run that it came from.
"""

from bst_jax.reports import text_tables
from bst_jax.reports.ranking_table import (
    BASELINES,
    best_rule,
    figure_with_margin,
    main_recall,
    scope,
)

_SPLIT_TITLES = {"test": "test", "valid": "validation"}  # The first that was ranked is shown.
_WHAT_THEY_ARE = (
    "The vectors are the network's. An index orders items by their dot product, with no correction "
    "for repeats and no second stage, so its lists may differ from those of recommend."
)


def summary(metrics: dict) -> str:
    """Returns the vectors' recall beside the model's and the rules', from a folder's metrics."""
    measured = metrics["saved"]["source"]["metrics"] if "saved" in metrics else metrics
    split = next((name for name in _SPLIT_TITLES if "ranking" in measured.get(name, {})), None)
    if split is None:
        return f"{_WHAT_THEY_ARE}\nThe run did not rank the catalogue, so their recall is unknown."

    ranking = measured[split]["ranking"]
    recall = main_recall(ranking)
    rankers = {"the whole model": ranking}
    if vectors := _vector_figures(ranking):
        rankers = {"the vectors": vectors} | rankers
    rules = _by_column(ranking, ranking["baselines"])
    for figures_by_rule in rules.values():
        rule = best_rule(figures_by_rule, recall)
        rankers[BASELINES[rule]] = ranking["baselines"][rule]

    columns = _by_column(ranking, rankers)
    rows = [
        {"Ranked by": name}
        | {column: figure_with_margin(one[name], recall) for column, one in columns.items()}
        for name in rankers
    ]
    lines = [
        _WHAT_THEY_ARE,
        f"\nThis is the {recall} on the {_SPLIT_TITLES[split]} split, beside the best rules:",
        text_tables.plain(rows),
        _scope(ranking),
        "",
        *_findings(columns, rules, recall),
        _other_weights(metrics),
    ]
    return "\n".join(lines).rstrip()


def _vector_figures(ranking: dict) -> dict:
    """Returns what is known of the vectors' metrics, which a run of an earlier format lacks."""
    stages = ranking.get("stages", {})
    if "vectors" in stages:
        return stages["vectors"]
    # Among the items that are new to a user, the vectors give the same order as the network.
    network = stages.get("network", ranking)
    if ranking["seen"] == "exclude":
        return network
    return {"new_only": network["new_only"]} if "new_only" in network else {}


def _by_column(ranking: dict, rankers: dict[str, dict]) -> dict[str, dict[str, dict]]:
    """Returns the rankers' metrics for all items and, if that is a further list, for new items."""
    columns = {"All items": rankers}
    if ranking.get("new_only", {}).get("users"):
        columns["New items"] = {name: one["new_only"] for name, one in rankers.items()}
    return columns


def _scope(ranking: dict) -> str:
    """Says which items were ranked, for which users, and what the column of new items means."""
    if not ranking.get("new_only", {}).get("users"):
        return scope(ranking)
    return f"{scope(ranking)} For the column of new items, they were left out."


def _findings(
    columns: dict[str, dict[str, dict]], rules: dict[str, dict[str, dict]], recall: str
) -> list[str]:
    """Returns a sentence for each column, on whether a rule's recall is above the vectors'."""
    findings = []
    for column, figures_by_ranker in columns.items():
        where = f"On {column.lower()}"
        own = figures_by_ranker.get("the vectors", {}).get(recall)
        rule = best_rule(rules[column], recall)
        best = rules[column][rule][recall]
        if own is None:
            findings.append(f"{where}, the run did not measure the vectors. A new run does.")
        elif best > own:
            findings.append(
                f"{where}, a simple rule did better than the vectors: {BASELINES[rule]}, with "
                f"{best:.4f} against {own:.4f}."
            )
        else:
            findings.append(f"{where}, no simple rule did better than the vectors.")
    return findings


def _other_weights(metrics: dict) -> str:
    """Says so if the weights that were measured may not be those that are exported."""
    if "saved" in metrics:
        return (
            "These figures are of the run that this saved model came from, "
            f"{metrics['saved']['source']['folder']}. Nothing has measured what it learned since."
        )
    if metrics.get("refit"):
        return (
            "These figures come from weights that had not seen the held-out rows. The exported "
            "weights have since learned from those rows too."
        )
    return ""
