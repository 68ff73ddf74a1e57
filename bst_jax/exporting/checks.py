"""Comparing an export with the model's scores on some of the run's rows, before it is kept.

The ONNX format's comparison is in `portable/check.py`, since it needs an optional package.
"""

from pathlib import Path

import jax
import numpy as np
import pyarrow.parquet as pq
from jax import export

from bst_jax.core.batch import REPEATS, Batch
from bst_jax.core.errors import UserError
from bst_jax.evaluation.row_metrics import probabilities
from bst_jax.exporting.sample_rows import columns_of, sample_rows
from bst_jax.serving.catalogue import taken
from bst_jax.serving.coder import Columns
from bst_jax.serving.given_history import open_history
from bst_jax.serving.history import HistorySource
from bst_jax.serving.saved import SavedRun

# Two correct programs round differently, but their logits stay far closer than this.
LOGIT_TOLERANCE = 1e-3
_PART_ADVICE = (
    "If the model has a part of your own, make its output independent of the batch's shape and of "
    "a row's place in it, and train again."
)


def network_logits(
    run: SavedRun, columns: Columns, times: np.ndarray, history: HistorySource
) -> np.ndarray:
    """The logits behind `score`, but without a second stage, which no export holds."""
    batch, places = history.batch(columns["user_id"], columns, run.coder.targets(columns, times))
    stages, _ = run.scorer.parts_and_attention(batch)
    return stages[0][places]


def require_agreement(
    name: str, scores: np.ndarray, logits: np.ndarray, columns: Columns, advice: str = ""
) -> None:
    """Raises unless an export's `scores` are those of the model's `logits` for these rows."""
    expected = probabilities(logits)
    scores = np.asarray(scores, np.float64).reshape(expected.shape)
    # An export's single precision cannot hold a score that is very near to 0 or to 1.
    rounding = 4 * np.finfo(np.float32).eps * expected + np.finfo(np.float32).tiny
    agrees = np.abs(scores - expected) <= LOGIT_TOLERANCE * expected * (1 - expected) + rounding
    if agrees.all():
        return
    row, outcome = np.argwhere(~agrees)[0].tolist()
    raise UserError(
        f"The {name} export differs from the model, so it was not written. For the user "
        f"{columns['user_id'][row]!r} and the item {columns['item_id'][row]!r} it gives "
        f"{scores[row, outcome]:.6g}, where the model gives {expected[row, outcome]:.6g}. "
        f"{advice}{_PART_ADVICE}"
    )


def check_jax_export(run: SavedRun, content: bytes | bytearray) -> None:
    """Raises unless the serialized function gives the model's scores."""
    coder = run.coder
    rows = sample_rows(coder.store)
    columns = columns_of(coder, rows, coder.target_features)
    times = coder.store.times[rows]
    with open_history(coder, None) as history:
        logits = network_logits(run, columns, times, history)
        # The export takes a history for each row, where `score` may pack them into windows.
        alone = [
            _batch_of_one(run, taken(columns, [at]), times[[at]], history)
            for at in range(len(rows))
        ]
    batch = jax.tree.map(lambda *arrays: np.concatenate(arrays), *alone)
    scores = export.deserialize(bytearray(content)).call(*batch)
    require_agreement("JAX", scores, logits, columns)


def _batch_of_one(
    run: SavedRun, columns: Columns, times: np.ndarray, history: HistorySource
) -> Batch:
    batch, _ = history.batch(columns["user_id"], columns, run.coder.targets(columns, times))
    return run.scorer.model.tables.fields_read(batch)


def check_vectors(run: SavedRun, folder: Path) -> None:
    """Raises unless the vectors in this folder order a user's new items as the network does.

    For those items, a logit is the scaled product of the two vectors, plus a number for the user.
    """
    coder = run.coder
    sample = columns_of(coder, sample_rows(coder.store), features=())
    users = _read_vectors(folder, "user", sample)
    items = _read_vectors(folder, "item", sample)
    item_vectors = np.stack([*items.values()])
    with open_history(coder, None) as history:
        for user, user_vector in users.items():
            columns: Columns = {"user_id": [user] * len(items), "item_id": [*items]}
            times = history.moments([user]).repeat(len(items))
            batch, _ = history.batch([user], columns, coder.targets(columns, times))
            new = np.flatnonzero(batch.target[REPEATS][:, 0] == 0)
            if not len(new):
                continue
            stages, _ = run.scorer.parts_and_attention(batch)
            logits = stages[0][new]
            products = run.scorer.model.encoder.logit_scale * item_vectors[new] @ user_vector
            scores = probabilities(products + np.median(logits[:, 0] - products))
            require_agreement("vectors'", scores, logits, taken(columns, new.tolist()))


def _read_vectors(folder: Path, role: str, sample: Columns) -> dict[str, np.ndarray]:
    """The written vectors of the sample's users or items, by id."""
    key = f"{role}_id"
    with (folder / f"{role}s.parquet").open("rb") as file:
        table = pq.read_table(file, filters=[(key, "in", list(sample[key]))], use_threads=False)
    return {row[key]: np.array(row["vector"]) for row in table.to_pylist()}
