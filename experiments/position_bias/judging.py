"""This module measures what a model is truly worth on a simulated log.

It judges by the users' real likes, of which the log shows only those that were noticed. Scores have
a row for each list, and a column for each position.
"""

import warnings

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bst_jax import InputWarning, TrainedModel
from bst_jax.evaluation.request_rules import PRIOR_CLICKS
from bst_jax.evaluation.row_metrics import group_aucs
from experiments.position_bias.simulation import LIST_LENGTH, SECONDS_APART, START, Lists, Simulated


def true_auc(lists: Lists, scores: np.ndarray) -> float:
    """Returns the mean over the lists of the AUC of their likes."""
    aucs, _ = group_aucs(lists.likes.ravel(), scores.ravel(), lists.requests.ravel())
    return float(np.nanmean(aucs))


def true_lift(lists: Lists, scores: np.ndarray, attention: np.ndarray) -> float:
    """Returns the relative change in expected clicks if the lists were sorted by these scores."""
    old_clicks = (lists.likes @ attention).sum()
    new_clicks = (lists.sorted_by(scores).likes @ attention).sum()
    return float(new_clicks / old_clicks - 1)


def rule_scores(simulated: Simulated, attention: np.ndarray) -> np.ndarray:
    """Returns the judged lists' scores under a simple rule, which knows the true attention.

    The rule scores a film by its clicks in the log, over the clicks that an average film would get
    at the same positions. A prior draws the ratio of a rare film toward 1.
    """
    items = simulated.logged.items
    film_count = max(items.max(), simulated.judged.items.max()) + 1
    clicks = np.bincount(items.ravel(), simulated.logged_clicks.ravel(), film_count)
    row_attention = np.broadcast_to(attention, items.shape)
    noticed = np.bincount(items.ravel(), row_attention.ravel(), film_count)
    expected = noticed * clicks.sum() / noticed.sum()
    film_scores = (clicks + PRIOR_CLICKS) / (expected + PRIOR_CLICKS)
    return film_scores[simulated.judged.items]


def served_scores(model: TrainedModel, simulated: Simulated) -> np.ndarray:
    """Returns the scores that `rank` gives to the judged users' lists, once the log has ended.

    `rank` is passed the old positions, and reads only the part of a history before its `time`.
    """
    lists = simulated.judged
    # The judged lists are moved in time, to after the log's last list.
    delay = SECONDS_APART * (simulated.logged.requests.max() + 1)
    table = lists.table(simulated.judged_clicks)
    delayed_times = pc.add(table["timestamp"], delay)
    table = table.drop("timestamp").append_column("timestamp", delayed_times)

    scores = np.zeros(lists.items.shape)
    for number in range(len(scores)):
        user = lists.users[number, 0]
        request = lists.requests[number, 0]
        candidates = table.slice(number * LIST_LENGTH, LIST_LENGTH)
        with warnings.catch_warnings(action="ignore", category=InputWarning):
            ranked = model.rank(
                candidates.select(["item_id", "category", "position"]),
                user=user,
                time=START + delay + SECONDS_APART * request,
                history=table.filter(pc.field("user_id") == user),
            )
        # `rank` sorts the items, so its scores are put back in the list's order.
        ranks = pc.index_in(candidates["item_id"].cast(pa.string()), ranked["item_id"])
        scores[number] = ranked["score"].take(ranks)
    return scores


def scored_attention(model: TrainedModel, lists: Lists) -> np.ndarray:
    """Returns the attention that the model has learned, for each position.

    That is the mean `score` of these lists' items at that position, over the mean at the top.
    """
    rows = lists.table(lists.likes).drop(["label", "position"])
    with warnings.catch_warnings(action="ignore", category=InputWarning):  # The users are new.
        means = [
            model.score(rows.append_column("position", pa.repeat(position, len(rows)))).mean()
            for position in range(1, LIST_LENGTH + 1)
        ]
    return np.array(means) / means[0]
