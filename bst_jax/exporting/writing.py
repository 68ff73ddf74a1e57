"""These functions write a run's export, one for each format.

Each compares its export with the model, and leaves either a complete folder or none at all.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import jax
import pyarrow.parquet as pq

from bst_jax.core import files
from bst_jax.core.errors import UserError
from bst_jax.data.reading.output_records import mark_export
from bst_jax.exporting.checks import check_jax_export, check_vectors
from bst_jax.exporting.jax_function import export_scoring_function
from bst_jax.exporting.manifest import build_manifest, client_tables
from bst_jax.exporting.stages import select_model_fields
from bst_jax.exporting.vectors import write_vector_tables
from bst_jax.serving.destination import check_export
from bst_jax.serving.saved import SavedRun

MAX_BYTES = 2_000_000_000  # The size limit of one FlatBuffer or Protocol Buffer.
_TOO_LARGE = "The model's file would be over 2 GB, its limit. Train with a higher data.min_count."


def stage_metadata(run: SavedRun) -> dict[str, str]:
    """Returns the stages that a JAX or an ONNX export "holds", which are all of the model's."""
    return {"holds": ", ".join(run.scorer.stages)}


def vectors_metadata(run: SavedRun) -> dict[str, str]:
    """Returns which of the model's stages the vectors' file "holds" and, if any, which it "lacks".

    The vectors are the network's. A second stage, which adjusts the network's scores, has none.
    """
    network, *later_stages = run.scorer.stages
    metadata = {"holds": network}
    if later_stages:
        metadata["lacks"] = ", ".join(later_stages)
    return metadata


def write_jax(run: SavedRun, folder: Path) -> None:
    """Writes the JAX format: `model.jax`, `inputs.json` and the tables that a client needs."""
    check_export(folder)
    _require_weights_fit(run)
    sample = select_model_fields(run, run.coder.batcher.sample())
    manifest = build_manifest(run, sample, stage_metadata(run))
    serialized = export_scoring_function(run, sample).serialize()
    _require_within_limit(len(serialized))
    check_jax_export(run, serialized)
    with _atomic_folder(folder) as unfinished:
        (unfinished / "model.jax").write_bytes(serialized)
        for file_name, table in client_tables(run, manifest["fields"]).items():
            with (unfinished / file_name).open("wb") as file:
                pq.write_table(table, file)
        files.write_json(unfinished / "inputs.json", manifest)


def write_onnx(run: SavedRun, folder: Path) -> None:
    """Writes the ONNX format, which is the single file `model.onnx`."""
    check_export(folder)
    _require_weights_fit(run)
    try:  # These packages are optional.
        from google.protobuf.message import EncodeError

        from bst_jax.exporting.onnx.check import check_onnx_export
        from bst_jax.exporting.onnx.model import onnx_model
    except ImportError:
        raise UserError('--format=onnx needs the extra: pip install ".[onnx]".') from None
    try:
        serialized = onnx_model(run, stage_metadata(run)).SerializeToString()
    except EncodeError:  # This is how Protocol Buffers refuse a message that is too large.
        raise UserError(_TOO_LARGE) from None
    _require_within_limit(len(serialized))
    check_onnx_export(run, serialized)
    with _atomic_folder(folder) as unfinished:
        (unfinished / "model.onnx").write_bytes(serialized)


def write_vectors(run: SavedRun, folder: Path) -> None:
    """Writes the vectors format: `users.parquet` and `items.parquet`."""
    check_export(folder)
    run.vector_space()  # This refuses a model without vectors before a folder is made.
    with _atomic_folder(folder) as unfinished:
        write_vector_tables(run, unfinished, vectors_metadata(run))
        check_vectors(run, unfinished)


@contextmanager
def _atomic_folder(folder: Path) -> Iterator[Path]:
    """Yields a new folder, which becomes `folder` only if the block ends without an error."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with files.atomic(folder) as unfinished:
        unfinished.mkdir()
        mark_export(unfinished)  # The mark keeps its tables from being read as part of a log.
        yield unfinished


def _require_weights_fit(run: SavedRun) -> None:
    """Refuses a model whose weights alone are too large, before any time is spent on it."""
    _require_within_limit(sum(array.nbytes for array in jax.tree.leaves(run.scorer.params)))


def _require_within_limit(size_in_bytes: int) -> None:
    if size_in_bytes > MAX_BYTES:
        raise UserError(_TOO_LARGE)
