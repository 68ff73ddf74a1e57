"""The scoring step applies the model to a batch without dropout, for validation and testing.

An example's *target* is the item that it scores. Its *tokens* are its history's events, followed by
the target.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from bst_jax.core.batch import Batch
from bst_jax.model.base import Model
from bst_jax.training import tables
from bst_jax.training.devices import AXIS
from bst_jax.training.state import Params


class Scored(NamedTuple):
    """A `Scored` holds the logits of B examples, and what the diagnostics read inside the model."""

    logits_BN: Any  # a column for each of the N labels
    # The target's attention, in each of H heads, to each of T tokens. It is None for an encoder
    # that reports no attention.
    attention_BHT: Any
    mean_squares: Any  # for each input of the MLP, by name: the mean square of its features, [B]


def score_step(model: Model, large_tables: frozenset[str], params: Params, batch: Batch) -> Scored:
    """Scores this device's share of a batch, and returns the results of all devices' shares.

    It runs under `jax.pmap`. `large_tables` names the tables that are split over the devices.
    """
    embeddings = tables.look_up(params["tables"], model.tables.ids(batch), large_tables)
    outputs: Any = model.network().apply({"params": params["network"]}, embeddings, batch)
    mean_squares = {name: jnp.square(x_BF).mean(1) for name, x_BF in outputs.mlp_inputs.items()}
    scored = Scored(model.stacked_logits(outputs), outputs.encoded.attention_BHT, mean_squares)
    return lax.all_gather(scored, AXIS, tiled=True)
