"""Scoring a split, beside the references that put its metrics in context."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from bst_jax.data.batches.batcher import Examples
from bst_jax.data.batches.examples import Split
from bst_jax.data.batches.histories import Histories
from bst_jax.data.reading.times import in_own_unit
from bst_jax.data.store.events import EventStore
from bst_jax.evaluation.metrics import own_row_metric
from bst_jax.evaluation.requests import Requests
from bst_jax.evaluation.row_metrics import all_metrics, auc, probabilities, weighted_calibration

PRIOR_ROWS = 10  # An item's click rate starts from this many rows at the overall rate.
_CHUNK_ROWS = 10_000


@dataclass(frozen=True)
class Evaluation:
    examples: Examples
    labels: dict[str, np.ndarray]  # by outcome, the main one first; −1 where missing
    scores: np.ndarray  # a column for each outcome
    references: dict[str, np.ndarray]  # other scores of the main outcome
    history_lengths: np.ndarray
    metrics: dict

    def main_outcome(self) -> dict:
        """What a report draws, of the rows that have the main label."""
        labels = next(iter(self.labels.values()))
        scores = {"model": self.scores[:, 0]} | self.references
        return {
            "labels": labels[labels >= 0],
            "scores": {name: own[labels >= 0] for name, own in scores.items()},
            "history_lengths": self.history_lengths[labels >= 0],
        }


def evaluate(split: Split, logits: np.ndarray, histories: Histories, select_by: str) -> Evaluation:
    """`logits` are those of all the split's examples, with a column for each label."""
    store, examples = split.store, split.all()
    references = {"item_rate": item_click_rates(store)[store["item"][examples.item_rows]]}
    if store.schema.has_truth:
        references["best_possible"] = store["truth"][examples.rows]
    labels, users = split.outcomes(examples), store["user"][examples.rows]
    each = {o: all_metrics(own, logits[:, n]) for n, (o, own) in enumerate(labels.items())}
    if store.schema.weighted:
        weights = store["weight"].take(examples.rows)
        for n, (outcome, own) in enumerate(labels.items()):
            each[outcome]["weighted_calibration"] = weighted_calibration(own, logits[:, n], weights)
    main = next(iter(labels))
    known = labels[main] >= 0
    metrics = each[main] | {
        f"{key}_auc": auc(labels[main][known], scores[known]) for key, scores in references.items()
    }
    metrics |= own_row_metric(select_by, labels[main], logits[:, 0], users)
    metrics |= {"outcomes": each} if store.outcomes else {}
    chunks = np.array_split(examples.rows, len(logits) // _CHUNK_ROWS + 1)
    lengths = np.concatenate([histories.attended(rows).mask.sum(1) for rows in chunks])
    metrics |= Requests(split).measure(logits[:, 0], histories, lengths)
    return Evaluation(examples, labels, probabilities(logits), references, lengths, metrics)


def item_click_rates(store: EventStore) -> np.ndarray:
    """Each item's smoothed rate in training. Without labels, this ranks by popularity."""
    rows, size = store.with_main_label(store["train_rows"]), len(store["item_codes"])
    items, labels = store["item"][rows], store["label"][rows]
    shown, clicks = (
        np.bincount(items, minlength=size),
        np.bincount(items[labels == 1], minlength=size),
    )
    overall = labels.mean() if store.labelled else 0.0
    return (clicks + PRIOR_ROWS * overall) / (shown + PRIOR_ROWS)


def predictions_table(store: EventStore, evaluation: Evaluation) -> pa.Table:
    rows, item_rows, _ = evaluation.examples
    labels = [pa.array(own, mask=own < 0) for own in evaluation.labels.values()]
    columns = {
        "user_id": store.own_ids("user", rows),
        "item_id": store.own_ids("item", item_rows),
        "timestamp": in_own_unit(store["time"][rows], store.schema.time_format),
        "label": labels[0],
    }
    if store.schema.has_requests:
        columns["request_id"] = store.request_ids(rows)
    columns |= {f"label_{name}": own for name, own in zip(store.outcomes, labels, strict=False)}
    return pa.table(columns | score_columns(store.outcomes, evaluation.scores))


def score_columns(outcomes: Sequence[str], scores: np.ndarray) -> dict[str, np.ndarray]:
    """`score` for the main outcome and, if there are several, `score_NAME` for each."""
    return {"score": scores[:, 0]} | {f"score_{o}": scores[:, n] for n, o in enumerate(outcomes)}
