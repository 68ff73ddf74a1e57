"""What was understood of a log, as small tables for people."""

from bst_jax.analysis.text_tables import Rows
from bst_jax.batch import FIRST_CODE, UNKNOWN
from bst_jax.data.batches.examples import Split
from bst_jax.data.reading import times
from bst_jax.data.store.events import EventStore
from bst_jax.settings import DataSettings


def data_summary(splits: dict[str, Split], data: DataSettings) -> dict[str, Rows]:
    """The splits, the columns and the dropped rows, as tables by their titles."""
    store = splits["train"].store
    dropped = [{"Reason": why, "Rows": f"{n:,}"} for why, n in store.facts["dropped"].items()]
    tables = {
        "Splits": [_split_row(split) for split in splits.values()],
        "Columns": _columns(store, data),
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


def _columns(store: EventStore, data: DataSettings) -> Rows:
    described = [(field, data.columns[field], field, "id") for field in ("user", "item")]
    for feature in store.features:
        role = f"{feature.scope} feature" if feature.field.startswith("feature") else feature.field
        described.append((feature.field, feature.column, role, feature.kind))
    rows = [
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
    others = [(data.columns.timestamp, "time", store.facts["time_format"])]
    others.append(
        (data.columns.label, "label", _label_rule(data))
        if store.labelled
        else ("(none)", "label", "negatives are sampled")
    )
    others += [
        (data.columns[f"{f}_history"], f"{f} history", "list") for f in store.facts["ready_made"]
    ]
    others += [(str(cross), "cross", "") for cross in data.features.crosses]
    return rows + [dict(zip(rows[0], (*row, "", "", ""), strict=True)) for row in others]


def _label_rule(data: DataSettings) -> str:
    if data.label.threshold is not None:
        return f"at least {data.label.threshold:g}"
    return ", ".join(map(str, data.label.positive_values)) or "0 or 1"


def _unknown_share(store: EventStore, field: str, kind: str, split: str) -> str:
    codes = store.codes(field, store.sample(split))
    if kind == "multi":
        return f"{(store[f'{field}_lists'] == UNKNOWN).any(1)[codes].mean():.1%}"
    return f"{(codes == UNKNOWN).mean():.1%}"
