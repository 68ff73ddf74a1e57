"""A run's scoring function for programs without bst_jax. docs/export.md has the formats."""

from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from jax import export

from bst_jax.core import files
from bst_jax.core.batch import DISPLAY_POSITION, FIRST_CODE, PADDING, UNKNOWN, Batch
from bst_jax.core.errors import UserError
from bst_jax.data.derived.counts import EXPORT_FILE
from bst_jax.data.reading.behaviour import BEHAVIOUR
from bst_jax.data.store.item_events import ItemEvents
from bst_jax.exporting.checks import check_jax_export, check_vectors
from bst_jax.serving.destination import check_export
from bst_jax.serving.saved import SavedRun
from bst_jax.serving.vectors import write_vector_tables

MAX_BYTES = 2_000_000_000  # What one FlatBuffer or Protocol Buffer holds.
_TOO_LARGE = "The model's file would be over 2 GB, its limit. Train with a higher data.min_count."


def contents(run: SavedRun) -> dict[str, str]:
    """Which of the run's stages an export holds. Its files and the command's output say so."""
    held, *lacking = run.scorer.stages
    return {"holds": held} | ({"lacks": ", ".join(lacking)} if lacking else {})


def write_vectors(run: SavedRun, folder: Path) -> None:
    check_export(folder, run.workdir)
    run.vector_space()  # A model that has none is refused before a folder is made.
    folder.parent.mkdir(parents=True, exist_ok=True)
    with files.atomic(folder) as partial:
        partial.mkdir()
        write_vector_tables(run, partial, contents(run))
        check_vectors(run, partial)


def write_onnx(run: SavedRun, folder: Path) -> None:
    _require_room(run, folder)
    try:
        from google.protobuf.message import EncodeError

        from bst_jax.exporting.onnx.check import check_onnx_export
        from bst_jax.exporting.onnx.model import onnx_model
    except ImportError:
        raise UserError('--format=onnx needs the extra: pip install ".[onnx]".') from None
    try:
        content = _limited(onnx_model(run, contents(run)).SerializeToString())
    except EncodeError:  # Protocol Buffers' own refusal
        raise UserError(_TOO_LARGE) from None
    check_onnx_export(run, bytes(content))
    folder.parent.mkdir(parents=True, exist_ok=True)
    with files.atomic(folder) as partial:
        partial.mkdir()
        (partial / "model.onnx").write_bytes(content)


def _require_room(run: SavedRun, folder: Path) -> None:
    check_export(folder, run.workdir)
    if sum(array.nbytes for array in jax.tree.leaves(run.scorer.params)) > MAX_BYTES:
        raise UserError(_TOO_LARGE)


def _limited(content: bytes | bytearray) -> bytes | bytearray:
    if len(content) > MAX_BYTES:
        raise UserError(_TOO_LARGE)
    return content


def write_export(run: SavedRun, folder: Path) -> None:
    _require_room(run, folder)
    batcher = run.coder.batcher
    sample = run.scorer.model.tables.fields_read(batcher.sample())
    fields = set(sample.target)
    fields |= {
        part for f in batcher.fields.derived.values() if f.name in fields for part in f.parts
    }
    described = {field: _describe(run, field) for field in sorted(fields)}
    content = _limited(_exported(run, sample).serialize())
    check_jax_export(run, content)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with files.atomic(folder) as partial:
        partial.mkdir()
        (partial / "model.jax").write_bytes(content)
        for name, table in _tables(run, described).items():
            with (partial / name).open("wb") as file:
                pq.write_table(table, file)
        manifest = {
            "format_version": 1,
            # JAX promises to load an export for six months, and needs flatbuffers to do so.
            "exported_on": datetime.now(UTC).date().isoformat(),
            "versions": {package: version(package) for package in ("jax", "flatbuffers")},
            **contents(run),
            "missing_values": sorted(run.coder.spelling.missing),
            "codes": {"padding": PADDING, "unknown": UNKNOWN, "first": FIRST_CODE},
            "max_history": batcher.histories.length,
            "positive_events_only": run.coder.batcher.histories.positive_only,
            "history_delay": run.coder.store.schema.history_delay,
            "history_fields": list(sample.history),
            "target_fields": sorted(sample.target),
            "fields": described,
        } | ({"outcomes": outcomes} if (outcomes := run.coder.store.outcomes) else {})
        files.write_json(partial / "inputs.json", manifest)


def _tables(run: SavedRun, described: dict[str, dict]) -> dict[str, pa.Table]:
    tables = {}
    for name in (field["vocabulary"] for field in described.values() if "vocabulary" in field):
        vocabulary = run.coder.vocabularies[Path(name).stem]
        parts = [own for own in (vocabulary, vocabulary.absent) if own]
        values = [text for own in parts for text in own.values()]
        # A client that looks up `str(True)` or `str(2.0)` finds those too.
        texts = sorted({text for own in parts for text in own.spellings()} - {*values}) + values
        codes = vocabulary.codes(texts)
        tables[name] = pa.table({"value": pa.array(texts, pa.string()), "code": codes})
    for feature in run.coder.batcher.fields.by_feature:
        tables |= feature.export_tables()
    if run.coder.has_live_counts:
        known = run.coder.known
        tables[EXPORT_FILE] = ItemEvents.of(known.store).table(known.items.table()["value"])
    return tables


def _exported(run: SavedRun, sample: Batch) -> export.Exported:
    model, length = run.scorer.model, run.coder.batcher.histories.length
    lists = [feature.field for feature in run.coder.store.features if feature.kind == "multi"]
    rows, *sizes = export.symbolic_shape(", ".join(["rows", *(f"{f}_values" for f in lists)]))
    widths: dict[str, Any] = {field: codes.shape[1] for field, codes in sample.target.items()}
    widths |= dict(zip(lists, sizes, strict=True))

    def score(history: dict, target: dict, mask: jax.Array) -> jax.Array:
        for field, top in run.coder.store.schema.top_codes.items():
            if field in target:
                target = target | {field: jnp.where(target[field] == UNKNOWN, top, target[field])}
        outputs: Any = model.apply({"params": run.scorer.params}, Batch(history, target, mask))
        scores = jax.nn.sigmoid(model.stacked_logits(outputs))
        return scores if run.coder.store.outcomes else scores[:, 0]

    def history_shape(field: str) -> tuple:
        return (rows, length, widths[field]) if sample.history[field].ndim == 3 else (rows, length)

    return export.export(jax.jit(score), platforms=("cpu", "cuda", "tpu"))(
        {f: jax.ShapeDtypeStruct(history_shape(f), x.dtype) for f, x in sample.history.items()},
        {f: jax.ShapeDtypeStruct((rows, widths[f]), x.dtype) for f, x in sample.target.items()},
        jax.ShapeDtypeStruct((rows, length), np.bool_),
    )


def _describe(run: SavedRun, field: str) -> dict:
    store, data = run.coder.store, run.coder.data
    for derived, fields in run.coder.batcher.fields.by_feature.items():
        if field in [own.name for own in fields]:
            return derived.describe(field)
    for pairs in (own for own in run.coder.batcher.pair_features if own.field == field):
        return pairs.describe(run.coder.known.store)
    if field == DISPLAY_POSITION and (bias := store.schema.position_bias):
        return {"kind": "numeric", "column": store.schema.position_column, "edges": bias.edges}
    feature = next((feature for feature in store.features if feature.field == field), None)
    if feature is None and field == "action":
        behaviour = {"behaviour": FIRST_CODE + BEHAVIOUR} if store.schema.behaviour_events else {}
        return {"kind": "label", "column": store.schema.label_column} | behaviour
    column, kind = (
        (feature.column, feature.kind) if feature else (data.columns[field], "categorical")
    )
    if feature and feature.is_vector:
        encoder = {"encoder": data.features.text_encoder} if kind == "text" else {}
        return {
            "kind": kind,
            "column": column,
            "basis": store.field_basis(field).tolist(),
            **encoder,
        }
    if kind == "numeric":
        return {"kind": kind, "column": column, "edges": store.schema.fields[field].edges}
    return {"kind": kind, "column": column, "vocabulary": f"{field}.parquet"}
