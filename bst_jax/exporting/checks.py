"""Before an export is kept, these checks compare it with the model on some of the run's rows.

The check of the ONNX format is in `onnx/check.py`, since it needs an optional package.

To *code* a row is to turn its raw values into the model's integer inputs. A next-item model may
have a *second stage*, which adjusts the network's scores. The vectors are the network's, so only
their check leaves that stage out.
"""

from pathlib import Path

import jax
import numpy as np
import pyarrow.parquet as pq
from jax import export

from bst_jax.core.batch import REPEATS, Batch
from bst_jax.core.count_columns import RepeatColumn
from bst_jax.core.errors import UserError
from bst_jax.evaluation.row_metrics import probabilities
from bst_jax.exporting.sample_rows import raw_columns, sample_rows
from bst_jax.exporting.stages import select_model_fields, two_stage_scorer
from bst_jax.serving.catalogue import take_rows
from bst_jax.serving.coder import Columns
from bst_jax.serving.given_history import open_history
from bst_jax.serving.history import HistorySource
from bst_jax.serving.saved import SavedRun
from bst_jax.training.programs import jit_for_few_calls
from bst_jax.training.state import Params

# Two correct programs round differently, but their logits stay far closer than this.
LOGIT_TOLERANCE = 1e-3
_CUSTOM_PART_ADVICE = (
    "If the model has a part of your own, make its output independent of the batch's shape and of "
    "a row's index in it, and train again."
)


class Reference:
    """A `Reference` is the run's model, with which an export is compared.

    It applies the network to a whole batch, without any of the shortcuts of serving. It is called
    only a few times, so it is compiled with little effort.
    """

    def __init__(self, run: SavedRun) -> None:
        self.run = run
        model = run.scorer.model

        def logits(params: Params, batch: Batch) -> jax.Array:
            return model.stacked_logits(model.apply({"params": params}, batch))

        self._logits = jit_for_few_calls(logits)

    def network_logits(self, batch: Batch) -> np.ndarray:
        """Returns the network's logits of a batch, as [rows, labels]."""
        scorer = self.run.scorer
        return np.asarray(self._logits(scorer.params, scorer.model.tables.select_fields(batch)))

    def logits(self, columns: Columns, times: np.ndarray, history: HistorySource) -> np.ndarray:
        """Returns the whole model's logits of rows of raw values."""
        batch, rows_in_batch = _coded_batch(self.run, columns, times, history)
        logits = self.network_logits(batch)
        two_stages = two_stage_scorer(self.run)
        if two_stages:
            logits = logits + two_stages.corrections(logits, batch.target)
        return logits[rows_in_batch]


def check_jax_export(run: SavedRun, serialized: bytes | bytearray) -> None:
    """Raises a `UserError` unless the serialized function gives the model's scores."""
    coder = run.coder
    rows = sample_rows(coder.store)
    columns = raw_columns(coder, rows, coder.target_features)
    times = coder.store.times[rows]
    with open_history(coder, None) as history:
        logits = Reference(run).logits(columns, times, history)
        # The export takes a history for each row. A batch of several rows might instead let a
        # user's rows share one longer sequence of events, so each row is coded alone.
        single_rows = []
        for index in range(len(rows)):
            batch, _ = _coded_batch(run, take_rows(columns, [index]), times[[index]], history)
            single_rows.append(select_model_fields(run, batch))
    inputs = jax.tree.map(lambda *arrays: np.concatenate(arrays), *single_rows)
    exported = export.deserialize(bytearray(serialized))
    scores = jit_for_few_calls(exported.call)(*inputs)
    require_agreement("JAX", scores, logits, columns)


def check_vectors(run: SavedRun, folder: Path) -> None:
    """Raises a `UserError` unless the folder's vectors order new items as the network does.

    An item is new to a user who has not had it. Its logit is the scaled dot product of the two
    vectors, plus an offset that is the same for all of the user's items.
    """
    coder = run.coder
    sample = raw_columns(coder, sample_rows(coder.store), features=())
    vector_by_user = _read_vectors(folder / "users.parquet", "user_id", sample)
    vector_by_item = _read_vectors(folder / "items.parquet", "item_id", sample)
    item_ids = list(vector_by_item)
    item_vectors = np.stack(list(vector_by_item.values()))
    logit_scale = run.scorer.model.logit_scale(run.scorer.params)
    reference = Reference(run)

    with open_history(coder, None) as history:
        for user_id, user_vector in vector_by_user.items():
            columns: Columns = {"user_id": [user_id] * len(item_ids), "item_id": [*item_ids]}
            times = history.default_times([user_id]).repeat(len(item_ids))
            batch, _ = history.batch([user_id], columns, coder.targets(columns, times))
            new_items = np.flatnonzero(batch.target[REPEATS][:, RepeatColumn.ITEM_EVENTS] == 0)
            if not len(new_items):
                continue
            logits = reference.network_logits(batch)[new_items]
            products = logit_scale * item_vectors[new_items] @ user_vector
            offset = np.median(logits[:, 0] - products)
            scores = probabilities(products + offset)
            require_agreement("vectors'", scores, logits, take_rows(columns, new_items.tolist()))


def require_agreement(
    format_name: str, scores: np.ndarray, logits: np.ndarray, columns: Columns, advice: str = ""
) -> None:
    """Raises a `UserError` unless an export's scores match the model's logits.

    Args:
        format_name: The name of the export's format, for the message.
        scores: The export's probabilities.
        logits: The model's logits for the same rows, as [rows, labels].
        columns: The rows' ids, for the message.
        advice: A further sentence for the message.
    """
    expected = probabilities(logits)
    scores = np.asarray(scores, np.float64).reshape(expected.shape)
    # A small change of a logit moves its probability p by p * (1 − p) times as much.
    tolerance = LOGIT_TOLERANCE * expected * (1 - expected)
    # An export's single precision cannot hold a score that is very near to 0 or to 1.
    rounding = 4 * np.finfo(np.float32).eps * expected + np.finfo(np.float32).tiny
    agrees = np.abs(scores - expected) <= tolerance + rounding
    if agrees.all():
        return
    row, outcome = np.argwhere(~agrees)[0].tolist()
    raise UserError(
        f"The {format_name} export differs from the model, so it was not written. For the user "
        f"{columns['user_id'][row]!r} and the item {columns['item_id'][row]!r} it gives "
        f"{scores[row, outcome]:.6g}, where the model gives {expected[row, outcome]:.6g}. "
        f"{advice}{_CUSTOM_PART_ADVICE}"
    )


def _coded_batch(
    run: SavedRun, columns: Columns, times: np.ndarray, history: HistorySource
) -> tuple[Batch, np.ndarray | slice]:
    """Codes rows of raw values as `score` does. Returns the batch, and each row's index in it."""
    return history.batch(columns["user_id"], columns, run.coder.targets(columns, times))


def _read_vectors(path: Path, id_column: str, sample: Columns) -> dict[str, np.ndarray]:
    """Reads the vectors of the sample's users or items back from a written table, by id."""
    only_sample = [(id_column, "in", list(sample[id_column]))]
    with path.open("rb") as file:
        table = pq.read_table(file, filters=only_sample, use_threads=False)
    return {row[id_column]: np.array(row["vector"]) for row in table.to_pylist()}
