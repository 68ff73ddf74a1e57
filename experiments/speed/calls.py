"""This module holds the calls of a trained model that the benchmark times.

Each function makes one call as a program would, and returns the number of users that it served.
`Work.call` names one of them.
"""

from collections.abc import Callable

from numpy.random import Generator

from bst_jax import TrainedModel
from experiments.speed.workload import CATEGORIES, Work

_ITEMS_PER_REQUEST = 100
_NOW = 1_800_000_000  # in seconds since 1970; it is after the generated log's end


def recommend(model: TrainedModel, work: Work, rng: Generator) -> int:
    """Recommends ten items to every user."""
    return model.recommend(k=10).num_rows // 10


def rank_all(model: TrainedModel, work: Work, rng: Generator) -> int:
    """Ranks the whole catalogue for one user."""
    model.rank(range(work.items), user=_random_user(work, rng))
    return 1


def rank_user(model: TrainedModel, work: Work, rng: Generator) -> int:
    """Ranks a list of item ids for a user whose history the run has stored."""
    model.rank(_random_items(work, rng), user=_random_user(work, rng))
    return 1


def rank_history(model: TrainedModel, work: Work, rng: Generator) -> int:
    """Ranks a list of item ids for a history that comes with the call."""
    history_items = _random_items(work, rng)[: work.history]
    history = [
        {"item_id": item, "timestamp": _NOW + index, "label": index % 2}
        for index, item in enumerate(history_items)
    ]
    model.rank(_random_items(work, rng), history=history)
    return 1


def rank_table(model: TrainedModel, work: Work, rng: Generator) -> int:
    """Ranks candidates that come as a table, with their categories."""
    items = _random_items(work, rng)
    candidates = {"item_id": items, "category": [item % CATEGORIES for item in items]}
    model.rank(candidates, user=_random_user(work, rng))
    return 1


def score_row(model: TrainedModel, work: Work, rng: Generator) -> int:
    """Scores one pair of a user and an item."""
    user = _random_user(work, rng)
    item = _random_items(work, rng)[0]
    model.score([{"user_id": user, "item_id": item, "timestamp": _NOW}])
    return 1


def _random_user(work: Work, rng: Generator) -> int:
    return int(rng.integers(work.sizes.users))


def _random_items(work: Work, rng: Generator) -> list[int]:
    return rng.integers(work.items, size=_ITEMS_PER_REQUEST).tolist()


CALLS: dict[str, Callable[[TrainedModel, Work, Generator], int]] = {
    call.__name__: call
    for call in (recommend, rank_all, rank_user, rank_history, rank_table, score_row)
}
