"""Encoding many targets of one history, as ranking does."""

from typing import Any

import jax
import jax.numpy as jnp


def encode_targets(encoder: Any, tokens_TD: jax.Array, mask_T: jax.Array) -> jax.Array:
    """The tokens are the history and then every target. The mask ends with one True for all."""
    history_LD, target_BD = jnp.split(tokens_TD, [len(mask_T) - 1])
    if getattr(encoder, "can_share_history", False):
        return encoder.shared_history(history_LD, target_BD, mask_T)
    count = len(target_BD)
    tokens_BTD = jnp.concatenate([jnp.tile(history_LD, (count, 1, 1)), target_BD[:, None]], 1)
    return encoder(tokens_BTD, jnp.tile(mask_T, (count, 1)), train=False)
