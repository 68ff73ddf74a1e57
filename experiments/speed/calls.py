"""Calls of a trained model, as a program would make them. Each returns how many users it served."""

from collections.abc import Callable

from numpy.random import Generator

from bst_jax import TrainedModel
from experiments.speed.workload import Work

_REQUEST_ITEMS, _NOW = 100, 1_800_000_000


def recommend(model: TrainedModel, work: Work, rng: Generator) -> int:
    return model.recommend(k=10).num_rows // 10


def rank_all(model: TrainedModel, work: Work, rng: Generator) -> int:
    model.rank(range(work.items), user=_user(work, rng))
    return 1


def rank_user(model: TrainedModel, work: Work, rng: Generator) -> int:
    model.rank(_items(work, rng), user=_user(work, rng))
    return 1


def rank_history(model: TrainedModel, work: Work, rng: Generator) -> int:
    history = [
        {"item_id": item, "timestamp": _NOW + at, "label": at % 2}
        for at, item in enumerate(_items(work, rng)[: work.history])
    ]
    model.rank(_items(work, rng), history=history)
    return 1


def rank_table(model: TrainedModel, work: Work, rng: Generator) -> int:
    items = _items(work, rng)
    model.rank({"item_id": items, "category": [i % 1000 for i in items]}, user=_user(work, rng))
    return 1


def score_row(model: TrainedModel, work: Work, rng: Generator) -> int:
    model.score([{"user_id": _user(work, rng), "item_id": _items(work, rng)[0], "timestamp": _NOW}])
    return 1


def _user(work: Work, rng: Generator) -> int:
    return int(rng.integers(work.sizes.users))


def _items(work: Work, rng: Generator) -> list[int]:
    return rng.integers(work.items, size=_REQUEST_ITEMS).tolist()


CALLS: dict[str, Callable[[TrainedModel, Work, Generator], int]] = {
    call.__name__: call
    for call in (recommend, rank_all, rank_user, rank_history, rank_table, score_row)
}
