"""What was understood of a log, as small tables for people."""

from bst_jax.batch import FIRST_CODE, UNKNOWN
from bst_jax.data import times
from bst_jax.data.examples import Split
from bst_jax.data.store import EventStore

Rows = list[dict[str, str]]
_SAMPLE_ROWS = 1_000_000


def data_summary(splits: dict[str, Split]) -> dict[str, Rows]:
    """Tables by their titles."""
    store = splits["train"].store
    dropped = [{"Reason": why, "Rows": f"{n:,}"} for why, n in store.facts["dropped"].items()]
    tables = {
        "Splits": [_split_row(split) for split in splits.values()],
        "Columns": _columns(store),
    }
    return tables | ({"Dropped rows": dropped} if dropped else {})


def _split_row(split: Split) -> dict[str, str]:
    facts = split.store.facts["splits"][split.name]
    return {
        "Split": split.name,
        "Rows": f"{len(split):,}",
        "Sampled negatives": f"{len(split) - facts['events']:,}",
        "Click rate": f"{facts['positives'] / len(split):.1%}",
        "From (UTC)": times.describe(facts["start"]),
        "To": times.describe(facts["end"]),
    }


def _columns(store: EventStore) -> Rows:
    described = [(field, field, "id", "categorical") for field in ("user", "item")]
    for feature in store.features:
        role = f"{feature.scope} feature" if feature.field.startswith("feature") else feature.field
        described.append((feature.field, feature.column, role, feature.kind))
    return [
        {
            "Column": column,
            "Role": role,
            "Kind": kind,
            "Values in training": f"{store.table_rows(field) - FIRST_CODE:,}",
            "Unknown in validation": _unknown_share(store, field, kind, "valid"),
            "Unknown in test": _unknown_share(store, field, kind, "test"),
        }
        for field, column, role, kind in described
    ]


def _unknown_share(store: EventStore, field: str, kind: str, split: str) -> str:
    rows = store[f"{split}_rows"]
    codes = store.codes(field, rows[:: len(rows) // _SAMPLE_ROWS + 1])
    if kind == "multi":
        return f"{(store[f'{field}_lists'] == UNKNOWN).any(1)[codes].mean():.1%}"
    return f"{(codes == UNKNOWN).mean():.1%}"
