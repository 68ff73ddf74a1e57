"""From a config to its data set, with the derived features that it asks for."""

from typing import Any

from ml_collections import ConfigDict

from bst_jax.build.imports import imported
from bst_jax.build.model import build_encoder
from bst_jax.build.parent import Parent
from bst_jax.config.checks import resolve
from bst_jax.data.batches.batcher import Batcher
from bst_jax.data.batches.dataset import Dataset
from bst_jax.data.batches.timeline_batchers import NextItemBatcher, TimelineBatcher
from bst_jax.data.derived.crosses import Crosses
from bst_jax.data.derived.interface import DerivedFeature
from bst_jax.data.derived.positions import Clock, Era, EventsBack, TimeGap
from bst_jax.data.derived.trends import ItemTrends
from bst_jax.data.store.events import EventStore
from bst_jax.data.store.prepare import prepare_tables
from bst_jax.errors import UserError
from bst_jax.model.interfaces import Traits
from bst_jax.settings import DataSettings, TrainSettings


def load_dataset(
    config: ConfigDict, *, events: Any = None, users: Any = None, items: Any = None
) -> Dataset:
    """Prepares the config's log, or takes it from the cache.

    `events`, `users` and `items` are pandas, Polars or Arrow tables, in place of files.
    """
    config = resolve(config)
    if parent := Parent.of(config):
        config = parent.update_config(config)
    tables = given_tables(events, users, items)
    store = prepare_tables(DataSettings.of(config.data), tables, parent.store if parent else None)
    return dataset_of(config, store)


def given_tables(events: Any, users: Any, items: Any) -> dict[str, Any]:
    """By the path keys whose place they take."""
    tables = {"path": events, "users_path": users, "items_path": items}
    return {key: table for key, table in tables.items() if table is not None}


def dataset_of(config: ConfigDict, store: EventStore) -> Dataset:
    return Dataset(build_batcher(config, store), TrainSettings.of(config.train), config.seed)


def build_batcher(config: ConfigDict, store: EventStore) -> Batcher:
    data, model, derived = DataSettings.of(config.data), config.model, list[DerivedFeature]()
    timed = not store.facts["ready_made"]  # Ready-made histories hold no times.
    encoder = build_encoder(model)
    traits = Traits.of(encoder)
    if traits.reads_timeline:
        derived += [Clock()] * (model.position == "gap" and timed)
    elif model.position == "gap" and timed:
        derived.append(TimeGap(model.position_dim))
    elif model.position in ("gap", "index"):
        derived.append(EventsBack(model.position_dim, data.max_history))
    if traits.picks_from_catalogue:
        # Under a split by user, validation and test do not lie after the training period.
        derived += [Era(store, model.era_dim, data.split.by == "time")] if model.era_dim else []
        return _next_item_batcher(store, data, derived, encoder.context)
    if data.item_trends and timed:
        derived.append(ItemTrends(store, model.trend_dim))
    for reference in data.features.derived:
        derived.append(imported(str(reference), "data.features.derived", DerivedFeature)(store))
    derived.append(Crosses(store, data))
    if traits.reads_timeline:
        return TimelineBatcher(store, data, derived, encoder.context * timed)
    return Batcher(store, data, derived)


def _next_item_batcher(
    store: EventStore, data: DataSettings, derived: list[DerivedFeature], context: int
) -> Batcher:
    if store.facts["ready_made"]:
        raise UserError(
            "The next-item model needs a log of events, and this one has ready-made histories. "
            "Use the recipe :timeline."
        )
    if store.outcomes:
        raise UserError(
            "The next-item model predicts items, not outcomes. Unset data.columns.labels."
        )
    if data.item_trends or data.features.derived:
        raise UserError(
            "An item has one vector in the next-item model, whoever asks and when. Unset "
            "data.item_trends and data.features.derived."
        )
    return NextItemBatcher(store, data, derived, context)
