"""What a run is truly worth on a simulated log, as judged by the likes that the log hides."""

import warnings

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bst_jax import InputWarning, TrainedModel
from bst_jax.evaluation.request_rules import PRIOR_CLICKS
from bst_jax.evaluation.row_metrics import group_aucs
from experiments.position_bias.simulation import LIST_LENGTH, SECONDS_APART, START, Lists, Simulated


def true_auc(lists: Lists, scores: np.ndarray) -> float:
    """The mean AUC of the likes within a list."""
    aucs, _ = group_aucs(lists.likes.ravel(), scores.ravel(), lists.requests.ravel())
    return float(np.nanmean(aucs))


def true_lift(lists: Lists, scores: np.ndarray, attention: np.ndarray) -> float:
    """The change in the expected clicks if the lists were sorted by these scores."""
    return float(
        (lists.sorted_by(scores).likes @ attention).sum() / (lists.likes @ attention).sum() - 1
    )


def rule_scores(simulated: Simulated, attention: np.ndarray) -> np.ndarray:
    """Each judged film's clicks over its expected ones, by a rule that is told the attention."""
    items = simulated.logged.items
    size = max(items.max(), simulated.judged.items.max()) + 1
    clicks = np.bincount(items.ravel(), simulated.logged_clicks.ravel(), size)
    noticed = np.bincount(items.ravel(), np.broadcast_to(attention, items.shape).ravel(), size)
    expected = noticed * clicks.sum() / noticed.sum()
    return ((clicks + PRIOR_CLICKS) / (expected + PRIOR_CLICKS))[simulated.judged.items]


def served_scores(model: TrainedModel, simulated: Simulated) -> np.ndarray:
    """The scores that `rank` gives to the judged users' lists, once the log has ended.

    `rank` is passed the old positions, and reads only the part of a history before its `time`.
    """
    lists = simulated.judged
    later = SECONDS_APART * (simulated.logged.requests.max() + 1)
    table = lists.table(simulated.judged_clicks)
    table = table.drop("timestamp").append_column("timestamp", pc.add(table["timestamp"], later))
    scores = np.zeros(lists.items.shape)
    for number, (user, request) in enumerate(
        zip(lists.users[:, 0], lists.requests[:, 0], strict=True)
    ):
        candidates = table.slice(number * LIST_LENGTH, LIST_LENGTH)
        with warnings.catch_warnings(action="ignore", category=InputWarning):
            ranked = model.rank(
                candidates.select(["item_id", "category", "position"]),
                user=user,
                time=START + later + SECONDS_APART * request,
                history=table.filter(pc.field("user_id") == user),
            )
        places = pc.index_in(candidates["item_id"].cast(pa.string()), ranked["item_id"])
        scores[number] = ranked["score"].take(places)
    return scores


def scored_attention(model: TrainedModel, lists: Lists) -> np.ndarray:
    """The mean `score` of these lists' items at each position, relative to the top."""
    rows = lists.table(lists.likes).drop(["label", "position"])
    with warnings.catch_warnings(action="ignore", category=InputWarning):  # The users are new.
        means = [
            model.score(rows.append_column("position", pa.repeat(position, len(rows)))).mean()
            for position in range(1, LIST_LENGTH + 1)
        ]
    return np.array(means) / means[0]
