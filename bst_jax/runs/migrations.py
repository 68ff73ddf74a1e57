"""What a run's folder of an earlier format holds, in today's. Only this reads a run's version.

These functions only read. A run that trains on gets a new stamp and config, and keeps its store.
"""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any
from unicodedata import is_normalized

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from ml_collections import ConfigDict

from bst_jax.config.checks import resolve
from bst_jax.config.defaults import default_config
from bst_jax.config.overrides import flatten
from bst_jax.core.errors import UserError
from bst_jax.core.files import DIGESTS, first_damaged, read_json
from bst_jax.data.reading.conventions import Conventions
from bst_jax.data.store.events import EventStore, open_array, open_table
from bst_jax.data.store.schema import Schema
from bst_jax.evaluation.metrics import AUTO
from bst_jax.settings import DEFAULT_ITEM_DELAY

FORMAT_VERSION = 4
# By version: the keys whose defaults have changed since, with the values that behave as it did.
# Any other key that a folder lacks does so at its default.
_SINCE_V3 = {"data.position_bias": False, "model.quantile_scale": 0.0}
_SINCE_V2 = {
    "train.refit": False,
    "data.split.ties": "file_order",
    "data.repeat_negatives": False,
    "data.columns.request": "",
    "data.live_counts": False,
    "train.request_weight": 0.0,
}
_SINCE_V1 = {"model.baseline_position": True, "model.encoder_scale": 1.0, "model.qk_norm": False}
_BEFORE_AUTO = {"train.select_by": "auc", "data.history": "all"}
KEPT_DEFAULTS: dict[int, dict[str, Any]] = {
    1: _SINCE_V1 | {"train.min_epoch_steps": 0} | _SINCE_V2 | _SINCE_V3,
    2: _SINCE_V2 | _SINCE_V3,
    3: _SINCE_V3,
}
# Up to version 2, :next_item and the shipped configs gave these other values, which a folder keeps.
_NEXT_ITEM_KEYS = (
    *("data.max_history", "model.candidates", "model.era_dim", "model.num_blocks"),
    *("model.event_reach", "model.logit_scale", "train.batch_size", "train.batch_windows"),
    *("train.softmax_items", "train.num_epochs", "train.id_dropout_rate", "train.dropout_events"),
    *("train.optimizer", "train.optimizer_options.weight_decay", "train.weight_decay"),
    *("train.learning_rate", "train.schedule", "train.average_decay"),
)


def kept_recipe(keys: dict[str, Any]) -> dict[str, Any]:
    """Those of an earlier run's keys that its recipe or its config sets otherwise today."""
    of_recipe = _NEXT_ITEM_KEYS if keys.get("model.name") == "next_item" else ()
    keys = flatten(default_config()) | keys
    return {key: keys[key] for key in ("train.table_update", *of_recipe) if key in keys}


def read_versioned(path: Path, known: int) -> dict:
    try:
        stamp = read_json(path)
        newer = stamp["format_version"] > known
    except (ValueError, LookupError, TypeError):
        raise UserError(
            f"{path} is damaged, or was not written by bst_jax. Copy it again, or give another "
            "folder."
        ) from None
    if newer:
        raise UserError(
            f"{path.parent} has format version {stamp['format_version']}, and this bst_jax knows "
            f"versions up to {known}. Upgrade bst_jax."
        )
    return stamp


def stamp_of(folder: Path) -> dict:
    stamp = read_versioned(folder / "run.json", FORMAT_VERSION)
    version = stamp.pop("format_version")
    if version == 3:
        stamp["kept"] = [*stamp.get("kept", ()), *KEPT_DEFAULTS[version]]
    elif version in KEPT_DEFAULTS:
        config = folder / "config.json"
        keys = flatten(read_json(config)) if config.exists() else {}
        as_written = keys and keys.get("data.reader_version", version) == 1
        stamp["spelling"] = "as_written" if as_written else "composed"
        stamp["kept"] = [*KEPT_DEFAULTS[version], *kept_recipe(keys)]
    return stamp


def config_of(folder: Path) -> dict[str, Any]:
    """The keys of a run's config.json, as today's code names and means them."""
    stored = read_json(folder / "config.json", "Copy it again, or train in a new folder.")
    stamp = read_versioned(folder / "run.json", FORMAT_VERSION)
    return config_keys(stored, stamp["format_version"])


def config_keys(stored: dict, version: int) -> dict[str, Any]:
    keys = _BEFORE_AUTO | KEPT_DEFAULTS[1] | flatten(stored)
    # Up to version 3, a delay that nobody had set was stored as a number.
    if version <= 3 and keys.get("data.outcome_delay") == DEFAULT_ITEM_DELAY:
        del keys["data.outcome_delay"]
    keys.pop("data.reader_version", None)
    if keys.get("train.select_by") == "gauc":
        keys["train.select_by"] = "auc"
    if (start := keys.pop("train.adagrad_accumulator", None)) is not None:
        for key in ("train.optimizer", "train.table_optimizer"):
            if keys.get(key) == "adagrad":
                keys.setdefault(f"{key}_options.initial_accumulator_value", start)
    return keys


def predates_requests(kept: Iterable[str]) -> bool:
    """Whether a folder that keeps these keys was begun by a release that knew no requests."""
    return not _SINCE_V2.keys().isdisjoint(kept)


def with_kept(config: ConfigDict, kept: dict[str, Any]) -> ConfigDict:
    """The config with the values that an earlier format keeps."""
    if not kept:
        return config
    if predates_requests(kept):
        kept = {key: value for key, value in _BEFORE_AUTO.items() if config[key] == AUTO} | kept
    return resolve(flatten(config) | kept)


def metrics_of(folder: Path, remedy: str = "Copy it again.") -> dict:
    metrics = read_json(folder / "metrics.json", remedy)
    if "steps" in metrics and "batch_size" not in metrics:
        metrics["batch_size"] = read_json(folder / "config.json")["train"]["batch_size"]
    diagnostics: dict = {"attention_distance": None, "mlp_input_sizes": {}}
    lacking = {"labelled": True, "predicts_labels": True, "code": None, "commit": None}
    return lacking | {"diagnostics": diagnostics} | metrics


def store_of(folder: Path) -> EventStore:
    facts = read_json(folder / "store/facts.json")
    if "spelling" in facts:
        return EventStore(folder / "store")
    lacking: dict[str, Any] = {
        "spelling": stamp_of(folder)["spelling"],
        "label_column": read_json(folder / "config.json")["data"]["columns"]["label"],
        "conventions": asdict(Conventions()),
        "weighted": False,
        "trained_until": None,
    }
    lists = ("outcomes", "dropped_from", "notes", "likely_labels", "era_edges", "earlier_rows")
    store = EventStore(folder / "store", Schema.of(lacking | {key: [] for key in lists} | facts))
    if store.schema.trained_until is not None:
        store.arrays.setdefault("trained", store.times <= store.schema.trained_until)
    if store.schema.spelling == "composed" and not _is_composed(store):
        store.schema = replace(store.schema, spelling="uncomposed")
    return store


def _is_composed(store: EventStore) -> bool:
    """A store that knows texts in other forms than NFC goes on telling them apart."""
    columns = (c for table in store.tables.values() for c in table.columns if c.type == pa.string())
    beyond_ascii = (column.filter(pc.invert(pc.string_is_ascii(column))) for column in columns)
    return all(is_normalized("NFC", text) for own in beyond_ascii for text in own.to_pylist())


def damage_in_store(folder: Path) -> Path | None:
    store, version = folder / "store", read_json(folder / "run.json")["format_version"]
    if version > 1 or (store / DIGESTS).exists():
        return first_damaged(store)
    # Version 1 kept no digests, so its files are held against each other.
    name = "facts.json"
    try:
        for name in _expected_files(read_json(store / name)):  # noqa: B020
            (open_array if name.endswith(".npy") else open_table)(store, Path(name).stem)
    except (OSError, ValueError, EOFError, KeyError):
        return store / name
    odd = (name for name, agrees in _agreements(store_of(folder)) if not agrees)
    return next((store / f"{name}.npy" for name in odd), None)


def _expected_files(facts: dict) -> Iterator[str]:
    indexes = ["positive_rows", "positive_offsets"] if facts["labelled"] else []
    arrays = [*facts["fields"], "time", "label", "split", "user_codes", "item_codes", *indexes]
    arrays += ["all_offsets", "item_rows", *(f"{split}_rows" for split in facts["splits"])]
    arrays += [f"past_{field}" for field in facts["ready_made"]]
    arrays += [f"{f['field']}_lists" for f in facts["features"] if f["kind"] == "multi"]
    tables = ["user", "item", *(f["field"] for f in facts["features"] if f["kind"] != "numeric")]
    tables += set(facts["homes"].values()) - {"events"}
    yield from (f"{name}.npy" for name in arrays)
    yield from (f"{name}.parquet" for name in tables)


def _agreements(store: EventStore) -> Iterator[tuple[str, bool | np.bool_]]:
    splits, lists = store.schema.splits, {f.field for f in store.features if f.kind == "multi"}
    for field in store.schema.fields.keys() - lists:
        name = f"{field}_codes" if field in ("user", "item") else field
        yield name, 0 < store[name].min() <= store[name].max() < store.table_rows(field)
    offsets, users = store.user_offsets, np.arange(len(store.user_codes))
    yield "all_offsets", (np.diff(offsets) > 0).all() and offsets[-1] == len(store.users)
    yield "user", np.array_equal(store.users, np.repeat(users, np.diff(offsets)))
    (items,) = np.nonzero(store.item_rows >= 0)
    yield "item_rows", len(np.unique(store.item_rows[items])) == len(items)
    yield "item", np.array_equal(store.items.take(store.item_rows[items], mode="clip"), items)
    yield "time", store.times.min() == store.schema.start
    yield "label", store.labels.sum() == sum(split.positives for split in splits.values())
    if store.labelled:
        yield "positive_rows", np.array_equal(store.positive_rows, store.labels.nonzero()[0])
