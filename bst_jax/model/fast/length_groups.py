"""This module spares a training batch most of its padding.

A batch's histories come in *length groups*, such as 15 windows of at most 32 events and one of at
most 216. `flatten_groups` cuts each group to its length, and joins all that is left into one long
row. So one lookup in each table serves all groups. `unflatten_groups` turns that row into one batch
for each group. The encoder then runs on each of them, and the MLP runs once, on all the targets.

That gives the outputs of the whole batch only if the model `ignores_padding`. In shapes, R
counts the histories, L their events, and T those events together with the targets.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from bst_jax.core.batch import WINDOW_STOP, Batch, LengthGroup
from bst_jax.model.embedding import Lookups
from bst_jax.model.interfaces import Encoded


def flatten_groups(batch: Batch, groups: Sequence[LengthGroup]) -> Batch:
    """Returns the batch with a single history, which holds the events of all groups in turn.

    Without any groups, the batch stays as it is.
    """
    if not groups:
        return batch
    # Only windows have this field. They are padded on the right, and other histories on the left.
    is_padded_on_right = WINDOW_STOP in batch.target

    def flattened(values_RL: jax.Array) -> jax.Array:
        pieces = []
        for group, piece in zip(groups, _split(values_RL, [g.rows for g in groups]), strict=True):
            slots = slice(group.length) if is_padded_on_right else slice(-group.length, None)
            pieces.append(jax.lax.collapse(piece[:, slots], 0, 2))
        return jnp.concatenate(pieces)[None]

    return Batch(jax.tree.map(flattened, batch.history), batch.target, flattened(batch.mask))


def unflatten_groups(
    token_embeddings: Lookups, batch: Batch, groups: Sequence[LengthGroup]
) -> list[tuple[Lookups, Batch]]:
    """Returns the token embeddings and the batch of each group, from those of a flattened batch."""
    if not groups:
        return [(token_embeddings, batch)]
    targets_per_row = len(batch.target["item"]) // sum(group.rows for group in groups)
    event_counts = [group.rows * group.length for group in groups]
    target_counts = [group.rows * targets_per_row for group in groups]

    def by_row(pieces: list[jax.Array]) -> list[jax.Array]:
        pairs = zip(groups, pieces, strict=True)
        return [piece.reshape(group.rows, -1, *piece.shape[1:]) for group, piece in pairs]

    def split_tokens(values_1TF: jax.Array) -> list[jax.Array]:
        pieces = _split(values_1TF[0], event_counts + target_counts)  # The targets come last.
        events = by_row(pieces[: len(groups)])
        targets = by_row(pieces[len(groups) :])
        return [jnp.hstack(pair) for pair in zip(events, targets, strict=True)]

    def split_events(values_1L: jax.Array) -> list[jax.Array]:
        return by_row(_split(values_1L[0], event_counts))

    embeddings = {name: split_tokens(values) for name, values in token_embeddings.items()}
    history = {field: split_events(codes) for field, codes in batch.history.items()}
    target = {field: _split(codes, target_counts) for field, codes in batch.target.items()}
    masks = split_events(batch.mask)
    return [
        (_pick(embeddings, index), Batch(_pick(history, index), _pick(target, index), mask))
        for index, mask in enumerate(masks)
    ]


def join_encoded(results: Sequence[Encoded]) -> Encoded:
    """Returns the groups' results as one. Their losses and metrics are averaged over the targets.

    The attention of several groups is left out, since its width differs between them.
    """
    if len(results) == 1:
        return results[0]
    target_counts = np.array([len(result.features_BF) for result in results], np.float32)

    def mean_over_targets(*values: jax.Array) -> jax.Array:
        return jnp.average(jnp.stack([jnp.mean(x) for x in values]), weights=target_counts)

    return Encoded(
        jnp.concatenate([result.features_BF for result in results]),
        losses=jax.tree.map(mean_over_targets, *(result.losses for result in results)),
        metrics=jax.tree.map(mean_over_targets, *(result.metrics for result in results)),
    )


def _split(array: jax.Array, sizes: Sequence[int]) -> list[jax.Array]:
    return list(jax.lax.split(array, sizes))


def _pick(pieces_by_name: dict[str, list[jax.Array]], index: int) -> dict[str, jax.Array]:
    return {name: pieces[index] for name, pieces in pieces_by_name.items()}
