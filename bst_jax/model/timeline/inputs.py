"""A batch as windows of events and their candidates, and how each pair of the two is related."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from bst_jax.core.batch import CLOCK, UNKNOWN, WINDOW_STOP, WINDOW_USER, Batch
from bst_jax.core.clock import seconds_apart
from bst_jax.model.additions import compared_fields
from bst_jax.model.embedding import InputTables, Lookups
from bst_jax.model.interfaces import Relations


class Marks(NamedTuple):
    """What relates an event or a candidate to earlier events. Each array is [W, X]."""

    slot: jax.Array  # A candidate has the slot after its latest event.
    user: jax.Array
    clock: jax.Array | None
    ids: list[jax.Array]


class Timeline(NamedTuple):
    events_WPF: jax.Array
    actions_WPA: jax.Array  # A is 0 without actions
    mask_WP: jax.Array
    event_marks: Marks
    candidates_WQF: jax.Array
    candidate_marks: Marks
    relations: Relations  # of the candidates to the events
    item_dim: int  # Features start with the item's embedding.
    max_history: int
    ordered: bool  # False hides the order of the events, and their times


def timeline_of(
    tables: InputTables, rows: Lookups, batch: Batch, max_history: int, ordered: bool
) -> Timeline:
    """Without the window fields, a row of the history is one user's, before all its targets."""
    windows, slots = batch.mask.shape
    target = {field: codes[:, 0].reshape(windows, -1) for field, codes in batch.target.items()}
    described = [table for table in tables.token if table.field != "action"]
    features = jnp.concatenate([rows[table.name] for table in described], -1)

    def marks(codes: dict[str, jax.Array], slot: jax.Array | int) -> Marks:
        zeros = jnp.zeros_like(codes["item"])
        ids = [codes[field] for field in compared_fields((t.field for t in described), batch)]
        return Marks(zeros + slot, codes.get(WINDOW_USER, zeros), codes.get(CLOCK), ids)

    events = marks(batch.history, jnp.arange(slots, dtype=jnp.int32))
    candidates = marks(target, target.get(WINDOW_STOP, slots))
    return Timeline(
        events_WPF=features[:, :slots],
        actions_WPA=rows.get("action", features[..., :0])[:, :slots],
        mask_WP=batch.mask,
        event_marks=events,
        candidates_WQF=features[:, slots:],
        candidate_marks=candidates,
        relations=relate(candidates, events, batch.mask, max_history, ordered),
        item_dim=described[0].width,
        max_history=max_history,
        ordered=ordered,
    )


def latest_events(events_WPD: jax.Array, batch: Batch, max_history: int, ordered: bool) -> Timeline:
    """A timeline in which each past's latest event takes the candidate's place."""
    (windows, slots), history = batch.mask.shape, batch.history
    zeros = jnp.zeros_like(history["item"])
    owners = history.get(WINDOW_USER, zeros)
    events = Marks(zeros + jnp.arange(slots, dtype=jnp.int32), owners, history.get(CLOCK), [])
    stops, users = (
        batch.target.get(field, zeros[:, :1] + default).reshape(windows, -1)
        for field, default in ((WINDOW_STOP, slots), (WINDOW_USER, 0))
    )

    def latest(x: jax.Array) -> jax.Array:
        places = jnp.maximum(stops - 1, 0).reshape(*stops.shape, *[1] * (x.ndim - 2))
        return jnp.take_along_axis(x, places, 1, mode="clip")

    queries = jax.tree.map(latest, events)._replace(slot=stops, user=users)
    relations = relate(queries, events, batch.mask, max_history, ordered)
    return Timeline(
        events_WPF=events_WPD,
        actions_WPA=events_WPD[..., :0],
        mask_WP=batch.mask,
        event_marks=events,
        candidates_WQF=jnp.where(relations.visible.any(2)[..., None], latest(events_WPD), 0),
        candidate_marks=queries,
        relations=relations,
        item_dim=events_WPD.shape[2],
        max_history=max_history,
        ordered=ordered,
    )


def relate(queries: Marks, keys: Marks, mask_WP: jax.Array, reach: int, ordered: bool) -> Relations:
    """A query sees the `reach` slots before its own, where they hold its user's events."""
    late, early = (
        jax.tree.map(lambda x: x[:, :, None], queries),
        jax.tree.map(lambda x: x[:, None], keys),
    )
    back = late.slot - early.slot
    visible = (back > 0) & (back <= reach) & (late.user == early.user) & mask_WP[:, None]
    distances = [jnp.log(jnp.maximum(back, 1).astype(jnp.float32)) / 2] if ordered else []
    if late.clock is not None:
        distances.append(log_gap(late.clock, early.clock))
    same = [(a == b) & (a != UNKNOWN) for a, b in zip(late.ids, early.ids, strict=True)]
    return Relations(visible, distances, same)


def log_gap(late: jax.Array, early: jax.Array) -> jax.Array:
    seconds = seconds_apart(late - early)
    return jnp.log(seconds.astype(jnp.float32) + 1) / 4
