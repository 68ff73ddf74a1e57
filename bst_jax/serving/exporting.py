"""A run's scoring function for programs that have JAX alone. docs/serving.md has the format."""

import shutil
from pathlib import Path

import jax
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from jax import export

from bst_jax import files
from bst_jax.batch import FIRST_CODE, PADDING, UNKNOWN, Batch
from bst_jax.data.batches import CROSS_STREAM
from bst_jax.data.draws import stream_start
from bst_jax.data.gaps import GAP_BUCKETS
from bst_jax.data.trends import AGES
from bst_jax.errors import UserError
from bst_jax.model.click_model import ClickModel
from bst_jax.serving.saved import SavedRun

MAX_BYTES = 2_000_000_000  # What one FlatBuffer holds.
TREND_FILE = "item_events.parquet"


def write_export(run: SavedRun, folder: Path) -> None:
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise UserError(f"{folder} exists and is not empty. Give a new --output.")
    if sum(array.nbytes for array in jax.tree.leaves(run.params)) > MAX_BYTES:
        raise UserError("The weights are over 2 GB, jax.export's limit. Raise data.min_count.")
    fields = {table.field for table in run.spec.tables}
    fields |= {part for c in run.coder.batcher.crosses if c.field in fields for part in c.parts}
    described = {field: _describe(run, field) for field in sorted(fields)}
    exported = _exported(run)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with files.whole(folder) as partial:
        partial.mkdir()
        (partial / "model.jax").write_bytes(exported.serialize())
        for name in (field["vocabulary"] for field in described.values() if "vocabulary" in field):
            shutil.copyfile(run.coder.store.folder / name, partial / name)
        if run.coder.batcher.trend_fields:
            with (partial / TREND_FILE).open("wb") as file:
                pq.write_table(_item_events(run), file)
        manifest = {
            "format_version": 1,
            "codes": {"padding": PADDING, "unknown": UNKNOWN, "first": FIRST_CODE},
            "max_history": run.config.data.max_history,
            "positive_events_only": run.coder.batcher.positive_only,
            "history_fields": [table.field for table in run.spec.token_tables],
            "target_fields": sorted({table.field for table in run.spec.tables}),
            "fields": described,
        }
        files.write_json(partial / "inputs.json", manifest)


def _exported(run: SavedRun) -> export.Exported:
    spec, length = run.spec.for_scoring(), run.config.data.max_history
    lists = [feature.field for feature in run.coder.store.features if feature.kind == "multi"]
    rows, *sizes = export.symbolic_shape(", ".join(["rows", *(f"{f}_values" for f in lists)]))
    widths = dict(zip(lists, sizes, strict=True))

    def score(history: dict, target: dict, mask: jax.Array) -> jax.Array:
        logits = ClickModel(spec).apply({"params": run.params}, Batch(history, target, mask))
        return jax.nn.sigmoid(logits)  # type: ignore[arg-type]

    return export.export(jax.jit(score), platforms=("cpu", "cuda", "tpu"))(
        {t.field: jax.ShapeDtypeStruct((rows, length), np.int32) for t in spec.token_tables},
        {
            t.field: jax.ShapeDtypeStruct((rows, widths.get(t.field, 1)), np.int32)
            for t in spec.tables
        },
        jax.ShapeDtypeStruct((rows, length), np.bool_),
    )


def _item_events(run: SavedRun) -> pa.Table:
    trends = run.coder.batcher.trends
    items = pa.array(run.coder.vocabularies["item"].values(), pa.string())
    owners = np.repeat(np.arange(len(items)), np.diff(trends.offsets))
    return pa.table({"item": items.take(owners), "time": trends.times, "label": trends.labels})


def _describe(run: SavedRun, field: str) -> dict:
    store, batcher, data = run.coder.store, run.coder.batcher, run.config.data
    if field in ("gap", "index"):
        return {"kind": field} | ({"buckets": GAP_BUCKETS} if field == "gap" else {})
    if field in batcher.trend_fields:
        trend = {"kind": field, "events": TREND_FILE, "buckets": GAP_BUCKETS}
        if field in AGES:
            trend |= {"kind": "item_age", "back": AGES[field], "end": batcher.trends.end}
        return trend
    for cross in (cross for cross in batcher.crosses if cross.field == field):
        return {
            "kind": "cross",
            "parts": {part: store.table_rows(part) for part in cross.parts},
            "max_rows": data.features.max_cross_rows,
            "hash_start": stream_start(CROSS_STREAM),
        }
    feature = next((feature for feature in store.features if feature.field == field), None)
    if feature is None and field == "action":
        return {"kind": "label", "column": data.columns.label}
    column, kind = (
        (feature.column, feature.kind) if feature else (data.columns[field], "categorical")
    )
    if kind == "numeric":
        return {"kind": kind, "column": column, "edges": store.facts["fields"][field]["edges"]}
    return {"kind": kind, "column": column, "vocabulary": f"{field}.parquet"}
