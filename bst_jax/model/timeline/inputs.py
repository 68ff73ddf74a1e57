"""This module lays a batch out as windows, and works out how each candidate relates to each event.

A *window* is a run of consecutive events, of one user or of several, with one *slot* for each
event. A *candidate* is a target that is scored against its user's earlier events in the window. The
shapes count W windows, P slots and Q candidates in a window. X stands for either P or Q.

A batch of shared windows has two further fields: WINDOW_USER tells apart the users in a window, and
WINDOW_STOP says how many slots lie before a candidate. In a batch without them, each row of the
history is one user's window, and all of it lies before that row's candidates.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from bst_jax.core.batch import CLOCK, UNKNOWN, WINDOW_STOP, WINDOW_USER, Batch
from bst_jax.core.clock import seconds_apart
from bst_jax.model.additions import id_fields
from bst_jax.model.embedding import InputTables, Lookups
from bst_jax.model.interfaces import Relations


class Attributes(NamedTuple):
    """These are what `relate` compares of events or of candidates. Each array is [W, X]."""

    slot: jax.Array  # A candidate has the slot after its latest event.
    user: jax.Array
    clock: jax.Array | None  # the time in seconds; None if the model reads no times
    ids: list[jax.Array]  # the codes of the item, of the category and of each further id


class Timeline(NamedTuple):
    """A `Timeline` is the input of a timeline encoder: windows of events, and their candidates."""

    events_WPF: jax.Array  # the events' embeddings, without their actions
    actions_WPA: jax.Array  # A is 0 without actions.
    mask_WP: jax.Array  # False at padding
    event_attributes: Attributes
    candidates_WQF: jax.Array
    candidate_attributes: Attributes
    relations: Relations  # of the candidates to the events
    item_dim: int  # The first `item_dim` of the F columns are the item's embedding.
    max_history: int  # how many events a candidate sees at most
    ordered: bool  # False hides the order of the events, and their times.

    @property
    def has_actions(self) -> bool:
        """This says whether the events have actions, such as a click or a skip."""
        return self.actions_WPA.shape[2] > 0


def make_timeline(
    tables: InputTables, embeddings: Lookups, batch: Batch, max_history: int, ordered: bool
) -> Timeline:
    """Returns the timeline of a batch, whose targets are the candidates.

    Each of the token tables' `embeddings` is [W, P + Q, F]: a window's events, then its candidates.
    """
    windows, slots = batch.mask.shape
    feature_tables = [table for table in tables.token if table.field != "action"]
    features = jnp.concatenate([embeddings[table.name] for table in feature_tables], axis=-1)
    actions = embeddings.get("action", features[..., :0])
    compared_fields = id_fields([table.field for table in feature_tables], batch)

    def attributes(codes: dict[str, jax.Array], slot: jax.Array | int) -> Attributes:
        zeros = jnp.zeros_like(codes["item"])
        return Attributes(
            slot=zeros + slot,
            user=codes.get(WINDOW_USER, zeros),
            clock=codes.get(CLOCK),
            ids=[codes[field] for field in compared_fields],
        )

    targets_WQ = {field: codes[:, 0].reshape(windows, -1) for field, codes in batch.target.items()}
    events = attributes(batch.history, slot=jnp.arange(slots, dtype=jnp.int32))
    candidates = attributes(targets_WQ, slot=targets_WQ.get(WINDOW_STOP, slots))
    return Timeline(
        events_WPF=features[:, :slots],
        actions_WPA=actions[:, :slots],
        mask_WP=batch.mask,
        event_attributes=events,
        candidates_WQF=features[:, slots:],
        candidate_attributes=candidates,
        relations=relate(candidates, events, batch.mask, max_history, ordered),
        item_dim=feature_tables[0].width,
        max_history=max_history,
        ordered=ordered,
    )


def relate(
    queries: Attributes, events: Attributes, mask_WP: jax.Array, reach: int, ordered: bool
) -> Relations:
    """Returns the relations of each query to each event of its window.

    A query sees the `reach` slots before its own, where they hold events of its user.
    """
    query_WQ1 = jax.tree.map(lambda x: x[:, :, None], queries)
    event_W1P = jax.tree.map(lambda x: x[:, None], events)

    slots_back_WQP = query_WQ1.slot - event_W1P.slot
    is_in_reach_WQP = (slots_back_WQP > 0) & (slots_back_WQP <= reach)
    visible_WQP = is_in_reach_WQP & (query_WQ1.user == event_W1P.user) & mask_WP[:, None]

    distances = []
    if ordered:
        distances.append(jnp.log(jnp.maximum(slots_back_WQP, 1).astype(jnp.float32)) / 2)
    if query_WQ1.clock is not None:
        distances.append(log_gap(query_WQ1.clock, event_W1P.clock))

    same = []
    for query_id, event_id in zip(query_WQ1.ids, event_W1P.ids, strict=True):
        same.append((query_id == event_id) & (query_id != UNKNOWN))
    return Relations(visible_WQP, distances, same)


def log_gap(later_clock: jax.Array, earlier_clock: jax.Array) -> jax.Array:
    """Returns log(1 + the seconds between two clock readings) / 4."""
    seconds = seconds_apart(later_clock - earlier_clock)
    return jnp.log(seconds.astype(jnp.float32) + 1) / 4


def recency_features(timeline: Timeline) -> jax.Array:
    """Returns one or two numbers for each candidate, as [W, Q, F].

    The first is log(1 + the length of its history). If the model reads times, the second is the
    `log_gap` to the latest event, or 0 for an empty history.
    """
    candidates = timeline.candidate_attributes
    events = timeline.event_attributes
    length_WQ = timeline.relations.visible.sum(2)
    columns = [jnp.log1p(length_WQ.astype(jnp.float32))]
    if candidates.clock is not None and events.clock is not None:
        latest_slot_WQ = jnp.maximum(candidates.slot - 1, 0)
        latest_clock_WQ = jnp.take_along_axis(events.clock, latest_slot_WQ, axis=1)
        columns.append(jnp.where(length_WQ > 0, log_gap(candidates.clock, latest_clock_WQ), 0))
    return jnp.stack(columns, axis=-1).astype(timeline.events_WPF.dtype)
