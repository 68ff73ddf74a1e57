"""This module converts a run's folder of an earlier format to the current one, as it is read.

It is the only module that knows a run's format version. A folder of an earlier format opens, keeps
its scores, exports, and can be the parent of an update. It is never written to, so nothing trains
inside it.
"""

from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any
from unicodedata import is_normalized

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bst_jax.config.overrides import flatten
from bst_jax.core.errors import UserError
from bst_jax.core.files import DIGESTS, first_damaged, read_json
from bst_jax.data.reading.conventions import Conventions
from bst_jax.data.store.events import EventStore, open_array, open_table
from bst_jax.data.store.schema import Schema
from bst_jax.settings import DEFAULT_ITEM_DELAY

FORMAT_VERSION = 4

# An earlier config.json lacks the keys that were added later. With these values, its model scores
# as it did. Any other missing key does so at its default, or matters only to training.
VALUES_OF_MISSING_KEYS: dict[str, Any] = {
    # These keys came with format 2.
    "model.baseline_position": True,
    "model.encoder_scale": 1.0,
    "model.qk_norm": False,
    # These came with format 3.
    "data.columns.request": "",
    "data.live_counts": False,
    # These came with format 4.
    "data.position_bias": False,
    "model.quantile_scale": 0.0,
}


def read_versioned(path: Path, newest_version: int) -> dict:
    """Reads a run.json or a sweep.json, and refuses one of a format that is too new."""
    try:
        content = read_json(path)
        is_too_new = content["format_version"] > newest_version
    except (ValueError, LookupError, TypeError):
        raise UserError(
            f"{path} is damaged, or was not written by bst_jax. Copy it again, or give another "
            "folder."
        ) from None
    if is_too_new:
        raise UserError(
            f"{path.parent} has format version {content['format_version']}, and this bst_jax knows "
            f"versions up to {newest_version}. Upgrade bst_jax."
        )
    return content


def _format_version(folder: Path) -> int:
    return read_versioned(folder / "run.json", FORMAT_VERSION)["format_version"]


def refuse_training_in_earlier_format(folder: Path) -> None:
    """Refuses a `--workdir` that holds a run of an earlier format, and says what to do instead."""
    if not (folder / "run.json").exists():
        return
    version = _format_version(folder)
    if version == FORMAT_VERSION:
        return
    if (folder / "metrics.json").exists():
        advice = (
            f"Its results are in {folder / 'metrics.json'}, and `load_run` opens it. To train, "
            f"give a new --workdir. Add --config.train.init_from={folder} to start from its "
            "weights and learn newer events."
        )
    else:
        advice = "It is unfinished. Give a new --workdir, or finish it with that release."
    raise UserError(
        f"{folder} holds a run of an earlier release (format {version}), which this release reads "
        f"but does not train in. {advice}"
    )


def read_stamp(folder: Path) -> dict:
    """Returns the fields of a `Stamp`, from a run's run.json."""
    content = read_versioned(folder / "run.json", FORMAT_VERSION)
    # Format 3 had the last two, for training on in a folder of format 1 or 2.
    for key in ("format_version", "kept", "spelling"):
        content.pop(key, None)
    return content


def read_config(folder: Path) -> dict[str, Any]:
    """Returns the dotted keys of a run's config.json, with their current names and meanings."""
    stored = read_json(folder / "config.json", "Copy it again, or train in a new folder.")
    return convert_config(stored, _format_version(folder))


def convert_config(stored: dict, version: int) -> dict[str, Any]:
    """Converts the content of a config.json of this format version to current dotted keys."""
    keys = VALUES_OF_MISSING_KEYS | flatten(stored)

    # Up to format 3, a delay that nobody had set was stored as a number.
    if version <= 3 and keys.get("data.outcome_delay") == DEFAULT_ITEM_DELAY:
        del keys["data.outcome_delay"]

    # These keys and values no longer exist.
    keys.pop("data.reader_version", None)
    if keys.get("train.select_by") == "gauc":
        keys["train.select_by"] = "auc"
    accumulator = keys.pop("train.adagrad_accumulator", None)
    if accumulator is not None:
        for key in ("train.optimizer", "train.table_optimizer"):
            if keys.get(key) == "adagrad":
                keys.setdefault(f"{key}_options.initial_accumulator_value", accumulator)
    return keys


def read_metrics(folder: Path, remedy: str) -> dict:
    """Returns a run's metrics.json, with the entries that earlier formats lack.

    `remedy` ends the error message if the file is missing or damaged.
    """
    metrics = read_json(folder / "metrics.json", remedy)
    if "steps" in metrics and "batch_size" not in metrics:
        metrics["batch_size"] = read_json(folder / "config.json")["train"]["batch_size"]
    missing_entries: dict[str, Any] = {
        "labelled": True,
        "predicts_labels": True,
        "code": None,
        "commit": None,
        "diagnostics": {"attention_distance": None, "mlp_input_sizes": {}},
    }
    return missing_entries | metrics


def open_store(folder: Path) -> EventStore:
    """Opens a run's event store, with the facts that stores of formats 1 and 2 lack."""
    facts = read_json(folder / "store/facts.json")
    if "spelling" in facts:  # Stores have it since format 3, and need no conversion.
        return EventStore(folder / "store")

    missing_facts: dict[str, Any] = {
        "spelling": _store_spelling(folder),
        "label_column": read_json(folder / "config.json")["data"]["columns"]["label"],
        "conventions": asdict(Conventions()),
        "weighted": False,
        "trained_until": None,
        "outcomes": [],
        "dropped_from": [],
        "notes": [],
        "likely_labels": [],
        "era_edges": [],
        "earlier_rows": [],
    }
    store = EventStore(folder / "store", Schema.from_json(missing_facts | facts))
    if store.schema.trained_until is not None:
        store.arrays.setdefault("trained", store.times <= store.schema.trained_until)
    if store.schema.spelling == "composed" and not _all_texts_are_composed(store):
        # Its vocabularies tell apart the Unicode forms of a text, so its requests have to as well.
        store.schema = replace(store.schema, spelling="uncomposed")
    return store


def _store_spelling(folder: Path) -> str:
    """Returns how the values in a store of format 1 or 2 were spelled.

    The first reader took values as they were written, so that `2.0` was not `2`.
    """
    stamp = read_versioned(folder / "run.json", FORMAT_VERSION)
    if "spelling" in stamp:  # A release of format 3 has trained on in this folder.
        return stamp["spelling"]
    data_keys = read_json(folder / "config.json")["data"]
    reader_version = data_keys.get("reader_version", stamp["format_version"])
    return "as_written" if reader_version == 1 else "composed"


def _all_texts_are_composed(store: EventStore) -> bool:
    """Returns whether every text in the store's tables is in the Unicode form NFC."""
    for table in store.tables.values():
        for column in table.columns:
            if column.type != pa.string():
                continue
            non_ascii = column.filter(pc.invert(pc.string_is_ascii(column)))
            if not all(is_normalized("NFC", text) for text in non_ascii.to_pylist()):
                return False
    return True


def find_damaged_store_file(folder: Path) -> Path | None:
    """Returns a file of a run's store that is missing or damaged, or None if all are whole."""
    store_folder = folder / "store"
    if _format_version(folder) > 1 or (store_folder / DIGESTS).exists():
        return first_damaged(store_folder)

    # Format 1 kept no digests. So each file has to open, and to agree with the others.
    if unreadable_file := _find_unreadable_file(store_folder):
        return unreadable_file
    for array_name, is_consistent in _consistency_checks(open_store(folder)):
        if not is_consistent:
            return store_folder / f"{array_name}.npy"
    return None


def _find_unreadable_file(store_folder: Path) -> Path | None:
    """Returns a file that a store of format 1 must have, but that cannot be opened."""
    read_errors = (OSError, ValueError, EOFError, KeyError)
    try:
        file_names = _expected_files(read_json(store_folder / "facts.json"))
    except read_errors:
        return store_folder / "facts.json"
    for file_name in file_names:
        open_file = open_array if file_name.endswith(".npy") else open_table
        try:
            open_file(store_folder, Path(file_name).stem)
        except read_errors:
            return store_folder / file_name
    return None


def _expected_files(facts: dict) -> list[str]:
    """Returns the names of the files of a store of format 1 that has this facts.json."""
    arrays = [*facts["fields"], "time", "label", "split", "user_codes", "item_codes"]
    if facts["labelled"]:
        arrays += ["positive_rows", "positive_offsets"]
    arrays += ["all_offsets", "item_rows"]
    arrays += [f"{split}_rows" for split in facts["splits"]]
    arrays += [f"past_{field}" for field in facts["ready_made"]]

    tables = ["user", "item"]
    for feature in facts["features"]:
        if feature["kind"] == "multi":
            arrays.append(f"{feature['field']}_lists")
        if feature["kind"] != "numeric":
            tables.append(feature["field"])
    tables += set(facts["homes"].values()) - {"events"}  # These are the side tables.
    return [f"{name}.npy" for name in arrays] + [f"{name}.parquet" for name in tables]


def _consistency_checks(store: EventStore) -> Iterator[tuple[str, bool | np.bool_]]:
    """Yields the names of a store's arrays, each with whether the array agrees with the others.

    A check may rely on those before it, so the caller stops at the first one that fails.
    """
    list_fields = {feature.field for feature in store.features if feature.kind == "multi"}
    for field in store.schema.fields.keys() - list_fields:
        array_name = f"{field}_codes" if field in ("user", "item") else field
        codes = store.arrays[array_name]
        yield array_name, codes.min() > 0 and codes.max() < store.table_rows(field)

    events_per_user = np.diff(store.user_offsets)
    yield "all_offsets", (events_per_user > 0).all() and store.user_offsets[-1] == len(store.users)
    expected_users = np.repeat(np.arange(len(store.user_codes)), events_per_user)
    yield "user", np.array_equal(store.users, expected_users)

    # `item_rows` gives the row of one event of each item, or −1 for an item without one.
    items = np.flatnonzero(store.item_rows >= 0)
    item_rows = store.item_rows[items]
    yield "item_rows", len(np.unique(item_rows)) == len(items)
    yield "item", np.array_equal(store.items.take(item_rows, mode="clip"), items)

    yield "time", store.times.min() == store.schema.start
    positives = sum(split.positives for split in store.schema.splits.values())
    yield "label", store.labels.sum() == positives
    if store.labelled:
        yield "positive_rows", np.array_equal(store.positive_rows, np.flatnonzero(store.labels))
