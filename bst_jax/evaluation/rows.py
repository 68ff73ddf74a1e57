"""Scoring a split, beside the references that put its metrics in context."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from bst_jax.core.chunks import map_in_chunks, row_chunks
from bst_jax.data.batches.batcher import Examples
from bst_jax.data.batches.examples import Split
from bst_jax.data.batches.histories import Histories
from bst_jax.data.draws import shuffled
from bst_jax.data.reading.times import in_own_unit
from bst_jax.data.store.events import EventStore
from bst_jax.data.store.position_bias import PositionBias
from bst_jax.evaluation.attention import Attention
from bst_jax.evaluation.metrics import own_row_metric
from bst_jax.evaluation.requests import Requests, Scores
from bst_jax.evaluation.row_metrics import (
    all_metrics,
    auc,
    auc_influence,
    probabilities,
    weighted_calibration,
)
from bst_jax.evaluation.statistics import Estimate, interval_by_user

PRIOR_ROWS = 10  # An item's click rate starts from this many rows at the overall rate.
DRAWN_ROWS = 1_000_000
ITEM_RATE, ITEM_AND_POSITION = "item_rate", "item_and_position"


@dataclass(frozen=True)
class Evaluation:
    examples: Examples
    labels: dict[str, np.ndarray]  # by outcome, the main one first; −1 where missing
    scores: np.ndarray  # a column for each outcome
    main_logits: Scores
    references: dict[str, np.ndarray]  # other scores of the main outcome
    history_lengths: np.ndarray
    metrics: dict

    def drawn_rows(self) -> np.ndarray:
        """The rows that have the main label, or up to DRAWN_ROWS of them."""
        labels = next(iter(self.labels.values()))
        rows = np.sort(shuffled(np.arange(min(len(labels), DRAWN_ROWS)), len(labels), "drawn"))
        return rows[labels[rows] >= 0]

    def main_outcome(self) -> dict:
        """What a report draws."""
        rows = self.drawn_rows()
        scores = {"model": self.scores[:, 0]} | self.references
        return {
            "labels": next(iter(self.labels.values()))[rows],
            "scores": {name: own[rows] for name, own in scores.items()},
            "history_lengths": self.history_lengths[rows],
        }

    def auc_gain_over(self, rival: np.ndarray, store: EventStore) -> list[float] | None:
        """The interval, by user, of the pooled AUC less that of other scores of the same rows."""
        rows = self.drawn_rows()
        labels = next(iter(self.labels.values()))[rows]
        if labels.min() == labels.max():
            return None
        own, own_influence = auc_influence(labels, self.scores[rows, 0])
        theirs, their_influence = auc_influence(labels, rival[rows])
        users = store.users.take(self.examples.rows[rows])
        gain = own - theirs, own_influence - their_influence
        return interval_by_user(Estimate.of([gain], users))


def evaluate(
    split: Split,
    logits: np.ndarray,
    histories: Histories,
    select_by: str,
    at_top: np.ndarray | None = None,
    attention: Attention | None = None,
) -> Evaluation:
    """`logits` are those of all the split's examples, with a column for each label.

    A model that reads positions also gives its logits for the same rows `at_top`.
    """
    store, examples = split.store, split.all()
    references = _references(store, examples, attention)
    labels, users = split.outcomes(examples), store.column("user", examples.rows)
    each = {o: all_metrics(own, logits[:, n]) for n, (o, own) in enumerate(labels.items())}
    if store.schema.weighted:
        weights = store.column("weight", examples.rows)
        for n, (outcome, own) in enumerate(labels.items()):
            each[outcome]["weighted_calibration"] = weighted_calibration(own, logits[:, n], weights)
    main = next(iter(labels))
    logged = logits[:, 0]
    main_logits = Scores(logged, logged if at_top is None else at_top[:, 0])
    metrics = each[main] | {f"{key}_auc": auc(labels[main], x) for key, x in references.items()}
    metrics |= own_row_metric(select_by, labels[main], logged, users)
    metrics |= {"outcomes": each} if store.outcomes else {}
    lengths = map_in_chunks(histories.lengths_of, examples.rows)
    metrics |= Requests(split).measure(main_logits, histories, attention, lengths)
    scores = map_in_chunks(probabilities, logits)
    evaluation = Evaluation(examples, labels, scores, main_logits, references, lengths, metrics)
    metrics["auc_gain"] = {
        name: evaluation.auc_gain_over(references[name], store)
        for name in (ITEM_RATE, ITEM_AND_POSITION)
        if name in references
    }
    return evaluation


def _references(
    store: EventStore, examples: Examples, attention: Attention | None
) -> dict[str, np.ndarray]:
    """Simple scores of the examples, and their true probabilities if the log is simulated."""

    def of_items(rates: np.ndarray) -> np.ndarray:
        return map_in_chunks(lambda rows: rates[store.items[rows]], examples.item_rows)

    references = {ITEM_RATE: of_items(item_click_rates(store))}
    if attention:  # A model that is told the position needs a rival that is told it too.
        bias = attention.new.bias
        appeals = item_click_rates(store, bias)
        references[ITEM_AND_POSITION] = map_in_chunks(
            lambda rows: appeals[store.items[rows]] * bias.at(store["shown"][rows]), examples.rows
        )
    if store.schema.has_truth:
        references["best_possible"] = store.column("truth", examples.rows)
    return references


def item_click_rates(store: EventStore, bias: PositionBias | None = None) -> np.ndarray:
    """Each item's smoothed rate in training. Without labels, this ranks by popularity.

    With a `bias`, a row counts as much as the attention at its position.
    """
    training, (shown, clicks) = store.train_rows, np.zeros((2, len(store.item_codes)))
    for part in row_chunks(len(training)):
        rows = store.with_main_label(training[part])
        items = store.items.take(rows)
        np.add.at(shown, items, bias.at(store["shown"].take(rows)) if bias else 1.0)
        np.add.at(clicks, items[store.labels.take(rows) == 1], 1.0)
    overall = clicks.sum() / shown.sum() if store.labelled else 0.0
    return (clicks + PRIOR_ROWS * overall) / (shown + PRIOR_ROWS)


def prediction_tables(store: EventStore, evaluation: Evaluation) -> Iterator[pa.Table]:
    """A stretch of the rows at a time."""
    (all_rows, item_rows, _), time_format = evaluation.examples, store.schema.time_format

    def times_of(part: slice) -> pa.Array:
        return in_own_unit(store.times.take(all_rows[part]), time_format)

    parts = list(row_chunks(len(all_rows)))
    has_fractions = any(times_of(part).type == pa.float64() for part in parts)
    for part in parts:
        rows, times = all_rows[part], times_of(part)
        labels = [pa.array(own[part], mask=own[part] < 0) for own in evaluation.labels.values()]
        columns = {
            "user_id": store.own_ids("user", rows),
            "item_id": store.own_ids("item", item_rows[part]),
            "timestamp": times.cast(pa.float64()) if has_fractions else times,
            "label": labels[0],
        }
        if store.schema.has_requests:
            columns["request_id"] = store.request_ids(rows)
        columns |= {f"label_{o}": own for o, own in zip(store.outcomes, labels, strict=False)}
        yield pa.table(columns | score_columns(store.outcomes, evaluation.scores[part]))


def score_columns(outcomes: Sequence[str], scores: np.ndarray) -> dict[str, np.ndarray]:
    """`score` for the main outcome and, if there are several, `score_NAME` for each."""
    return {"score": scores[:, 0]} | {f"score_{o}": scores[:, n] for n, o in enumerate(outcomes)}
