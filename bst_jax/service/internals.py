"""Gives the service what it needs of a `TrainedModel` beyond that one's public methods."""

from collections.abc import Iterator
from typing import Any

from bst_jax.core.errors import UserError
from bst_jax.data.batches.histories import EventHistories
from bst_jax.data.reading.spelling import Spelling
from bst_jax.data.reading.tables import Column, Table
from bst_jax.data.store.events import EventStore
from bst_jax.learning.plan import SECOND, Plan
from bst_jax.scoring.calls import batches_of_every_shape
from bst_jax.serving.learning import state_of, with_state_in_memory
from bst_jax.serving.plain import STANDARD_NAMES
from bst_jax.serving.request import open_request
from bst_jax.serving.trained import TrainedModel


def store_of(model: TrainedModel) -> EventStore:
    """Returns the model's log as it was when the model was loaded, or last learned."""
    return model._saved.coder.store


def can_observe(model: TrainedModel) -> bool:
    """Returns whether the run's histories consist of events, and are not ready-made."""
    return isinstance(model._saved.coder.batcher.histories, EventHistories)


def is_unchanged(copy: TrainedModel, original: TrainedModel) -> bool:
    """Returns whether a copy of a model has taken up no row since it was made."""
    return copy._saved is original._saved


def with_learner_in_memory(model: TrainedModel, will_learn: bool) -> TrainedModel:
    """Returns a model that no longer needs its folder, from which it would read its optimizer."""
    run = model._saved
    if run.learner is None and not (will_learn and can_observe(model)):
        return model
    return TrainedModel(with_state_in_memory(run, state_of(run)))


def plan_of(model: TrainedModel) -> Plan:
    """Returns how the model learns."""
    return state_of(model._saved).plan


def own_pace(model: TrainedModel) -> float:
    """Returns the seconds between two rounds in the run's replay, or in one that it would have."""
    recorded = model._saved.metrics.get("learning", {}).get("learn_every")
    return recorded or plan_of(model).period / SECOND


def learned_until(model: TrainedModel) -> float:
    """Returns the time of the latest example that the weights have learned, in seconds."""
    return store_of(model).schema.splits["train"].end / SECOND


def table_sizes(model: TrainedModel) -> Any:
    """Returns a value that changes when the embedding tables grow, which means compiling again."""
    return store_of(model).schema.generations[-1]


def compile_ranking(model: TrainedModel, user: str, item: str) -> None:
    """Compiles each shape of call that `rank` may need, whatever the user and the candidates."""
    run = model._saved.for_request()
    with open_request(run.coder, [item], user, time=None, history=None, context=None) as request:
        for batch in batches_of_every_shape(request.batch()):
            run.scorer.logits(batch)


def build_ranker(model: TrainedModel) -> None:
    """Computes what `recommend` needs once for each set of weights, such as the items' vectors."""
    model._saved.ranker()


def all_users(model: TrainedModel) -> Iterator[str]:
    """Yields the id of every user of whom a loaded run holds anything. Some may come twice."""
    store = store_of(model)
    yield from store.user_ids.to_pylist()
    for table in (store.absent_ids("user"), store.tables.get("users")):
        if table is not None:
            yield from table.column(0).drop_null().to_pylist()


def spelling_of(model: TrainedModel, column: str) -> Spelling:
    """Returns the rules by which the model turns a column's cells into text."""
    return model._saved.coder.spelling.for_column(column)


def spelled_user(model: TrainedModel, user: Any) -> str:
    """Returns a user's id in the run's spelling, in which 7, 7.0 and " 7" are the same."""
    spelling = spelling_of(model, model.config.data.columns.user)
    text = spelling.value(user) if isinstance(user, str | int | float) else None
    if not text:
        raise UserError(f"{user!r:.42} is not a user's id.")
    return text


def users_of(model: TrainedModel, rows: list[dict], table_name: str) -> list[str | None]:
    """Returns the user of each row of "events" or "clicks", in the run's spelling."""
    data = model._saved.coder.data
    names = dict.fromkeys(name for row in rows for name in row)
    table = Table(table_name, "", tuple(Column(name, name) for name in names if name))
    second_log = data.clicks if table_name == "clicks" else data.behaviour
    # The model's readers try the names in this order.
    candidates = (data.columns.user, STANDARD_NAMES["user"], second_log.user)
    found = (table.find(name, "data.columns.user") for name in candidates if name)
    column = next(filter(None, found), None)
    spelling = spelling_of(model, data.columns.user)
    return [spelling.value(row.get(column)) for row in rows]
