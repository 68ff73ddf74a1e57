"""Finding damage in the store that a run's folder keeps."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from bst_jax.core.files import DIGESTS, first_damaged, read_json
from bst_jax.data.store.events import EventStore, open_array, open_table


def damaged_file(folder: Path, may_lack_digests: bool) -> Path | None:
    if not may_lack_digests or (folder / DIGESTS).exists():
        return first_damaged(folder)
    # A store of format version 1 has no digests, so its files are held against each other.
    name = "facts.json"
    try:
        for name in _expected_files(read_json(folder / name)):  # noqa: B020
            (open_array if name.endswith(".npy") else open_table)(folder, Path(name).stem)
    except (OSError, ValueError, EOFError, KeyError):
        return folder / name
    odd = (name for name, agrees in _agreements(EventStore(folder)) if not agrees)
    return next((folder / f"{name}.npy" for name in odd), None)


def _expected_files(facts: dict) -> Iterator[str]:
    indexes = ["positive_rows", "positive_offsets"]
    if not facts["labelled"]:
        indexes = ["train_skips", "train_skip_offsets", "all_skips", "all_skip_offsets"]
    arrays = [*facts["fields"], "time", "label", "split", "user_codes", "item_codes", *indexes]
    arrays += ["all_offsets", "item_rows", *(f"{split}_rows" for split in facts["splits"])]
    arrays += [f"past_{field}" for field in facts["ready_made"]]
    arrays += [f"{f['field']}_lists" for f in facts["features"] if f["kind"] == "multi"]
    tables = ["user", "item", *(f["field"] for f in facts["features"] if f["kind"] != "numeric")]
    tables += set(facts["homes"].values()) - {"events"}
    yield from (f"{name}.npy" for name in arrays)
    yield from (f"{name}.parquet" for name in tables)


def _agreements(store: EventStore) -> Iterator[tuple[str, bool | np.bool_]]:
    splits, lists = store.facts["splits"], {f.field for f in store.features if f.kind == "multi"}
    for field in store.facts["fields"].keys() - lists:
        name = f"{field}_codes" if field in ("user", "item") else field
        yield name, 0 < store[name].min() <= store[name].max() < store.table_rows(field)
    offsets, users = store["all_offsets"], np.arange(len(store["user_codes"]))
    yield "all_offsets", (np.diff(offsets) > 0).all() and offsets[-1] == len(store["user"])
    yield "user", np.array_equal(store["user"], np.repeat(users, np.diff(offsets)))
    (items,) = np.nonzero(store["item_rows"] >= 0)
    yield "item_rows", len(np.unique(store["item_rows"][items])) == len(items)
    yield "item", np.array_equal(store["item"].take(store["item_rows"][items], mode="clip"), items)
    yield "time", store["time"].min() == min(split["start"] for split in splits.values())
    yield "label", store["label"].sum() == sum(split["positives"] for split in splits.values())
    if store.labelled:
        yield "positive_rows", np.array_equal(store["positive_rows"], store["label"].nonzero()[0])
