"""Runs a model's code once on made-up requests, so that no real one waits for a compilation.

All of it happens on a copy, which is then thrown away.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

import numpy as np

from bst_jax.core.errors import UserError
from bst_jax.learning.plan import SECOND
from bst_jax.service import internals
from bst_jax.serving.given_impressions import positive_label
from bst_jax.serving.trained import TrainedModel

logger = logging.getLogger(__name__)


def compile_requests(model: TrainedModel) -> None:
    """Compiles what `rank` and `recommend` need."""
    model = _silent_copy(model)
    users, items = _some_ids(model)
    with _if_possible("rank"):
        internals.compile_ranking(model, users[0], items[0])
    with _if_possible("recommend"):
        # Short histories, long ones and several users at once each have programs of their own.
        extremes = _users_with_fewest_and_most_events(model) or users
        for some_users in (extremes[:1], extremes[-1:], extremes):
            model.recommend(some_users)


def fill_caches(model: TrainedModel) -> None:
    """Builds what the first request would build after the weights or the ids have changed."""
    users, items = _some_ids(model)
    with _if_possible("rank"):
        _silent_copy(model).rank(items, user=users[0])
    with _if_possible("recommend"):
        internals.build_ranker(model)


def compile_learning(model: TrainedModel, learns: bool) -> None:
    """Goes through `observe`, and through a round of learning if the model `learns`."""
    model = _silent_copy(model)
    wait = internals.plan_of(model).wait / SECOND if learns else 0
    first_time = model.present + 1
    with _if_possible("observe"):
        model.observe(_examples(model, first_time))
        # These move the present on, until the labels of the first ones count as known.
        model.observe(_examples(model, first_time + wait + 1))
        if learns:
            model.learn()


def _examples(model: TrainedModel, time: float) -> list[dict]:
    """Returns positive examples of known users and items, which need no larger tables."""
    store = internals.store_of(model)
    positive = positive_label(model.config.data.label)
    label_columns = store.outcomes or [store.schema.label_column]
    cells = dict.fromkeys(label_columns, positive) if store.labelled else {}
    cells["timestamp"] = datetime.fromtimestamp(time, UTC)
    for feature in store.features:
        if feature.field == "action":
            cells[feature.column] = store.field_texts("action")[0].as_py()
    users, items = _some_ids(model)
    return [cells | {"user_id": user, "item_id": item} for user in users for item in items]


def _some_ids(model: TrainedModel) -> tuple[list[str], list[str]]:
    """Returns the users and the items of the last two training rows."""
    store = internals.store_of(model)
    rows = store.train_rows[-2:]
    users = store.raw_ids("user", rows).to_pylist()
    items = store.raw_ids("item", rows).to_pylist()
    return users or ["user"], items or ["item"]


def _users_with_fewest_and_most_events(model: TrainedModel) -> list[str]:
    store = internals.store_of(model)
    counts = np.diff(store.user_offsets)
    users = np.flatnonzero(counts)
    by_count = users[np.argsort(counts[users])]
    first_rows = store.user_offsets[np.r_[by_count[:1], by_count[-1:]]]
    return store.raw_ids("user", first_rows).to_pylist()


def _silent_copy(model: TrainedModel) -> TrainedModel:
    copy = model.copy()
    copy.report_input = lambda warnings: None
    copy.report_learning = lambda message: None
    return copy


@contextmanager
def _if_possible(method: str) -> Iterator[None]:
    """Skips what a run cannot do, such as observing if its histories are ready-made."""
    try:
        yield
    except UserError as error:
        logger.info("`%s` was not warmed up. %s", method, error)
