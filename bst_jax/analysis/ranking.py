"""Hit rate, recall and NDCG of ranked lists, and how a run's report tells them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from bst_jax.analysis.statistics import CONFIDENCE
from bst_jax.analysis.text_tables import Rows, without_empty_columns
from bst_jax.settings import RANKING_METRICS

BASELINES = {
    "popular": "most popular",
    "recently_popular": "recently popular",
    "buy_again": "buy it again",
    "neighbours": "item-to-item neighbours",
}


class Truth(NamedTuple):
    """The distinct items of each user's next basket, as pairs."""

    owners: np.ndarray
    columns: np.ndarray
    repeated: np.ndarray  # whether the user had the item before

    def where(self, kept: np.ndarray) -> "Truth":
        return Truth(*(x[kept] for x in self))


def by_user(top: np.ndarray, truth: Truth, cutoffs: Sequence[int]) -> dict[str, np.ndarray]:
    """Each metric for the users who have any item in `truth`. `top` is [users, k] columns."""
    sizes = np.bincount(truth.owners, minlength=len(top))
    pairs, ranks = np.nonzero(top[truth.owners] == truth.columns[:, None])
    gains, metrics = 1 / np.log2(2 + np.arange(max(top.shape[1], sizes.max()))), {}
    for k in cutoffs:
        owners = truth.owners[pairs[ranks < k]]
        hits = np.bincount(owners, minlength=len(top))[sizes > 0]
        gained = np.bincount(owners, gains[ranks[ranks < k]], len(top))[sizes > 0]
        metrics[f"hit_rate@{k}"] = (hits > 0).astype(float)
        metrics[f"recall@{k}"] = hits / sizes[sizes > 0]
        metrics[f"ndcg@{k}"] = gained / gains.cumsum()[np.minimum(sizes[sizes > 0], k) - 1]
    return metrics


def interval(values: np.ndarray) -> list[float] | None:
    """Of the mean over the users."""
    if len(values) < 2:
        return None
    error = values.std(ddof=1) / np.sqrt(len(values))
    margin = stdtrit(len(values) - 1, (1 + CONFIDENCE) / 2) * error
    return [float(values.mean() - margin), float(values.mean() + margin)]


def summarize(top: np.ndarray, truth: Truth, cutoffs: Sequence[int], items: int) -> dict:
    def means(own: Truth) -> dict:
        metrics = by_user(top, own, cutoffs)
        users = len(next(iter(metrics.values())))
        return {name: float(x.mean()) if users else None for name, x in metrics.items()} | {
            "users": users,
            "intervals": {name: interval(x) for name, x in metrics.items()},
        }

    coverage = {f"coverage@{k}": len(np.setdiff1d(top[:, :k], -1)) / items for k in cutoffs}
    parts = {"repeat": truth.where(truth.repeated), "new": truth.where(~truth.repeated)}
    return means(truth) | coverage | {name: means(own) for name, own in parts.items()}


def outcomes(ranking: dict) -> dict[str, list[str]]:
    """The baselines' titles, by how the model's recall compares with theirs."""
    found: dict[str, list[str]] = {"beats": [], "loses to": [], "is not distinguishable from": []}
    for name, own in ranking["baselines"].items():
        low, high = own["model_gain"][f"recall@{ranking['k'][0]}"] or (0, 0)
        outcome = "beats" if low > 0 else "loses to" if high < 0 else "is not distinguishable from"
        found[outcome].append(BASELINES[name])
    return {outcome: names for outcome, names in found.items() if names}


def verdict(ranking: dict, split: str) -> str:
    clauses = [f"{outcome} {_listed(names)}" for outcome, names in outcomes(ranking).items()]
    return f"By {split} recall@{ranking['k'][0]}, at 95%, the model {'; it '.join(clauses)}."


def scope(ranking: dict) -> str:
    users, whole = ranking["users"], ranking["of_users"]
    sample = f"a sample of {users:,} of the " * (users < whole)
    return (
        f"All {ranking['items']:,} items were ranked for the next basket of {sample}{whole:,} "
        f"returning users. Items that a user had seen were {ranking['seen']}d."
    )


def table_rows(ranking: dict, earlier: dict | None = None) -> Rows:
    def cell(own: dict, name: str) -> str:
        if own[name] is None:
            return ""
        ends = own.get("intervals", {}).get(name)
        return f"{own[name]:.4f}" + (f" ± {(ends[1] - ends[0]) / 2:.4f}" if ends else "")

    def row(name: str, own: dict, k: int) -> dict[str, str]:
        cells = {
            text[0].upper() + text[1:]: cell(own, f"{m}@{k}") for m, text in RANKING_METRICS.items()
        }
        cells |= {f"Recall, {part}": cell(own[part], f"recall@{k}") for part in ("repeat", "new")}
        return {"Ranked by": name, "K": str(k), **cells, "Coverage": f"{own[f'coverage@{k}']:.1%}"}

    named = {"the model": ranking} | ({"the earlier model": earlier} if earlier else {})
    named |= {BASELINES[name]: own for name, own in ranking["baselines"].items()}
    return without_empty_columns([row(*pair, k) for k in ranking["k"] for pair in named.items()])


def _listed(names: list[str]) -> str:
    return ", ".join(names[:-1]) + " and " * (len(names) > 1) + names[-1]
