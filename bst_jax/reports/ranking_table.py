"""How well a run ranked the catalogue, in words and as a table."""

from bst_jax.evaluation.metrics import title
from bst_jax.evaluation.ranking import FEWEST_USERS
from bst_jax.reports.text_tables import Rows, listed, without_empty_columns

BASELINES = {
    "popular": "most popular",
    "recently_popular": "recently popular",
    "buy_again": "buy it again",
    "neighbours": "item-to-item neighbours",
    "ease": "EASE",
    "tifu_knn": "TIFU-KNN",
}
STAGES = {"network": "its network alone", "counts": "its counts alone"}


def outcomes(ranking: dict) -> dict[str, list[str]]:
    """The baselines' titles, by how the model's recall compares with theirs."""
    metric = f"recall@{ranking['k'][0]}"
    found: dict[str, list[str]] = {"beats": [], "loses to": [], "is not distinguishable from": []}
    for name, own in ranking["baselines"].items():
        low, high = own["model_gain"][metric] or (0, 0)
        outcome = "beats" if low > 0 else "loses to" if high < 0 else "is not distinguishable from"
        found[outcome].append(BASELINES[name])
    return {outcome: names for outcome, names in found.items() if names}


def verdict(ranking: dict, split: str) -> str:
    clauses = [f"{outcome} {listed(names)}" for outcome, names in outcomes(ranking).items()]
    return f"By {split} recall@{ranking['k'][0]}, at 95%, the model {'; it '.join(clauses)}."


def scope(ranking: dict) -> str:
    users, whole = ranking["users"], ranking["of_users"]
    sample = f"a sample of {users:,} of the " if users < whole else ""
    return (
        f"All {ranking['items']:,} items were ranked for the next basket of {sample}{whole:,} "
        f"returning users. Items that a user had seen were {ranking['seen']}d."
    )


def table_rows(ranking: dict, earlier: dict | None = None) -> Rows:
    def cell(own: dict, name: str) -> str:
        if own.get(name) is None:
            return ""
        ends = own["intervals"][name] if own["users"] >= FEWEST_USERS else None
        return f"{own[name]:.4f}" + (f" ± {(ends[1] - ends[0]) / 2:.4f}" if ends else "")

    def row(name: str, own: dict, k: int) -> dict[str, str]:
        cells = {_heading(m): cell(own, m) for m in ranking["intervals"] if m.endswith(f"@{k}")}
        cells |= {f"Recall, {part}": cell(own[part], f"recall@{k}") for part in ("repeat", "new")}
        cells["Recall, new only"] = cell(own.get("new_only", {}), f"recall@{k}")
        cells["Coverage"] = f"{own[f'coverage@{k}']:.1%}"
        cells["Gini"] = f"{own[f'gini@{k}']:.3f}" if f"gini@{k}" in own else ""
        return {"Ranked by": name, "K": str(k), **cells}

    named = {"the model": ranking} | {STAGES[n]: x for n, x in ranking.get("stages", {}).items()}
    named |= {"the earlier model": earlier} if earlier else {}
    named |= {BASELINES[name]: own for name, own in ranking["baselines"].items()}
    rows = [row(*pair, k) for k in ranking["k"] for pair in named.items()]
    blank = {heading: "" for own in rows for heading in own}
    return without_empty_columns([blank | own for own in rows])


def _heading(metric: str) -> str:
    text = title(metric).partition("@")[0]
    return text[0].upper() + text[1:]
