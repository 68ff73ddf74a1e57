"""Scoring a split, beside the references that put its metrics in context."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from bst_jax.analysis.metrics import all_metrics, auc, probabilities
from bst_jax.data.batches.batcher import Examples
from bst_jax.data.reading.times import in_own_unit
from bst_jax.data.store.events import EventStore
from bst_jax.training.step import Params
from bst_jax.training.trainer import Trainer

PRIOR_ROWS = 10  # An item's click rate starts from this many rows at the overall rate.
_CHUNK_ROWS = 10_000


@dataclass(frozen=True)
class Evaluation:
    examples: Examples
    scores: np.ndarray
    references: dict[str, np.ndarray]  # other scores of the same rows
    history_lengths: np.ndarray
    metrics: dict


def evaluate(trainer: Trainer, params: Params, name: str, logits: np.ndarray | None) -> Evaluation:
    """Scores the named split. Pass the `logits` of these `params` if they are known already."""
    split, store = trainer.dataset.splits[name], trainer.dataset.store
    logits, examples = trainer.score(params, split) if logits is None else logits, split.all()
    references = {"item_rate": item_click_rates(store)[store["item"][examples.item_rows]]}
    if store.facts["has_truth"]:
        references["best_possible"] = store["truth"][examples.rows]
    metrics = all_metrics(examples.labels, logits, store["user"][examples.rows])
    metrics |= {f"{key}_auc": auc(examples.labels, scores) for key, scores in references.items()}
    chunks = np.array_split(examples.rows, len(logits) // _CHUNK_ROWS + 1)
    past_of = trainer.dataset.batcher.attended_past
    lengths = np.concatenate([past_of(rows).mask.sum(1) for rows in chunks])
    return Evaluation(examples, probabilities(logits), references, lengths, metrics)


def item_click_rates(store: EventStore) -> np.ndarray:
    """Each item's smoothed rate in training. Without labels, this ranks by popularity."""
    rows, size = store["train_rows"], len(store["item_codes"])
    items, labels = store["item"][rows], store["label"][rows]
    shown, clicks = (
        np.bincount(items, minlength=size),
        np.bincount(items[labels == 1], minlength=size),
    )
    overall = labels.mean() if store.labelled else 0.0
    return (clicks + PRIOR_ROWS * overall) / (shown + PRIOR_ROWS)


def predictions_table(store: EventStore, evaluation: Evaluation) -> pa.Table:
    rows, item_rows, labels = evaluation.examples
    return pa.table(
        {
            "user_id": store.own_ids("user", rows),
            "item_id": store.own_ids("item", item_rows),
            "timestamp": in_own_unit(store["time"][rows], store.facts["time_format"]),
            "label": labels,
            "score": evaluation.scores,
        }
    )
