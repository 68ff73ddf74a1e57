"""The whole model: embeddings, an encoder of the history and the target, and the MLP."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from bst_jax.batch import Batch
from bst_jax.model import baselines, embedding
from bst_jax.model.hashing import random_key
from bst_jax.model.layers import MLP
from bst_jax.model.spec import ModelSpec
from bst_jax.model.transformer import Transformer

# An encoder maps (tokens_BTD, mask_BT, train) to one vector an example.
ENCODERS = {
    "bst": Transformer,
    "wdl": baselines.TargetOnly,
    "wdl_seq": baselines.MeanPooling,
    "din": baselines.InterestPooling,
}


class Network(nn.Module):
    """From the tables' rows to logits."""

    spec: ModelSpec

    @nn.compact
    def __call__(self, rows: embedding.Lookups, batch: Batch, train: bool = False) -> jax.Array:
        spec = self.spec
        length = batch.mask.shape[1]
        tokens_BTD = embedding.tokens(spec, rows, length).astype(spec.dtype)
        mask_BT = jnp.pad(batch.mask, ((0, 0), (0, 1)), constant_values=True)
        encoder = ENCODERS[spec.name](spec, name="encoder")
        if tokens_BTD.shape[1] == length + 1:
            encoded_BF = encoder(tokens_BTD, mask_BT, train)
        else:
            history_LD, target_BD = jnp.split(tokens_BTD[0], [length])
            encoded_BF = _encode_shared(encoder, history_LD, target_BD, mask_BT[0])

        others = embedding.pooled(spec.other_tables, rows, batch)
        features_BF = jnp.concatenate([encoded_BF, *others], -1).astype(spec.dtype)
        mlp = MLP(spec.mlp_dims, spec.dropout_rate if spec.mlp_dropout else 0.0, name="mlp")
        wide = sum(weight_B1[:, 0] for weight_B1 in embedding.pooled(spec.wide_tables, rows, batch))
        return mlp(features_BF, train) + wide


def _encode_shared(
    encoder: Any, history_LD: jax.Array, target_BD: jax.Array, mask_T: jax.Array
) -> jax.Array:
    """Encodes many targets of one history."""
    spec, count = encoder.spec, len(target_BD)
    if (spec.name, spec.num_blocks, spec.readout) == ("bst", 1, "target"):
        return encoder.shared_history(history_LD, target_BD, mask_T)
    tokens_BTD = jnp.concatenate([jnp.tile(history_LD, (count, 1, 1)), target_BD[:, None]], 1)
    return encoder(tokens_BTD, jnp.tile(mask_T, (count, 1)), False)


class ClickModel(nn.Module):
    """From a batch to logits."""

    spec: ModelSpec

    @nn.compact
    def __call__(self, batch: Batch, train: bool = False) -> jax.Array:
        ids = embedding.table_ids(self.spec, batch)
        rows = embedding.Embeddings(self.spec.tables, name="tables")(ids)
        return Network(self.spec, name="network")(rows, batch, train)


def fields_read(spec: ModelSpec, batch: Batch) -> Batch:
    history = {table.field: batch.history[table.field] for table in spec.token_tables}
    return Batch(history, {t.field: batch.target[t.field] for t in spec.tables}, batch.mask)


def parameter_shapes(spec: ModelSpec, batch: Batch) -> Any:
    return jax.eval_shape(lambda: ClickModel(spec).init(random_key(0), batch))["params"]


def last_attention(spec: ModelSpec, sown: Any) -> jax.Array:
    """BST's attention_BHT from the target, out of what `Network` has sown."""
    return sown["encoder"][f"block_{spec.num_blocks - 1}"]["attention"]["attention"][0]


def cross_entropy(logits_B: jax.Array, labels_B: jax.Array) -> jax.Array:
    return optax.sigmoid_binary_cross_entropy(logits_B, labels_B).mean()
