"""The JAX format's function takes integer codes, so its client has to compute them.

The manifest, `inputs.json`, says for each field which column it comes from and how it is coded.
Parquet files beside it hold the vocabularies and the other tables that this takes.

A *field* is one input of the model, such as `item` or a feature. A *code* is a value's row in an
embedding table. A derived field is computed from other fields or from times, and a pair feature
from earlier events.
"""

from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from bst_jax.core.batch import DISPLAY_POSITION, FIRST_CODE, PADDING, UNKNOWN, Batch
from bst_jax.data.counting.affinities import Affinities
from bst_jax.data.derived.counts import EXPORT_FILE
from bst_jax.data.features import Feature
from bst_jax.data.reading.behaviour import BEHAVIOUR
from bst_jax.data.store.coding import Vocabulary
from bst_jax.data.store.events import ID_FIELDS
from bst_jax.data.store.item_events import ItemEvents
from bst_jax.serving.coder import Coder
from bst_jax.serving.saved import SavedRun

FieldEntry = dict[str, Any]  # the description of one field in the manifest


def build_manifest(run: SavedRun, sample: Batch, metadata: dict[str, str]) -> dict[str, Any]:
    """Returns the content of `inputs.json`.

    Args:
        run: The run to export.
        sample: A batch of the fields that the model reads.
        metadata: Further entries, which say which stages the export holds.
    """
    coder = run.coder
    histories = coder.batcher.histories
    # A client also needs the fields from which it computes derived ones, such as a cross's parts.
    fields = set(sample.target)
    for derived in coder.batcher.fields.derived.values():
        if derived.name in sample.target:
            fields.update(derived.parts)

    manifest = {
        "format_version": 1,
        # JAX promises to load an export for six months, and needs flatbuffers to do so.
        "exported_on": datetime.now(UTC).date().isoformat(),
        "versions": {package: version(package) for package in ("jax", "flatbuffers")},
        **metadata,
        "missing_values": sorted(coder.spelling.missing),
        "codes": {"padding": PADDING, "unknown": UNKNOWN, "first": FIRST_CODE},
        "max_history": histories.length,
        "positive_events_only": histories.positive_only,
        "history_delay": coder.store.schema.history_delay,
        "history_fields": list(sample.history),
        "target_fields": sorted(sample.target),
        "fields": {field: _describe_field(coder, field) for field in sorted(fields)},
    }
    if coder.store.outcomes:
        manifest["outcomes"] = coder.store.outcomes
    return manifest


def client_tables(run: SavedRun, entries: dict[str, FieldEntry]) -> dict[str, pa.Table]:
    """Returns the tables that a client needs to code the manifest's fields, by file name."""
    coder = run.coder
    tables = {}
    for entry in entries.values():
        if "vocabulary" in entry:
            file_name = entry["vocabulary"]
            tables[file_name] = _vocabulary_table(coder, field=Path(file_name).stem)
    for feature in coder.batcher.fields.by_feature:
        tables |= feature.export_tables()
    for pair_feature in coder.batcher.pair_features:
        if isinstance(pair_feature, Affinities):
            tables |= pair_feature.export_tables()
    if coder.has_live_counts:
        item_ids = coder.known.items.table()["value"]
        tables[EXPORT_FILE] = ItemEvents.from_store(coder.known.store).table(item_ids)
    return tables


def _vocabulary_table(coder: Coder, field: str) -> pa.Table:
    """Returns a field's values and their codes.

    It also lists other spellings of the values, so that a client finds `str(True)` or `str(2.0)`.
    """
    vocabulary = coder.vocabularies[field]
    if field not in ID_FIELDS:
        vocabulary = Vocabulary(coder.store.coded_values(field))
    values = vocabulary.values()
    index_by_spelling = vocabulary.spellings()
    if vocabulary.absent:
        values += vocabulary.absent.values()
        absent_texts = list(vocabulary.absent.spellings())
        index_by_spelling.update(zip(absent_texts, vocabulary.lookup(absent_texts), strict=True))
    texts = sorted(index_by_spelling.keys() - values) + values
    indexes = np.array([index_by_spelling[text] for text in texts], np.int64)
    codes = vocabulary.codes_at(indexes, texts)
    return pa.table({"value": pa.array(texts, pa.string()), "code": codes})


def _describe_field(coder: Coder, field: str) -> FieldEntry:
    """Returns the manifest's entry for any field of a batch."""
    for derived_feature, derived_fields in coder.batcher.fields.by_feature.items():
        if any(derived.name == field for derived in derived_fields):
            return derived_feature.describe(field)
    for pair_feature in coder.batcher.pair_features:
        if pair_feature.field == field:
            return pair_feature.describe(coder.known.store)

    schema = coder.store.schema
    if field == DISPLAY_POSITION and schema.position_bias:
        edges = schema.position_bias.edges
        return {"kind": "numeric", "column": schema.position_column, "edges": edges}
    for feature in coder.store.features:
        if feature.field == field:
            return _describe_feature(coder, feature)
    if field == "action":  # Without a column of actions, a past event's label is its action.
        entry: FieldEntry = {"kind": "label", "column": schema.label_column}
        if schema.behaviour_events:
            entry["behaviour"] = FIRST_CODE + BEHAVIOUR
        return entry
    # What is left is the user's or the item's id.
    column = coder.data.columns[field]
    return {"kind": "categorical", "column": column, "vocabulary": f"{field}.parquet"}


def _describe_feature(coder: Coder, feature: Feature) -> FieldEntry:
    """Returns the manifest's entry for a feature that comes from a column of the log."""
    entry: FieldEntry = {"kind": feature.kind, "column": feature.column}
    if feature.is_vector:
        entry["basis"] = coder.store.field_basis(feature.field).tolist()
        if feature.kind == "text":
            entry["encoder"] = coder.data.features.text_encoder
    elif feature.kind == "numeric":
        entry["edges"] = coder.store.schema.fields[feature.field].edges
    else:
        entry["vocabulary"] = f"{feature.field}.parquet"
    return entry
