"""This module evaluates a model's logits on one split, and makes the table of its predictions.

Beside the model it measures references, which are simple scores that put its AUC in context:

    item_rate          the item's click rate in training
    item_and_position  the item's rate corrected for position bias, times the row's attention
    best_possible      the true chance of a click, if the log is simulated

An outcome is one of a log's labels, such as a click or a purchase. The first is the main one.

A row's *attention* is the chance that a user notices its display position. An *impression* is one
showing of an item. The *store* is the prepared log, with one row for each event, sorted by user and
time.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from bst_jax.core.chunks import map_in_chunks, row_chunks
from bst_jax.data.batches.batcher import Examples
from bst_jax.data.batches.examples import Split
from bst_jax.data.batches.histories import Histories
from bst_jax.data.draws import shuffled
from bst_jax.data.reading.times import in_log_unit
from bst_jax.data.store.events import EventStore
from bst_jax.data.store.position_bias import PositionBias
from bst_jax.evaluation.attention import PositionAttention
from bst_jax.evaluation.metrics import custom_row_metric, is_custom_row_metric
from bst_jax.evaluation.requests import Requests, Scores
from bst_jax.evaluation.row_metrics import (
    all_metrics,
    auc,
    auc_influence,
    probabilities,
    weighted_calibration,
)
from bst_jax.evaluation.statistics import Estimate, interval_by_user

PRIOR_ROWS = 10  # An item's click rate is smoothed by adding this many rows at the overall rate.
DRAWN_ROWS = 1_000_000  # Plots and the intervals of the AUC use a sample of at most this many rows.
ITEM_RATE = "item_rate"
ITEM_AND_POSITION = "item_and_position"


@dataclass(frozen=True)
class Evaluation:
    """An `Evaluation` holds a split's metrics, and the arrays that have a row for each example."""

    examples: Examples
    labels: dict[str, np.ndarray]  # by outcome, the main one first; −1 where a label is missing
    scores: np.ndarray  # the model's probabilities, with a column for each outcome
    main_logits: Scores
    references: dict[str, np.ndarray]  # each reference's scores of the main outcome
    history_lengths: np.ndarray
    metrics: dict  # the split's entry in metrics.json

    @property
    def main_labels(self) -> np.ndarray:
        """The labels of the main outcome."""
        return next(iter(self.labels.values()))

    def drawn_rows(self) -> np.ndarray:
        """Draws up to DRAWN_ROWS examples, and returns the numbers of those with a main label."""
        count = len(self.main_labels)
        drawn = np.sort(shuffled(np.arange(min(count, DRAWN_ROWS)), count, "drawn"))
        return drawn[self.main_labels[drawn] >= 0]

    def main_outcome(self) -> dict:
        """Returns what a report plots: the drawn rows' main labels, scores and history lengths."""
        drawn = self.drawn_rows()
        scores_by_name = {"model": self.scores[:, 0]} | self.references
        return {
            "labels": self.main_labels[drawn],
            "scores": {name: scores[drawn] for name, scores in scores_by_name.items()},
            "history_lengths": self.history_lengths[drawn],
        }

    def auc_gain_over(self, rival: np.ndarray, store: EventStore) -> list[float] | None:
        """Returns the interval of the model's AUC minus that of a rival's scores of the same rows.

        It is paired, and treats each user's rows as one cluster. It is None with only one class.
        """
        drawn = self.drawn_rows()
        labels = self.main_labels[drawn]
        if labels.min() == labels.max():
            return None
        model_auc, model_influence = auc_influence(labels, self.scores[drawn, 0])
        rival_auc, rival_influence = auc_influence(labels, rival[drawn])
        gain = (model_auc - rival_auc, model_influence - rival_influence)
        users = store.users.take(self.examples.rows[drawn])
        return interval_by_user(Estimate.from_rows([gain], users))


def evaluate(
    split: Split,
    logits: np.ndarray,
    histories: Histories,
    select_by: str,
    at_top: np.ndarray | None = None,
    attention: PositionAttention | None = None,
) -> Evaluation:
    """Returns the full evaluation of a model on a split.

    Args:
        split: The validation or the test split.
        logits: The logits of all the split's examples, with a column for each outcome.
        histories: The log's histories.
        select_by: The metric that picks checkpoints. If it is a custom row metric, it is added.
        at_top: For a model that reads display positions, its logits with every row shown first.
        attention: The log's attention by position, if it has positions.
    """
    store = split.store
    examples = split.all()
    labels = split.outcomes(examples)
    scores = map_in_chunks(probabilities, logits)
    by_outcome = _metrics_by_outcome(store, examples, labels, logits, scores)

    main_outcome = next(iter(labels))
    main_labels = labels[main_outcome]
    logged_logits = logits[:, 0]
    main_logits = Scores(logged_logits, logged_logits if at_top is None else at_top[:, 0])
    references = _reference_scores(store, examples, attention)

    metrics = dict(by_outcome[main_outcome])
    for name, reference in references.items():
        metrics[f"{name}_auc"] = auc(main_labels, reference)
    if is_custom_row_metric(select_by):
        users = map_in_chunks(store.users.take, examples.rows)
        metrics[select_by] = custom_row_metric(select_by, main_labels, logged_logits, users)
    if store.outcomes:
        metrics["outcomes"] = by_outcome
    lengths = map_in_chunks(histories.history_lengths, examples.rows)
    metrics |= Requests(split).measure(main_logits, histories, attention, lengths)

    evaluation = Evaluation(examples, labels, scores, main_logits, references, lengths, metrics)
    metrics["auc_gain"] = {
        name: evaluation.auc_gain_over(references[name], store)
        for name in (ITEM_RATE, ITEM_AND_POSITION)
        if name in references
    }
    return evaluation


def _metrics_by_outcome(
    store: EventStore,
    examples: Examples,
    labels: dict[str, np.ndarray],
    logits: np.ndarray,
    scores: np.ndarray,
) -> dict[str, dict]:
    """Returns each outcome's `all_metrics`, and in a log with weights its weighted calibration."""
    weights = None
    if store.schema.weighted and store.weights is not None:
        weights = map_in_chunks(store.weights.take, examples.rows)
    by_outcome = {}
    for column, (outcome, outcome_labels) in enumerate(labels.items()):
        metrics = all_metrics(outcome_labels, logits[:, column], scores[:, column])
        if weights is not None:
            calibration = weighted_calibration(outcome_labels, logits[:, column], weights)
            metrics["weighted_calibration"] = calibration
        by_outcome[outcome] = metrics
    return by_outcome


def _reference_scores(
    store: EventStore, examples: Examples, attention: PositionAttention | None
) -> dict[str, np.ndarray]:
    """Returns the examples' scores by each reference that this log allows."""
    rates = item_click_rates(store)
    references = {
        ITEM_RATE: map_in_chunks(lambda rows: rates[store.items[rows]], examples.item_rows)
    }
    positions = store.display_positions
    if attention and positions is not None:
        # A model that is given the position needs a rival that is given it too.
        bias = attention.new.bias
        unbiased_rates = item_click_rates(store, bias)
        references[ITEM_AND_POSITION] = map_in_chunks(
            lambda rows: unbiased_rates[store.items[rows]] * bias.at(positions[rows]), examples.rows
        )
    if store.schema.has_truth and store.true_probabilities is not None:
        references["best_possible"] = map_in_chunks(store.true_probabilities.take, examples.rows)
    return references


def item_click_rates(store: EventStore, bias: PositionBias | None = None) -> np.ndarray:
    """Returns each item's smoothed click rate in the training split.

        rate = (clicks + PRIOR_ROWS · the overall rate) / (impressions + PRIOR_ROWS)

    With a `bias`, an impression counts only as much as the attention at its display position. In a
    log without labels, every event is a click and the overall rate is taken as 0. The rate then
    orders the items by popularity.
    """
    impressions = np.zeros(store.item_count)
    clicks = np.zeros(store.item_count)
    for chunk in row_chunks(len(store.train_rows)):
        rows = store.rows_with_main_label(store.train_rows[chunk])
        items = store.items.take(rows)
        if bias and store.display_positions is not None:
            np.add.at(impressions, items, bias.at(store.display_positions.take(rows)))
        else:
            np.add.at(impressions, items, 1.0)
        np.add.at(clicks, items[store.labels.take(rows) == 1], 1.0)
    overall_rate = clicks.sum() / impressions.sum() if store.labelled else 0.0
    return (clicks + PRIOR_ROWS * overall_rate) / (impressions + PRIOR_ROWS)


def prediction_tables(store: EventStore, evaluation: Evaluation) -> Iterator[pa.Table]:
    """Yields the split's table of predictions, a chunk of rows at a time.

    Each row has the log's ids and timestamp, the labels and the scores.
    """
    examples = evaluation.examples

    def timestamps(chunk: slice) -> pa.Array:
        return in_log_unit(store.times.take(examples.rows[chunk]), store.schema.time_format)

    # All chunks must have one schema. So if any timestamp has a fraction, all become floats.
    chunks = list(row_chunks(len(examples.rows)))
    has_fractions = any(timestamps(chunk).type == pa.float64() for chunk in chunks)
    for chunk in chunks:
        rows = examples.rows[chunk]
        times = timestamps(chunk)
        labels = [pa.array(x[chunk], mask=x[chunk] < 0) for x in evaluation.labels.values()]
        columns = {
            "user_id": store.raw_ids("user", rows),
            "item_id": store.raw_ids("item", examples.item_rows[chunk]),
            "timestamp": times.cast(pa.float64()) if has_fractions else times,
            "label": labels[0],
        }
        if store.schema.has_requests:
            columns["request_id"] = store.request_ids(rows)
        for index, outcome in enumerate(store.outcomes):
            columns[f"label_{outcome}"] = labels[index]
        yield pa.table(columns | score_columns(store.outcomes, evaluation.scores[chunk]))


def score_columns(outcomes: Sequence[str], scores: np.ndarray) -> dict[str, np.ndarray]:
    """Returns the column `score` for the main outcome, and `score_NAME` for each of `outcomes`.

    `outcomes` is empty for a log with one label.
    """
    columns = {"score": scores[:, 0]}
    for index, outcome in enumerate(outcomes):
        columns[f"score_{outcome}"] = scores[:, index]
    return columns
